"""`vera gate --listen`."""

import json
import socket
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException
from urllib.parse import urlsplit

import httpx2
import pytest
from mcp.client.streamable_http import streamable_http_client

from support.gates import GateHarness
from support.mcp import connect_client
from support.mcp_gate import McpGateHarness, parse_pending_proposal
from support.polling import wait_until
from vera.capability.caller_token import verify_caller_token

pytestmark = pytest.mark.slow

JSON_HEADERS = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}


@pytest.fixture
def harness(ops, tmp_path):
    return McpGateHarness(ops, tmp_path)


@pytest.fixture
def token(ops):
    return GateHarness(ops).sign_token(ops.bot)


def build_write_call(request_id, arguments):
    parameters = {"name": "write", "arguments": arguments}
    return {"jsonrpc": "2.0", "id": request_id, "method": "tools/call", "params": parameters}


def call_write(url, token, **arguments):
    """Return the result's text, the status of an HTTP error, or None if the connection fails."""
    headers = dict(JSON_HEADERS)
    if token:
        headers["Authorization"] = f"Bearer {token}"
    body = json.dumps(build_write_call(1, arguments)).encode()
    try:
        with urllib.request.urlopen(urllib.request.Request(url, body, headers)) as response:
            return json.load(response)["result"]["content"][0]["text"]
    except urllib.error.HTTPError as error:
        return error.code
    except OSError, HTTPException:
        return None


def approve_write(ops, url, token, **arguments):
    proposal = parse_pending_proposal(call_write(url, token, **arguments))
    ops.approve_proposal(proposal)
    return proposal


def send_rpc(url, token, revision, message):
    """Return the open socket on which the JSON-RPC `message` was sent."""
    headers = JSON_HEADERS | {
        "Host": urlsplit(url).netloc,
        "Authorization": f"Bearer {token}",
        "MCP-Protocol-Version": revision,
    }
    if revision == "2026-07-28":
        headers |= {"Mcp-Method": message["method"], "Mcp-Name": "write"}
        message["params"]["_meta"] = {
            "io.modelcontextprotocol/protocolVersion": revision,
            "io.modelcontextprotocol/clientCapabilities": {},
        }
    body = json.dumps({"jsonrpc": "2.0", **message})
    header_lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    connection = socket.create_connection(("127.0.0.1", urlsplit(url).port), timeout=60)
    request = f"POST /mcp HTTP/1.1\r\n{header_lines}Content-Length: {len(body)}\r\n\r\n{body}"
    connection.sendall(request.encode())
    return connection


@pytest.mark.slow
def test_token_is_for_the_current_key_of_a_rotated_gate(team, cli):
    caller, gate = team.add_member("caller"), team.add_member("gate")
    current_key = gate.keys.rotate().key

    def create_token():
        return cli("caller")("gate", "token", f"--gate={gate.key}")["token"]

    assert verify_caller_token(create_token(), current_key, 0) == caller.key
    team.relay.stop()
    assert verify_caller_token(create_token(), current_key, 0) == caller.key


def test_only_token_of_listed_caller_is_accepted(harness, ops, cli):
    token = cli("bot")("gate", "token", "--gate", ops.gate.key)["token"]
    unlisted_token = GateHarness(ops).sign_token(ops.ci)
    statement, _, _ = token.rpartition(".")
    _, _, other_signature = unlisted_token.rpartition(".")
    with harness.serve_http() as gate:
        assert call_write(gate.url, None) == 401
        assert call_write(gate.url, unlisted_token) == 401
        assert call_write(gate.url, f"{statement}.{other_signature}") == 401
        assert call_write(gate.url, token).startswith("pending")


def test_sdk_client_calls_tools_over_http(harness, token):
    http_client = httpx2.AsyncClient(headers={"Authorization": f"Bearer {token}"})
    with (
        harness.serve_http() as gate,
        connect_client(streamable_http_client(gate.url, http_client=http_client)) as client,
    ):
        assert not client.call_tool("look").is_error
        assert parse_pending_proposal(client.call_failing_tool("write", n=2))


def test_fifty_callers_of_two_gate_processes_cause_one_effect(harness, ops, token, monkeypatch):
    monkeypatch.setenv("TOOL_SECRET", "from the gate's environment")
    with harness.serve_http() as first_gate, harness.serve_http() as second_gate:
        approve_write(ops, first_gate.url, token, n=1)
        urls = [first_gate.url, second_gate.url] * 25
        with ThreadPoolExecutor(50) as pool:
            results = list(pool.map(lambda url: call_write(url, token, n=1), urls))
    assert results.count("from the gate's environment") == 1
    assert len(harness.read_effects()) == 1


def test_call_interrupted_by_sigkill_is_not_repeated(harness, ops, token):
    with harness.serve_http() as first_gate, harness.serve_http() as second_gate:
        proposal = approve_write(ops, first_gate.url, token, hang=True)
        with ThreadPoolExecutor(50) as pool:
            calls = [pool.submit(call_write, first_gate.url, token, hang=True) for _ in range(50)]
            wait_until(harness.read_effects)
            first_gate.kill()
        assert "done" not in [call.result() for call in calls]
        assert parse_pending_proposal(call_write(second_gate.url, token, hang=True)) != proposal
    assert len(harness.read_effects()) == 1
    assert harness.list_outcomes(proposal) == ["unknown"]


def test_sigterm_lets_running_call_finish(harness, ops, token):
    # The call must outlast the HTTP server's own shutdown timeout.
    with harness.serve_http() as gate, ThreadPoolExecutor() as pool:
        proposal = approve_write(ops, gate.url, token, sleep=3)
        call = pool.submit(call_write, gate.url, token, sleep=3)
        wait_until(harness.read_effects)
        gate.terminate()
        assert call.result() == "done"
        assert gate.wait() == 0
    assert harness.list_outcomes(proposal) == ["succeeded"]


def test_sigterm_ends_call_that_waits_for_votes(harness, ops, token):
    with harness.serve_http(wait_seconds=60) as gate, ThreadPoolExecutor() as pool:
        call = pool.submit(call_write, gate.url, token, n=1)
        assert ops.ana.proposals(wait=60)
        gate.terminate()
        assert call.result().startswith("not_run")
        assert gate.wait() == 0


@pytest.mark.parametrize("revision", ["2025-11-25", "2026-07-28"])
@pytest.mark.parametrize("ending", ["disconnect", "cancel"])
def test_http_call_that_its_caller_ended_does_not_start(harness, ops, token, revision, ending):
    with harness.serve_http(wait_seconds=60) as gate:
        with send_rpc(gate.url, token, revision, build_write_call(7, {"n": 1})) as connection:
            [decision] = ops.ana.proposals(wait=60)
            if ending == "cancel":
                params = {"requestId": 7, "reason": "Request timed out"}
                notification = {"method": "notifications/cancelled", "params": params}
                with send_rpc(gate.url, token, revision, notification):
                    assert connection.recv(4096)
        ops.approve_proposal(decision.proposal.digest)
        # If the first call had started, this one would find the approval spent, and would wait.
        assert call_write(gate.url, token, n=1) == "done"
        assert len(harness.read_effects()) == 1
