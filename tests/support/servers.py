"""In-process HTTP servers on loopback: a stub, an intercepting proxy and two legacy relays."""

import json
import threading
from contextlib import suppress
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, urlsplit

from support.peers import send_request
from vera.errors import Invalid
from vera.system.clock import get_time_ms
from vera.wire import discovery, keys
from vera.wire.envelope import verify_envelope

_SHUTDOWN_POLL_SECONDS = 0.01
_FORWARDED_HEADER_PREFIXES = ("Content-Type", "Vera-", "Retry-After")


class RecordedRequest(NamedTuple):
    method: str
    path: str
    headers: Message


class _StubHandler(BaseHTTPRequestHandler):
    """The `request` argument of `respond`. It adds `route`, `query` and `body`."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        target = urlsplit(self.path)
        self.route = target.path
        self.query = dict(parse_qsl(target.query))
        content_length = self.headers.get("Content-Length")
        self.body = self.rfile.read(int(content_length)) if content_length else None
        self.server.requests.append(RecordedRequest(self.command, self.path, self.headers))
        with suppress(ConnectionError):
            response = self.server.respond(self)
            if response is None:
                self.close_connection = True
            else:
                self._write_response(*response)

    do_POST = do_GET

    def log_message(self, *arguments):
        pass

    def _write_response(self, status, body, headers=None):
        if not isinstance(body, bytes):
            body = json.dumps(body).encode()
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)


class StubServer:
    """Records `requests`, and passes each to the function or the method `respond(request)`.

    `respond` returns `(status, body)` or `(status, body, headers)`; a body that is not bytes is
    sent as JSON. If it returns None, the connection is closed.
    """

    def __init__(self, respond=None):
        self.requests = []
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _StubHandler)
        self._server.requests = self.requests
        self._server.respond = respond or self.respond
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(
            target=self._server.serve_forever, args=(_SHUTDOWN_POLL_SECONDS,), daemon=True
        ).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()


def forward_response(request, response):
    return response


class InterceptingProxy(StubServer):
    """Forwards requests to `relay`.

    `transform_response(request, response)` returns the response to send, or None to drop it.
    """

    def __init__(self, relay):
        self.relay = relay
        self.transform_response = forward_response
        super().__init__()

    def respond(self, request):
        request_headers = _select_headers(request.headers, "Vera-")
        response = send_request(self.relay, request.path, request.body, request_headers)
        response = self.transform_response(request, response)
        if response is None:
            return None
        response_headers = _select_headers(response.headers, _FORWARDED_HEADER_PREFIXES)
        return response.status, response.body, response_headers


def _select_headers(headers, prefixes):
    return {name: value for name, value in headers.items() if name.startswith(prefixes)}


class FeedEntry(NamedTuple):
    ts: int
    id: str
    line: bytes


class LegacyRelay(StubServer):
    """The behavior that the two other implementations of agent-commons/1 share."""

    def __init__(self, token=None):
        self.token = token
        self.entries = []
        super().__init__()

    def store_envelopes(self, envelopes):
        for envelope in envelopes:
            self.entries.append(FeedEntry(envelope.ts, envelope.id, envelope.line))

    def respond(self, request):
        if request.route == discovery.PATH:
            return 200, self.build_discovery()
        if request.route != "/messages":
            return 404, {"ok": False, "reason": "not_found", "path": request.route}
        if request.body is not None:
            return self._handle_post(request)
        return 200, self.build_feed(request.query.get("since"), int(request.query.get("limit", 0)))

    def validate_envelope(self, envelope):
        """Raise `Invalid` to refuse a correctly signed `envelope`."""

    def _handle_post(self, request):
        if self.token and request.headers.get("Authorization") != f"Bearer {self.token}":
            return 401, {"ok": False, "reason": "unauthorized"}
        try:
            envelope = verify_envelope(request.body)
            self.validate_envelope(envelope)
        except Invalid as error:
            return 400, {"ok": False, "accepted": False, "reason": error.kind}
        if any(entry.id == envelope.id for entry in self.entries):
            return 200, {"ok": True, "accepted": False, "reason": "duplicate", "id": envelope.id}
        self.store_envelopes([envelope])
        return 201, {"ok": True, "accepted": True, "id": envelope.id}


class NewestPageRelay(LegacyRelay):
    """Serves only the newest page after a cursor, and refuses messages over 5 minutes old."""

    max_page_size = 10
    signer = keys.Signer(bytes(32))

    def build_discovery(self):
        fields = {
            "baseUrl": "http://127.0.0.1:1",  # Another origin, which a client must not use.
            "endpoints": {"messages": "/messages"},
            "peers": [],
        }
        return discovery.sign_discovery(self.signer, fields)

    def validate_envelope(self, envelope):
        if get_time_ms() - envelope.ts > 300_000:
            raise Invalid("bad_ts", "")

    def build_feed(self, cursor, limit):
        entries = _select_entries_after(self.entries, cursor)
        page_size = min(limit, self.max_page_size)
        return _encode_feed(entries[-page_size:], cursor, total=len(entries))


class OldestPageRelay(LegacyRelay):
    """Serves pages in timestamp order, and never lists more than `max_listed_count` messages."""

    max_page_size = 5
    max_listed_count = 20

    def build_discovery(self):
        return {
            "v": 1,
            "protocol": discovery.PROTOCOL,
            "identity": None,
            "sig": None,
            "endpoints": {"messages": "/messages"},
            "pow": {"bits": 12},
            "peers": [],
        }

    def build_feed(self, cursor, limit):
        listed_entries = sorted(self.entries)[: self.max_listed_count]
        entries = _select_entries_after(listed_entries, cursor)
        page_size = min(limit, self.max_page_size)
        is_truncated = len(self.entries) > self.max_listed_count
        return _encode_feed(entries[:page_size], cursor, truncated=is_truncated)


def _select_entries_after(entries, cursor):
    for index, entry in enumerate(entries):
        if entry.id == cursor:
            return entries[index + 1 :]
    return entries


def _encode_feed(entries, cursor, **fields):
    """Return the feed's JSON. Lines are not parsed, because a test may store invalid JSON."""
    next_cursor = entries[-1].id if entries else cursor
    metadata = json.dumps({"cursor": next_cursor, **fields}).encode()
    messages = b",".join(entry.line for entry in entries)
    return b'{"ok":true,"messages":[%s],%s' % (messages, metadata.removeprefix(b"{"))
