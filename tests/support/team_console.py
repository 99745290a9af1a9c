"""A council with a passkey seat and a viewer, and an HTTP client for that viewer's console."""

import http.client
import json
from contextlib import closing, contextmanager
from http.cookies import SimpleCookie
from itertools import count
from urllib.parse import urlencode, urlsplit

from anyio.from_thread import start_blocking_portal

from support.authenticator import ORIGIN, SoftwareAuthenticator
from support.console_client import ConsoleResponse
from support.councils import build_charter_toml
from support.gates import GateHarness
from vera import AsyncNode
from vera.system.clock import get_time_ms
from vera.wire.keys import decode_base64url
from vera_tools.console.team_server import TeamSettings, serve_team_console
from vera_tools.notifications import Notifier

# Each client takes its own, so that no two share a rate limit.
ADDRESSES = (f"192.0.2.{index}" for index in count(1))


class ViewedCouncil:
    """`ana` is the only member, and any one approval passes. `server` is a viewer."""

    def __init__(self, relay, open_node):
        self.ana, self.gate, self.server = map(open_node, ("ana", "gate", "server-node"))
        for node in (self.ana, self.gate, self.server):
            assert node.relays.list_relays() or node.join(relay.url).error is None
        self.id = self.create_council("ops")
        self.harness = GateHarness(self)

    def create_council(self, name):
        top = f'proposers = ["{self.gate.key}"]\nviewers = ["{self.server.key}"]'
        seats = {"ana": (self.ana.key, "human")}
        toml = build_charter_toml(seats, "[rules.deploy]\napprovals = 1", top)
        council_id = self.ana.councils.create(toml.replace('"ops"', f'"{name}"')).council
        for node in (self.gate, self.server):
            node.councils.trust(council_id)
            node.sync()
        return council_id

    def add_passkey_member(self, name, council_id=None, origin=ORIGIN):
        authenticator = SoftwareAuthenticator(origin=origin)
        service = self.ana.councils.passkeys
        self.pass_amendment(
            service.propose_passkey(
                council_id or self.id, authenticator.passkey, name
            ).posted.digest
        )
        return authenticator

    def pass_amendment(self, digest):
        self.ana.sync()
        self.ana.vote(digest, "yes")
        self.server.sync()

    def propose_call(self, **arguments):
        digest = self.harness.propose_call(**arguments)
        self.server.sync()
        return digest


class TeamClient:
    """Sends what a TLS proxy at `origin` would forward, and keeps the session's cookie."""

    def __init__(self, listen_url, origin=ORIGIN, address=None):
        self.listen_url = listen_url
        self.headers = {"Host": urlsplit(origin).netloc, "Origin": origin}
        if address:
            self.headers["X-Forwarded-For"] = address

    def send_request(self, method, path, body=None, headers=()):
        merged = (
            {"Content-Type": "application/x-www-form-urlencoded"} | self.headers | dict(headers)
        )
        merged = {name: value for name, value in merged.items() if value is not None}
        with closing(http.client.HTTPConnection(urlsplit(self.listen_url).netloc)) as connection:
            connection.request(method, path, body, merged)
            response = connection.getresponse()
            assert "default-src 'none'" in response.headers["Content-Security-Policy"]
            return ConsoleResponse(response.status, response.headers, response.read().decode())

    def get_page(self, path="/"):
        return self.send_request("GET", path, headers={"Origin": None})

    def post_fields(self, path, /, **fields):
        return self.send_request("POST", path, urlencode(fields), {"Accept": "application/json"})

    def sign_form(self, path, authenticator, /, fault=None, **fields):
        """Return `fields`, with what `passkey.js` adds to them before it posts them to `path`."""
        response = self.post_fields(f"{path}-options", origin=self.headers["Origin"], **fields)
        assert response.status == 200, response.body
        result = json.loads(response.body)
        options = result["options"]
        sign = (
            authenticator.register_credential if "user" in options else authenticator.sign_challenge
        )
        credential = sign(decode_base64url(options["challenge"]), **fault or {})
        return fields | result.get("fields", {}) | {"credential": json.dumps(credential)}

    def submit_form(self, path, authenticator, /, **fields):
        return self.post_fields(path, **self.sign_form(path, authenticator, **fields))

    def sign_in(self, authenticator):
        response = self.submit_form("/sign-in", authenticator)
        assert response.status == 200, response.body
        [cookie] = SimpleCookie(response.headers["Set-Cookie"]).values()
        self.headers["Cookie"] = f"{cookie.key}={cookie.value}"
        return cookie


@contextmanager
def open_team_console(node, origin=ORIGIN, port=0, **settings):
    """Serve the console on a background thread, and yield the URL on which it listens."""
    with start_blocking_portal() as portal:
        team_settings = TeamSettings(origin, "127.0.0.1", port, **settings)
        server = serve_team_console(AsyncNode(node.directory), team_settings, Notifier())
        with portal.wrap_async_context_manager(server) as listen_url:
            yield listen_url


def advance_clock(monkeypatch, module, offset_ms):
    monkeypatch.setattr(module, "get_time_ms", lambda: get_time_ms() + offset_ms)


def count_server_envelopes(council):
    """Return the number of envelopes that the console's key has signed."""
    server = council.server
    return server.node_directory.store.query_index(lambda index: index.count_chain(server.key, 1))
