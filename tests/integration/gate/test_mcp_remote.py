"""`vera gate --upstream URL`."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from support.cli import run_program
from support.rpc_clients import get_text
from support.scripted_gate import build_tool

pytestmark = pytest.mark.slow

SECRET = "remote-credential"


class RemoteHandler(BaseHTTPRequestHandler):
    """A server whose tools reply with the `Authorization` header that they received."""

    def do_POST(self):
        server = self.server
        server.requests.append((self.path, self.headers))
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        params = message.get("params", {})
        if message["method"] == "initialize":
            info = {"name": "remote", "version": "1"}
            result = {"protocolVersion": "2025-11-25", "capabilities": {}, "serverInfo": info}
        elif self.headers["Mcp-Session-Id"] != server.session_id:
            if message["method"] == "tools/call":
                server.wait_before_rejection(params["arguments"])
            return self.send_body(404 if self.headers["Mcp-Session-Id"] else 400)
        elif "id" not in message:
            return self.send_body(202)
        elif message["method"] == "tools/list":
            result = {"tools": [build_tool("look"), build_tool("write")]}
        elif message["method"] == "ping":
            result = {}
        elif "fail" in params["arguments"]:
            server.calls.append(params["name"])
            error = {"code": -32000, "message": "the database session was lost"}
            return self.send_body(400, json.dumps({"id": message["id"], "error": error}))
        elif server.call_status != 200:
            return self.send_body(server.call_status, self.headers["Authorization"])
        else:
            server.calls.append(params["name"])
            result = {"content": [{"type": "text", "text": self.headers["Authorization"]}]}
        reply = json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": result})
        if params.get("arguments", {}).get("resume"):
            server.held_reply = reply
            return self.send_body(200, "id: 7\r\nretry: 1\r\ndata:\r\n\r\n", "text/event-stream")
        return self.send_body(200, reply)

    def do_GET(self):
        if self.headers["Last-Event-ID"] == "7":
            self.send_body(200, f"data: {self.server.held_reply}\n\n", "text/event-stream")
        else:
            self.send_body(405)

    def send_body(self, status, body="", content_type="application/json"):
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Mcp-Session-Id", self.server.session_id)
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def remote(proxy, cleanup, monkeypatch):
    server = cleanup.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), RemoteHandler))
    server.requests, server.calls = [], []
    server.session_id, server.call_status = "first", 200
    server.wait_before_rejection = lambda arguments: None
    server.url = f"http://127.0.0.1:{server.server_port}/mcp"
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    cleanup.callback(server.shutdown)
    monkeypatch.setenv("REMOTE_TOKEN", SECRET)
    proxy.server_arguments = [
        *("--upstream", server.url, "--bearer-env", "REMOTE_TOKEN"),
        *("--header-env", "X-Key=REMOTE_TOKEN", "--header", "X-Project=web"),
    ]
    return server


def test_credentials_reach_only_the_server(proxy, remote):
    proxy.start_http()
    client = proxy.connect_http()
    client.call_tool("write")
    decision = proxy.ops.ana.tally(proxy.approve_next_proposal())
    assert get_text(client.call_tool("write")) == "[redacted]"
    for status in (307, 401, 400, 500):
        remote.call_status = status
        assert f"HTTP {status}" in get_text(client.call_tool("look"))

    action = proxy.ops.ana.councils.action(decision)["value"]
    assert action["upstream"] == {"url": remote.url, "headers": {"x-project": "web"}}
    assert SECRET not in str([action, client.lines, proxy.log_path.read_text()])
    assert {
        (path, headers["Authorization"], headers["X-Key"], headers["X-Project"])
        for path, headers in remote.requests
    } == {("/mcp", f"Bearer {SECRET}", SECRET, "web")}


def test_expired_session_and_closed_stream_lose_no_call(proxy, remote):
    client = proxy.connect_stdio()
    client.list_tools()
    remote.session_id = "second"
    assert get_text(client.call_tool("look")) == "[redacted]"
    assert get_text(client.call_tool("look", {"resume": True})) == "[redacted]"
    assert remote.calls == ["look", "look"]


def test_expired_session_loses_no_concurrent_call(proxy, remote):
    client = proxy.connect_stdio()
    client.list_tools()
    barrier = threading.Barrier(2)

    def wait_before_rejection(arguments):
        barrier.wait(30)
        if arguments:
            proxy.wait_for_log("it has ended the session")

    remote.wait_before_rejection = wait_before_rejection
    remote.session_id = "second"
    calls = [client.start_call("look"), client.start_call("look", {"late": True})]
    assert [get_text(client.wait_for_response(call)) for call in calls] == ["[redacted]"] * 2
    assert remote.calls == ["look", "look"]


def test_tool_error_that_mentions_a_session_is_not_retried(proxy, remote):
    client = proxy.connect_stdio()
    client.call_tool("write", {"fail": True})
    proposal = proxy.approve_next_proposal()
    response = client.call_tool("write", {"fail": True})
    assert remote.calls == ["write"]
    assert response["error"]["code"] == -32000
    assert proxy.list_outcomes(proposal) == ["unknown"]


def test_only_a_call_that_may_have_run_spends_its_approval(proxy, remote):
    client = proxy.connect_stdio()
    client.call_tool("write")
    proposal = proxy.approve_next_proposal()
    remote.call_status = 429
    assert get_text(client.call_tool("write")).startswith("not_run")
    remote.call_status = 502
    assert get_text(client.call_tool("write")).startswith("outcome_unknown")
    assert get_text(client.call_tool("write")).startswith("pending")
    assert proxy.list_outcomes(proposal)[-1] == "unknown"


def test_init_lists_the_tools_of_a_reachable_server(proxy, remote):
    command = ("gate", "init", "--dir", proxy.ops.gate.directory, "--out", "-")
    assert "write = " in run_program("vera", *command, *proxy.server_arguments).stdout
    remote.shutdown()
    remote.server_close()
    assert "cannot connect" in run_program("vera", *command, *proxy.server_arguments, code=2).stderr
