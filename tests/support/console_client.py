"""An HTTP client for the console, and a console that runs in the test's own process."""

import html
import http.client
import re
from contextlib import closing, contextmanager
from dataclasses import dataclass
from urllib.parse import urlencode, urlsplit

from anyio.from_thread import start_blocking_portal

from vera import AsyncNode
from vera_tools.console.server import serve_console
from vera_tools.notifications import Notifier


@dataclass(frozen=True)
class ConsoleResponse:
    status: int
    headers: http.client.HTTPMessage
    body: str

    @property
    def text(self):
        """The body without its tags, and with each run of white space as one space."""
        return " ".join(html.unescape(re.sub(r"<[^>]*>", "", self.body)).split())

    def get_field_value(self, name):
        return re.search(rf'name="{name}" value="([^"]*)"', self.body)[1]


class ConsoleClient:
    def __init__(self, url):
        url_parts = urlsplit(url)
        self.host = url_parts.netloc
        self.origin = f"http://{url_parts.netloc}"
        self.base_path = url_parts.path

    def send_request(self, absolute_path, body=None, headers=None):
        headers = {"Content-Type": "application/x-www-form-urlencoded", **(headers or {})}
        with closing(http.client.HTTPConnection(self.host, timeout=60)) as connection:
            connection.request("GET" if body is None else "POST", absolute_path, body, headers)
            response = connection.getresponse()
            assert "default-src 'none'" in response.headers["Content-Security-Policy"]
            return ConsoleResponse(response.status, response.headers, response.read().decode())

    def get_page(self, path=""):
        return self.send_request(self.base_path + path)

    def read_text(self, path=""):
        response = self.get_page(path)
        assert response.status == 200, response.text
        return response.text

    def post_form(self, path, /, **fields):
        return self.send_request(self.base_path + path, urlencode(fields), {"Origin": self.origin})

    def confirm_change(self, path, /, **fields):
        """Post the form for its preview, then post it again with the preview's digest."""
        preview_digest = self.post_form(path, **fields).get_field_value("preview_digest")
        return self.post_form(path, **fields, preview_digest=preview_digest)

    def upload_file(self, path, content):
        body = (
            '--boundary\r\nContent-Disposition: form-data; name="file"; filename="a.json"\r\n\r\n'
            f"{content}\r\n--boundary--\r\n"
        )
        headers = {"Origin": self.origin, "Content-Type": "multipart/form-data; boundary=boundary"}
        return self.send_request(self.base_path + path, body.encode(), headers)


@contextmanager
def open_console(node, port=0):
    """Serve the console for `node`'s directory on a background thread, and yield a client."""
    with start_blocking_portal() as portal:
        server = serve_console(AsyncNode(node.directory), port, Notifier())
        with portal.wrap_async_context_manager(server) as url:
            yield ConsoleClient(url)
