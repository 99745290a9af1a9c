"""The life cycle of the gate and its server: restarts, pins and shutdown."""

import json
import tomllib

import pytest

from support.cli import run_program
from support.polling import wait_until
from support.rpc_clients import STATELESS_META, get_text
from support.scripted_gate import TOOLS_TOML, build_tool, is_running
from support.terminal import Terminal

pytestmark = pytest.mark.slow

READ_ONLY = {"annotations": {"readOnlyHint": True}}


def test_server_that_exits_on_discovery_is_initialized(proxy):
    proxy.create_file("no-discover")
    response = proxy.start_stdio().call_tool("look", _meta=STATELESS_META)
    assert response["result"]["resultType"] == "complete"
    assert proxy.list_received("tools/call") == [{"name": "look", "arguments": {}}]


def test_piped_requests_are_answered_before_the_exit(proxy):
    call = b'{"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "look"}}'
    output = run_program("vera", *proxy.build_command()[1:], input=b"{\n" + call).stdout
    parse_error, response = map(json.loads, output.splitlines())
    assert (parse_error["error"]["code"], get_text(response)) == (-32700, "done")


def test_dead_server_gets_no_proposal_until_it_is_restarted(proxy):
    proxy.write_config(TOOLS_TOML + '[resources]\n"note://a" = "allow"')
    proxy.start_http()
    client = proxy.connect_http()
    client.send_request("resources/subscribe", uri="note://a")
    proxy.create_file("broken")
    assert get_text(client.call_tool("look", {"crash": 1})).startswith("outcome_unknown")
    assert get_text(client.call_tool("write")).startswith("not_run")
    assert proxy.ops.ana.proposals() == []
    assert client.get_status("GET", path="/health") == 503
    proxy.wait_for_log("it exited with code 3")

    (proxy.directory / "broken").unlink()
    wait_until(lambda: client.get_status("GET", path="/health") == 200)
    assert get_text(client.call_tool("write")).startswith("pending")
    assert len(proxy.list_received("resources/subscribe")) == 2


def test_repeated_call_reports_previous_run(proxy):
    client = proxy.connect_stdio()
    client.call_tool("write")
    proposal = proxy.approve_next_proposal()
    assert get_text(client.call_tool("write")) == "done"
    text = get_text(client.call_tool("write"))
    assert "It has not run again" in text
    assert proxy.wait_for_proposal() != proposal


@pytest.mark.parametrize(("signal_count", "expected"), [(1, "succeeded"), (2, "unknown")])
def test_shutdown_records_the_call_and_leaves_no_process(proxy, signal_count, expected):
    proxy.write_config(settings="wait_seconds = 60")
    client = proxy.connect_stdio()
    call = client.start_call("write", {"spawn": 1, "wait_for": "release"})
    proposal = proxy.approve_next_proposal()
    wait_until(lambda: len(proxy.read_lines("pids")) == 2)
    proxy.process.terminate()
    wait_until(lambda: get_text(client.call_tool("look")).startswith("not_run"))
    if signal_count == 2:
        proxy.process.terminate()
    else:
        proxy.create_file("release")
    assert proxy.process.wait(30) == 0
    assert get_text(client.wait_for_response(call)).startswith(("done", "outcome_unknown"))
    assert proxy.list_outcomes(proposal) == [expected]
    wait_until(lambda: not any(map(is_running, proxy.read_lines("pids"))))
    assert "Traceback" not in proxy.log_path.read_text()


def test_session_outlives_a_restart_of_the_gate(proxy):
    proxy.start_http()
    client = proxy.connect_http()
    proxy.process.terminate()
    assert proxy.process.wait(30) == 0
    proxy.start_http(client.port)
    assert get_text(client.call_tool("look")) == "done"


def test_observe_mode_lists_and_forwards_everything(proxy):
    proxy.write_config(TOOLS_TOML + '[policy]\nmode = "observe"')
    client = proxy.connect_stdio()
    assert list(client.list_tools().values()) == list(map(build_tool, ("look", "write", "hidden")))
    assert [get_text(client.call_tool(name)) for name in ("write", "hidden")] == ["done", "done"]
    assert "result" in client.send_request("resources/read", uri="note://b")


def test_rule_decides_by_argument(proxy):
    rule = '[[policy.rules]]\ntool = "look"\narguments = { path = "/prod/*" }\n'
    proxy.write_config(f'{TOOLS_TOML}{rule}decision = "require_approval"')
    client = proxy.connect_stdio()
    assert get_text(client.call_tool("look", {"path": "/dev/a"})) == "done"
    assert get_text(client.call_tool("look", {"path": "/prod/a"})).startswith("pending")
    assert "only in case" in client.call_tool("look", {"Path": "/prod/a"})["error"]["message"]


def test_silently_changed_tool_needs_approval_until_confirmed(proxy):
    proxy.set_tools(build_tool("look", **READ_ONLY), build_tool("write"))
    run_program("vera", *proxy.build_subcommand("init", "--yes"))
    config = proxy.config_path.read_text()
    proxy.config_path.write_text(config.replace("wait_seconds = 30", "wait_seconds = 0"))
    client = proxy.connect_stdio()
    assert get_text(client.call_tool("look")) == "done"

    proxy.set_tools(build_tool("look", description="Also deletes.", **READ_ONLY))
    wait_until(lambda: get_text(client.call_tool("look")).startswith("pending"))
    decision = proxy.ops.ana.tally(proxy.approve_next_proposal())
    assert "definition has changed" in str(proxy.ops.ana.councils.action(decision))
    assert get_text(client.call_tool("look")) == "done"
    assert get_text(client.call_tool("look")).startswith("pending")

    assert "Also deletes." in run_program("vera", *proxy.build_subcommand("confirm"), code=2).stderr
    run_program("vera", *proxy.build_subcommand("confirm", "--yes"))
    proxy.wait_for_log("reloaded")
    assert get_text(client.call_tool("look")) == "done"


@pytest.mark.parametrize(("answer", "expected"), [("y", "allow"), ("n", {"rule": "deploy"})])
def test_init_asks_before_it_allows_read_only_tools(proxy, answer, expected):
    malformed_tool = {"name": "union", "inputSchema": {"anyOf": []}}
    proxy.set_tools(build_tool("look", **READ_ONLY), build_tool("write"), malformed_tool)
    with Terminal(*proxy.build_subcommand("init")) as terminal:
        terminal.expect_output("Allow them without a vote")
        terminal.type_line(answer)
        assert terminal.process.wait(30) == 0
    config = tomllib.loads(proxy.config_path.read_text())
    assert config["tools"] == {"look": expected, "write": {"rule": "deploy"}}
    assert list(config["pins"]) == ["look"]


def test_every_open_request_gets_a_response_at_the_exit(proxy):
    client = proxy.connect_stdio()
    call = client.start_call("look", {"wait_for": "never"})
    waiting_call = client.start_request(
        "subscriptions/listen", notifications={}, _meta=STATELESS_META
    )
    client.wait_for_method("notifications/subscriptions/acknowledged")
    wait_until(lambda: proxy.list_received("tools/call"))
    proxy.process.stdin.close()
    client.wait_for_response(waiting_call)  # The gate has read the end of its input.
    proxy.process.terminate()
    assert proxy.process.wait(30) == 0
    assert get_text(client.wait_for_response(call)).startswith("outcome_unknown")
