"""`vera mcp` with clients other than the Python SDK, and the configuration of each client."""

import json
import subprocess
import tomllib

import pytest

from support.cli import PROGRAM_DIRECTORY, run_program
from support.commons_scenario import connect_peers
from support.mcp import JS_DIRECTORY, launch_mcp_server, require_nodejs
from vera import limits
from vera_tools.mcp.client_config import CLIENTS

INITIALIZE_PARAMETERS = {
    "protocolVersion": "2025-06-18",
    "capabilities": {},
    "clientInfo": {"name": "test", "version": "1"},
}


@pytest.fixture
def server(tmp_path):
    """A `vera mcp` process for a directory that does not exist yet."""
    argv = [PROGRAM_DIRECTORY / "vera", "mcp", "--dir", tmp_path / "new"]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        yield server


def call_method(server, request_id, method, parameters):
    request = {"jsonrpc": "2.0", "id": request_id, "method": method, "params": parameters}
    print(json.dumps(request), file=server.stdin, flush=True)
    return json.loads(server.stdout.readline())


def parse_server_entry(client_name, config_text):
    if client_name == "codex":
        return tomllib.loads(config_text)["mcp_servers"]["vera"]
    servers_key = "servers" if client_name == "vscode" else "mcpServers"
    return json.loads(config_text)[servers_key]["vera"]


def test_first_run_writes_only_json_rpc_to_stdout(server):
    assert "result" in call_method(server, 0, "initialize", INITIALIZE_PARAMETERS)
    assert "result" in call_method(server, 1, "tools/call", {"name": "id"})
    remaining_output, _stderr = server.communicate()
    assert remaining_output == ""
    assert server.returncode == 0


@pytest.mark.slow
def test_oversized_request_does_not_stop_server(server):
    call_method(server, 0, "initialize", INITIALIZE_PARAMETERS)
    padding = " " * limits.MAX_MCP_REQUEST_BYTES
    print('{"jsonrpc": "2.0", "id": 1, "method": "ping"}' + padding, file=server.stdin)
    print('{"jsonrpc": "2.0", "id": 2, "method": "ping"}', file=server.stdin, flush=True)
    responses = map(json.loads, server.stdout)
    first_success = next(response for response in responses if "result" in response)
    assert first_success["id"] == 2


@pytest.mark.slow
def test_typescript_client_calls_tools(relay, node):
    require_nodejs()
    agent = node("agent")
    peer = node("peer")
    connect_peers(relay.url, agent, peer)
    peer.post("hello")
    calls = [
        {"name": "id", "arguments": {}},
        {"name": "post", "arguments": {"to": "all", "data": {"a": 1}}},
        {"name": "inbox", "arguments": {}},
        {"name": "peers", "arguments": {}},
        {"name": "post", "arguments": {}},
    ]
    server_argv = [PROGRAM_DIRECTORY / "vera", "mcp", "--dir", agent.directory]
    argv = ["node", JS_DIRECTORY / "mcp-client.js", json.dumps(calls), *server_argv]
    results = json.loads(subprocess.check_output(argv, timeout=100))["results"]
    assert [bool(result.get("isError")) for result in results] == [False, False, False, False, True]
    assert "hello" in results[2]["structuredContent"]["messages"][0]["framed"]
    assert [message.untrusted_body for message in peer.inbox()] == [{"a": 1}]


@pytest.mark.slow
def test_config_gives_each_client_its_own_key(cli):
    keys = {cli().key}
    for client_name in CLIENTS:
        setup = cli()("mcp", "config", client_name)
        entry = parse_server_entry(client_name, setup["config"])
        assert [entry["command"], *entry["args"]] == setup["command"]
        keys.add(setup["agentId"])
    assert len(keys) == 1 + len(CLIENTS)


@pytest.mark.slow
def test_config_with_invite_admits_agent(team, cli):
    setup = cli("server")("mcp", "config", "codex", "--invite")
    with launch_mcp_server(*parse_server_entry("codex", setup["config"])["args"]) as client:
        assert client("post", to="all", text="hello")["published"]
        assert "codex" in client("id")["profile"]
    assert [message.name for message in team.root.inbox()] == ["codex"]


@pytest.mark.slow
def test_config_refuses_own_directory_for_agent(cli):
    cli()("mcp", "config", "codex", "--agent-dir", cli().directory, code=2)


@pytest.mark.slow
def test_server_refuses_locked_key(node):
    locked_node = node()
    locked_node.node_directory.identity.lock_key("correct horse")
    assert "locked" in run_program("vera", "mcp", "--dir", locked_node.directory, code=1).stderr
