"""Each interface records its calls, and the record survives faults."""

import asyncio
import os
import signal
import subprocess
import sys
import threading

import pytest

from support.activity import list_fields, list_problems, publish_call, record_call
from support.cli import InProcessCli, run_program
from support.gates import GateHarness
from support.hooks import POLICY_RULES, HookHarness, assert_allowed, assert_blocked, needs_linux
from support.mcp_gate import McpGateHarness, parse_pending_proposal
from support.polling import wait_until
from support.scripted_gate import ScriptedGate
from vera import AwaitingAssent, Unreachable, guarded, limits
from vera.activity.spool import Spool
from vera.policy.config import GateConfig
from vera.policy.model import Deny
from vera_tools.hooks.command import stop_daemon

slow = pytest.mark.slow

COUNCIL = "a" * 64
RESULT_FIELDS = ("decision", "approvers", "outcome")
UNCLOSED_SCRIPT = """
import sys, vera
from vera.policy.config import GateConfig

@vera.guarded(vera.Node(sys.argv[1]), config=GateConfig(sys.argv[2], {"look": None}), name="look")
def look(): pass

look()
"""


@pytest.fixture
def hook(ops, tmp_path):
    with HookHarness(tmp_path, ops.gate.directory, ops.id) as harness:
        yield harness


def approve_pending_call(ops):
    [decision] = ops.ana.proposals(wait=30)
    ops.approve_proposal(decision.proposal.digest)


def test_decorator_records_outcomes_of_allowed_calls(node):
    agent = node()
    guard = guarded(agent, config=GateConfig(COUNCIL, {"divide": None}), name="divide")
    divide = guard(lambda divisor: 1 / divisor)

    @guard
    async def divide_async(divisor):
        return 1 / divisor

    for function in (divide, lambda divisor: asyncio.run(divide_async(divisor))):
        function(1)
        with pytest.raises(ZeroDivisionError):
            function(0)
    expected_calls = [({"divisor": 1}, "succeeded"), ({"divisor": 0}, "failed")] * 2
    assert list_fields(agent, "arguments", "outcome", decision="allowed") == expected_calls


def test_spool_has_no_credential(node):
    agent = node()
    text = "stub postgres://app:hunter2abc@db.example.com/shop"
    record_call(agent, COUNCIL, decision=Deny("rule", text), command=text)
    [path] = (agent.directory / "activity-spool").iterdir()
    assert path.read_text().count("db.example.com") == 2
    assert "hunter2abc" not in path.read_text()
    assert path.stat().st_mode & 0o077 == 0


def test_failed_write_and_damaged_line_are_counted_as_lost(node):
    agent = node()
    spool_directory = agent.directory / "activity-spool"
    spool_directory.touch()
    record_call(agent, COUNCIL, "lost")
    spool_directory.unlink()
    record_call(agent, COUNCIL, "first")
    with open(spool_directory / f"{COUNCIL}.open", "ab") as file:
        file.write(b'\n{"id": "')
    record_call(agent, COUNCIL, "second")
    assert list_fields(agent, "tool") == [("first",), ("second",)]
    assert list_problems(agent.activity.list_calls()) == [("lost", agent.key, 2)]


def test_deeply_nested_spool_entry_is_counted_as_lost(node):
    agent = node()
    record_call(agent, COUNCIL, "first", value="nested")
    path = agent.directory / "activity-spool" / f"{COUNCIL}.open"
    path.write_text(path.read_text().replace('"nested"', "[" * 300 + "]" * 300))
    assert list_problems(agent.activity.list_calls()) == [("lost", agent.key, 1)]


