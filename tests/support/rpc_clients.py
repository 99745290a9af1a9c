"""MCP clients without an SDK, which send exact bytes and keep every message that they receive."""

import http.client
import itertools
import json
import socket
import subprocess
import threading
from contextlib import suppress
from urllib.parse import urlsplit

from support.polling import wait_until

STATELESS_META = {
    "io.modelcontextprotocol/protocolVersion": "2026-07-28",
    "io.modelcontextprotocol/clientCapabilities": {},
}


def get_text(response):
    return response["result"]["content"][0]["text"]


class RpcClient:
    def __init__(self):
        self.lines = []
        self.messages = []
        self._request_ids = itertools.count(1)

    def receive_line(self, line):
        self.lines.append(line)
        self.messages.append(json.loads(line))

    def send_message(self, **message):
        self.send_line(json.dumps({"jsonrpc": "2.0", **message}))

    def start_request(self, method, /, **params):
        request_id = next(self._request_ids)
        self.send_message(id=request_id, method=method, params=params)
        return request_id

    def wait_for_message(self, predicate):
        wait_until(lambda: any(map(predicate, self.messages)))
        return next(filter(predicate, self.messages))

    def wait_for_response(self, request_id):
        return self.wait_for_message(lambda m: "method" not in m and m["id"] == request_id)

    def wait_for_method(self, method):
        return self.wait_for_message(lambda message: message.get("method") == method)

    def list_params(self, method):
        return [item.get("params") for item in self.messages if item.get("method") == method]

    def send_request(self, method, /, **params):
        return self.wait_for_response(self.start_request(method, **params))

    def start_call(self, tool, arguments=None, **params):
        return self.start_request("tools/call", name=tool, arguments=arguments or {}, **params)

    def call_tool(self, tool, arguments=None, **params):
        return self.wait_for_response(self.start_call(tool, arguments, **params))

    def list_tools(self):
        return {tool["name"]: tool for tool in self.send_request("tools/list")["result"]["tools"]}

    def initialize_session(self, **capabilities):
        response = self.send_request(
            "initialize",
            protocolVersion="2025-11-25",
            capabilities=capabilities,
            clientInfo={"name": "test", "version": "1"},
        )
        self.send_message(method="notifications/initialized")
        return response["result"]


class StdioRpcClient(RpcClient):
    def __init__(self, argv, log_path):
        super().__init__()
        self.log_path = log_path
        with log_path.open("wb") as log_file:
            self.process = subprocess.Popen(
                list(map(str, argv)), stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log_file
            )
        self._reader = threading.Thread(target=self._read_output)
        self._reader.start()

    def _read_output(self):
        for line in self.process.stdout:
            if line.endswith(b"\n"):  # SIGKILL may truncate the last line.
                self.receive_line(line.decode())

    def send_line(self, line):
        self.process.stdin.write(line.encode() + b"\n")
        self.process.stdin.flush()

    def close(self):
        self.process.stdin.close()
        try:
            self.process.wait(30)
        finally:
            self.process.kill()
            self._reader.join()
            self.process.stdout.close()


class HttpRpcClient(RpcClient):
    def __init__(self, url, token):
        super().__init__()
        self.port = urlsplit(url).port
        self.headers = {
            "Authorization": f"Bearer {token}",
            "Content-Type": "application/json",
            "Accept": "application/json, text/event-stream",
        }
        self._sockets = []

    def open_response(self, http_method, body=None, path="/mcp", **headers):
        return self._start_http_request(http_method, body, path, headers).getresponse()

    def get_status(self, http_method, body=None, path="/mcp", **headers):
        with self.open_response(http_method, body, path, **headers) as response:
            return response.status

    def send_line(self, line):
        connection = self._start_http_request("POST", line, "/mcp", {})
        threading.Thread(target=lambda: self._read_response(connection.getresponse)).start()

    def open_stream(self):
        response = self.open_response("GET")
        assert response.status == 200
        threading.Thread(target=self._read_response, args=[lambda: response]).start()

    def close(self):
        for open_socket in self._sockets:
            with suppress(OSError):
                open_socket.shutdown(socket.SHUT_RDWR)
            open_socket.close()

    def _start_http_request(self, http_method, body, path, headers):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        connection.request(http_method, path, body, self.headers | headers)
        self._sockets.append(connection.sock)
        return connection

    def _read_response(self, get_response):
        with suppress(OSError, http.client.HTTPException), get_response() as response:
            if session_id := response.getheader("Mcp-Session-Id"):
                self.headers["Mcp-Session-Id"] = session_id
            for line in response:
                if line.startswith((b"data:", b"{")):
                    self.receive_line(line.decode().removeprefix("data:"))
