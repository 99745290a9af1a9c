"""`vera gate` over stdio."""

import json
import re
import sys

import pytest
from mcp import MCPError

from support.cli import run_program
from support.councils import LiveCouncil
from support.mcp import FILE_SERVER, launch_mcp_server, require_nodejs
from support.mcp_gate import UPSTREAM_PATH, McpGateHarness, parse_pending_proposal
from support.polling import wait_until


@pytest.fixture
def harness(ops, tmp_path):
    return McpGateHarness(ops, tmp_path)


@pytest.fixture(scope="module")
def shared_harness(shared_ops, tmp_path_factory):
    return McpGateHarness(shared_ops, tmp_path_factory.mktemp("gate"))


@pytest.fixture(scope="module")
def shared_client(shared_harness):
    extra_toml = '[resources]\n"note://a" = "allow"\n[prompts]\na = "allow"'
    with shared_harness.connect_stdio(extra_toml, wait_seconds=60) as client:
        yield client


@pytest.fixture
def client(shared_client, shared_harness):
    """The module-scoped gate client, with the upstream's recorded calls cleared."""
    shared_harness.effects_path.unlink(missing_ok=True)
    return shared_client


def test_only_configured_tools_are_listed(client):
    assert list(client.list_tools()) == ["look", "write"]


def test_only_guarded_tool_mentions_approval(client):
    tools = client.list_tools()
    assert "approval" in tools["write"].description
    assert tools["look"].description is None


def test_allowed_tool_is_forwarded(client, shared_harness):
    assert not client.call_tool("look").is_error
    assert shared_harness.read_effects() == [["look", {}]]


def test_unlisted_tool_is_not_forwarded(client, shared_harness):
    assert "tool_not_listed" in client.call_failing_tool("hidden")
    assert shared_harness.read_effects() == []


def test_only_configured_resources_are_listed(client):
    resources = client.call_method("list_resources").resources
    assert [resource.uri for resource in resources] == ["note://a"]


def test_only_configured_prompts_are_listed(client):
    prompts = client.call_method("list_prompts").prompts
    assert [prompt.name for prompt in prompts] == ["a"]


def test_only_configured_resource_is_readable(client):
    assert client.call_method("read_resource", "note://a").contents
    with pytest.raises(MCPError, match="denied"):
        client.call_method("read_resource", "note://b")


def test_only_configured_prompt_is_readable(client):
    assert client.call_method("get_prompt", "a").messages == []
    with pytest.raises(MCPError, match="denied"):
        client.call_method("get_prompt", "b")


@pytest.mark.parametrize(("is_error", "expected"), [(False, "succeeded"), (True, "failed")])
def test_waiting_call_runs_when_approved(client, shared_harness, is_error, expected):
    call = client.start_call("write", fail=is_error)
    proposal = shared_harness.approve_next_proposal()
    assert call.result().is_error == is_error
    assert shared_harness.list_outcomes(proposal) == [expected]
    assert shared_harness.read_effects() == [["write", {"fail": is_error}]]


@pytest.mark.parametrize(("error_code", "expected"), [(-32603, "unknown"), (-32602, "failed")])
def test_protocol_error_is_failed_only_for_rejection(client, shared_harness, error_code, expected):
    call = client.start_call("write", error_code=error_code)
    proposal = shared_harness.approve_next_proposal()
    with pytest.raises(MCPError):
        call.result()
    assert shared_harness.list_outcomes(proposal) == [expected]


def test_ambiguous_number_is_rejected(client):
    assert "beyond 2^53" in client.call_failing_tool("write", id=725653563933458400)


def test_server_receives_the_json_that_voters_saw(client, shared_harness, shared_ops):
    arguments = {"z": [2.0, 2**53 - 1, 1e21, 0.1, None], "a": "é\0\r\n😀", "none": None}
    call = client.start_call("write", **arguments)
    decision = shared_ops.ana.tally(shared_harness.approve_next_proposal())
    call.result()
    approved_arguments = shared_ops.ana.councils.action(decision)["value"]["arguments"]
    assert json.dumps(shared_harness.read_effects()) == json.dumps([["write", approved_arguments]])


@pytest.mark.slow
def test_result_with_lone_surrogate_has_its_outcome(harness):
    with harness.connect_stdio(wait_seconds=60) as client:
        call = client.start_call("write", surrogate=True)
        proposal = harness.approve_next_proposal()
        assert call.result().content[0].text == "done\ufffd"
    assert harness.list_outcomes(proposal) == ["succeeded"]