def test_full_spool_keeps_calls_without_arguments(node, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ACTIVITY_SPOOL_BYTES", 10)
    agent = node()
    for index in range(2):
        record_call(agent, COUNCIL, index=index)
    assert list_fields(agent, "arguments", "truncated") == [({"index": 0}, False), ({}, True)]


def test_entry_is_written_again_if_its_file_was_published_meanwhile(tmp_path, monkeypatch):
    spool = Spool(tmp_path)
    original_fstat = os.fstat

    def publish_and_stat(descriptor):
        monkeypatch.undo()
        for path in spool.close_segments(COUNCIL):
            path.unlink()
        return original_fstat(descriptor)

    monkeypatch.setattr(os, "fstat", publish_and_stat)
    spool.append_entry(COUNCIL, {"id": "1", "ts": 1})
    assert spool.read_council_entries(COUNCIL) == [{"id": "1", "ts": 1}]


def test_reports_include_unpublished_calls_of_protected_agents(node):
    admin, agent = node("admin"), node("admin/agents/coder")
    record_call(agent, COUNCIL, decision=Deny("rule", "why"))
    record_call(agent, COUNCIL)
    assert list_fields(admin, "agent", "published") == [(agent.key, False)] * 2
    [call] = InProcessCli(admin.directory)("policy", "report")["calls"]
    assert (call["agent"], call["decision"], call["enforced"]) == ("coder", "deny", True)


@slow
def test_concurrent_publication_loses_and_repeats_no_call(ops):
    def record_calls():
        for _ in range(300):
            record_call(ops.gate, ops.id).save_outcome("succeeded")

    threads = [threading.Thread(target=record_calls) for _ in range(3)]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        ops.gate.activity.publish_spool()
    ops.gate.activity.publish_spool()
    assert list_fields(ops.ana, "outcome") == [("succeeded",)] * 900


@slow
def test_crash_after_signing_repeats_no_call(ops):
    record_call(ops.gate, ops.id)
    [path] = (ops.gate.directory / "activity-spool").iterdir()
    content = path.read_bytes()
    ops.gate.activity.publish_spool()
    path.with_suffix(".1").write_bytes(content)
    publish_call(ops.gate, ops.id, "next")
    assert list_fields(ops.ana, "tool") == [("shell",), ("next",)]


@slow
def test_sync_publishes_calls_of_an_outage(ops):
    ops.relay.stop()
    with pytest.raises(Unreachable):
        publish_call(ops.gate, ops.id)
    ops.gate.close()
    ops.relay.start()
    assert list_fields(ops.ana, "tool") == []
    InProcessCli(ops.gate.directory)("sync")
    assert list_fields(ops.ana, "tool") == [("shell",)]
    assert not ops.gate.activity.has_spooled_calls()


@slow
def test_script_that_never_closes_its_node_publishes_at_exit(ops):
    ops.gate.sync()
    subprocess.run([sys.executable, "-c", UNCLOSED_SCRIPT, ops.gate.directory, ops.id], check=True)
    assert list_fields(ops.ana, "tool", "outcome") == [("look", "succeeded")]


@slow
def test_decorator_records_approvals(ops):
    @guarded(ops.gate, council=ops.id, rule="deploy", wait_seconds=0, name="send")
    def send(to):
        return to

    with pytest.raises(AwaitingAssent) as raised:
        send("ops")
    ops.approve_proposal(raised.value.proposal)
    send("ops")
    harness = GateHarness(ops, upstream={"function": "send"})
    capability = harness.grant_standing_capability(holder=ops.gate.key)
    harness.service.close()
    send("dev")
    ops.gate.activity.publish_spool()
    assert list_fields(ops.bot, *RESULT_FIELDS, "approval", "proposal") == [
        ("pending", (), "not_run", None, raised.value.proposal),
        ("approved", ("ana", "ci"), "succeeded", "vote", raised.value.proposal),
        ("approved", ("ana", "ci"), "succeeded", "capability", capability),
    ]


@slow
def test_run_publishes_before_it_exits(ops, tmp_path):
    for name in ("allowed", "guarded", "unlisted"):
        (tmp_path / name).write_text("#!/bin/sh\nexit 4\n")
        (tmp_path / name).chmod(0o755)
    tools = f'"{tmp_path}/allowed" = "allow"\nguarded = {{ rule = "deploy" }}'
    (tmp_path / "gate.toml").write_text(f'council = "{ops.id}"\n[tools]\n{tools}')
    options = ["--dir", ops.gate.directory, "--config", tmp_path / "gate.toml", "--wait", 0]
    for name, code in (("allowed", 4), ("unlisted", 1), ("guarded", 1)):
        run_program("vera", "run", *options, "--", tmp_path / name, code=code)
    approve_pending_call(ops)
    run_program("vera", "run", *options, "--", tmp_path / "guarded", code=4)
    assert list_fields(ops.bot, *RESULT_FIELDS) == [
        ("allowed", (), "failed"),
        ("denied", (), "not_run"),
        ("pending", (), "not_run"),
        ("approved", ("ana", "ci"), "failed"),
    ]


@slow
def test_proxy_records_every_decision(ops, tmp_path):
    with McpGateHarness(ops, tmp_path).connect_stdio() as client:
        client.call_tool("look")
        client.call_tool("look", fail=True)
        client.call_failing_tool("hidden")
        with pytest.raises(Exception, match="nonexistent"):
            client.call_tool("nonexistent")
        ops.approve_proposal(parse_pending_proposal(client.call_failing_tool("write")))
        client.call_tool("write")
    assert list_fields(ops.bot, "tool", *RESULT_FIELDS) == [
        ("look", "allowed", (), "succeeded"),
        ("look", "allowed", (), "failed"),
        ("hidden", "denied", (), "not_run"),
        ("nonexistent", "denied", (), "not_run"),
        ("write", "pending", (), "not_run"),
        ("write", "approved", ("ana", "ci"), "succeeded"),
    ]


@slow
def test_shared_proxy_names_the_caller_and_publishes_while_running(ops, tmp_path, cleanup):
    proxy = ScriptedGate(ops, tmp_path, cleanup)
    proxy.start_http()
    proxy.connect_http("bot").call_tool("look")
    wait_until(lambda: list_fields(ops.ana, "tool"))
    assert list_fields(ops.ana, "agent", "caller", agent=ops.bot.key) == [
        (ops.gate.key, ops.bot.key)
    ]
    assert list_fields(ops.ana, "tool", agent=ops.ci.key) == []


@slow
def test_hook_records_every_decision(hook, ops):
    def send_call_and_outcome(command):
        assert_allowed(hook.send_command(command, tool_use_id=command))
        hook.send_command(command, tool_use_id=command, hook_event_name="PostToolUse")

    send_call_and_outcome("ls")
    assert_blocked(hook.send_command("forbidden-stub"))
    assert_blocked(hook.send_tool("Bash", command=1))
    assert_blocked(hook.send_command("deploy-stub"))
    approve_pending_call(ops)
    send_call_and_outcome("deploy-stub")
    hook.write_policy(f'policy.mode = "observe"\n{POLICY_RULES}')
    assert_allowed(hook.send_command("forbidden-stub"))
    stop_daemon(hook.directory)
    assert list_fields(ops.bot, *RESULT_FIELDS, "rule") == [
        ("allowed", (), "succeeded", "routine.reads"),
        ("denied", (), "not_run", "forbidden"),
        ("denied", (), "not_run", None),
        ("pending", (), "not_run", "deployments"),
        ("approved", ("ana", "ci"), "succeeded", "deployments"),
        ("observed", (), "unknown", "forbidden"),
    ]
    assert InProcessCli(hook.directory)("policy", "report")["total"] == 5


@slow
@needs_linux
def test_hook_call_survives_an_outage_and_a_kill(hook, ops):
    ops.relay.stop()
    assert_allowed(hook.send_command("echo first"))
    os.kill(hook.get_daemon_pid(), signal.SIGKILL)
    ops.relay.start()
    assert_allowed(hook.send_command("echo second"))
    wait_until(lambda: len(list_fields(ops.ana, "tool")) == 3)
    assert list_fields(ops.ana, "arguments")[0] == ({"command": "echo first"},)