@pytest.mark.slow
def test_server_crash_spends_only_running_call(harness):
    with harness.connect_stdio(wait_seconds=60) as client:
        crashing_call = client.start_call("write", crash=True)
        crashing_proposal = harness.approve_next_proposal()
        assert crashing_call.result().is_error
        later_call = client.start_call("write", late=True)
        later_proposal = harness.approve_next_proposal()
        assert not later_call.result().is_error
    assert harness.list_outcomes(crashing_proposal) == ["unknown"]
    assert harness.list_outcomes(later_proposal) == ["succeeded"]
    assert harness.read_effects() == [["write", {"crash": True}], ["write", {"late": True}]]


@pytest.mark.slow
def test_server_that_requests_input_is_not_called_again(harness, ops):
    script = UPSTREAM_PATH.with_name("input_required_upstream.py")
    harness.upstream_command = (sys.executable, "-P", script, harness.effects_path)
    with harness.connect_stdio() as client:
        ops.approve_proposal(parse_pending_proposal(client.call_failing_tool("write")))
        assert client.call_failing_tool("write").startswith("outcome_unknown")
    assert harness.read_effects() == ["write"]


@pytest.mark.slow
def test_call_cancelled_while_the_server_is_blocked_does_not_start(harness, ops):
    pause_file = harness.effects_path.with_name("effects.paused")
    with harness.connect_stdio() as client:
        proposal = parse_pending_proposal(client.call_failing_tool("write", n=1))
        ops.approve_proposal(proposal)
        pause_file.touch()
        call = client.start_call("write", n=1)
        wait_until(pause_file.read_text)
        call.cancel()
        # The response to a later request shows that the gate has read the cancellation.
        assert "tool_not_listed" in client.call_failing_tool("hidden")
        pause_file.unlink()
        client.list_tools()
    assert harness.read_effects() == []
    assert harness.list_outcomes(proposal) == []


@pytest.mark.slow
def test_real_file_server_writes_only_approved_content_once(ops, tmp_path, cli):
    require_nodejs()
    target = tmp_path / "files" / "release.txt"
    target.parent.mkdir()
    server = ["node", FILE_SERVER, target.parent]
    config_path = tmp_path / "gate.toml"
    gate_command = ("gate", "--dir", ops.gate.directory)
    run_program("vera", *gate_command, "init", "--out", config_path, "--", *server)
    config = config_path.read_text()
    assert 'write_file = { rule = "deploy" }' in config
    assert '= "allow"' not in config  # Nobody has confirmed the read-only tools.
    config_path.write_text(config.replace("wait_seconds = 30", "wait_seconds = 0"))

    def propose_write(client, content):
        error_text = client.call_failing_tool("write_file", path=str(target), content=content)
        return parse_pending_proposal(error_text)

    serve_command = (*gate_command, "--config", config_path, "--", *server)
    with launch_mcp_server(*serve_command) as client:
        proposal = propose_write(client, "1.4")
    ops.approve_proposal(proposal)
    with launch_mcp_server(*serve_command, mode="legacy") as client:
        assert propose_write(client, "6.6") != proposal
        assert not target.exists()
        assert client("write_file", path=str(target), content="1.4")
        assert target.read_text() == "1.4"
        target.unlink()
        assert propose_write(client, "1.4") != proposal
        assert not target.exists()

    trail_path = tmp_path / "trail.json"
    [run] = cli("ana")("trail", proposal, "--out", trail_path)["executed"]
    assert run["outcome"] == "succeeded"
    recount = run_program("vera-recount", trail_path, "--council", ops.id, "--gate", ops.gate.key)
    assert re.search("PROPOSED.*APPROVED.*EXECUTED.*succeeded", recount.stdout, re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("extra_toml", "arguments", "expected_message"),
    [
        ("", ["--listen", "0", "--", "x"], "no callers"),
        ('[callers]\nbot = "BOT_KEY"', ["--listen", "0.0.0.0:0", "--", "x"], "unencrypted"),
        ('[callers]\nbot = "BOT_KEY"', ["--listen", "65536", "--", "x"], "HOST:PORT"),
        ('x = { rule = "typo" }', ["--", "x"], "no rule"),
        ("", ["--", sys.executable, "-c", "pass"], "cannot start"),
    ],
)
def test_misconfigured_gate_exits(shared_ops, tmp_path, extra_toml, arguments, expected_message):
    harness = McpGateHarness(shared_ops, tmp_path)
    options = harness.write_config(extra_toml.replace("BOT_KEY", shared_ops.bot.key))
    assert expected_message in run_program("vera", "gate", *options, *arguments, code=2).stderr


@pytest.mark.slow
def test_init_needs_a_rule_if_the_charter_has_several(relay, node, cli):
    LiveCouncil(relay, node, '[rules.prod]\nthreshold = "1"\n[rules.dev]\nthreshold = "1/4"')
    assert '"dev", "prod"' in cli("gate").run_text("gate", "init", "--out", "-", code=2).stderr
    config = cli("gate").run_text("gate", "init", "--out", "-", "--rule", "prod").stdout
    assert 'run = { rule = "prod" }' in config
