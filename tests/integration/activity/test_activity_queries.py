"""Who can read recorded calls, what a batch cannot claim, and what a result admits to lack."""

import csv
import io
import json

import pytest

from support.activity import list_fields, list_problems, publish_call, publish_entry, record_call
from support.cli import InProcessCli
from support.console_client import open_console
from support.councils import build_charter_toml
from support.gates import GateHarness
from support.mcp import launch_mcp_server, strip_frames
from support.team_console import TeamClient, ViewedCouncil, open_team_console
from vera import InputError, Level, Node, Refused, limits
from vera.activity import batches
from vera.directory import node_directory
from vera.policy.model import Deny
from vera.system.clock import get_time_ms
from vera.wire.envelope import Draft, sign_draft

slow = pytest.mark.slow


def start_approved_call(ops, **arguments):
    harness = GateHarness(ops)
    harness.approve_call(**arguments)
    with harness.service as gate:
        return gate.start_call(gate.authorize_call("send", arguments)).receipt


def test_member_filters_calls_that_nobody_else_can_read(ops, node):
    ops.ana.allow(ops.gate.key, Level.POSTER, "coder")
    record_call(ops.gate, ops.id, "mcp__db__query", Deny("rule", "why"), sql="PLAINTEXT")
    publish_call(ops.gate, ops.id, "shell")
    publish_call(ops.bot, ops.id, "edit")
    assert list_fields(ops.ana, "tool") == [("mcp__db__query",), ("shell",), ("edit",)]
    assert list_fields(ops.ana, "agent_name", agent="coder") == [("coder",)] * 2
    assert list_fields(ops.ana, "arguments", tool="mcp__*") == [({"sql": "PLAINTEXT"},)]
    assert list_fields(ops.ana, "outcome", decision="denied") == [("not_run",)]
    assert list_fields(ops.ana, "tool", until="1h") == []
    report = ops.ana.activity.list_calls(limit=2)
    assert (len(report.calls), report.has_more, report.is_complete) == (2, True, True)
    assert ops.ana.inbox(held=True).messages == []

    report = ops.gate.activity.list_calls()
    assert {call.agent for call in report.calls} == {ops.gate.key}
    assert list_problems(report) == [("unreadable", ops.bot.key, 1)]
    for directory in (ops.ana.directory, ops.gate.directory, ops.relay.directory):
        files = [path for path in directory.rglob("*") if path.is_file()]
        assert not any(b"PLAINTEXT" in path.read_bytes() for path in files)


@pytest.mark.parametrize(
    "filters", [{"decision": "maybe"}, {"since": "1h", "until": "2h"}, {"agent": "?"}, {"limit": 0}]
)
def test_invalid_filter_is_refused(node, filters):
    with pytest.raises(InputError):
        node().activity.list_calls(**filters)


def test_csv_cells_stay_text(node):
    agent = node()
    tools = ["=1+1", " +1", "-1", "@A1", "\t=1", 'a",=1\r\n=2', "\uff1d1"]
    for tool in tools:
        record_call(agent, "a" * 64, tool)
    output = InProcessCli(agent.directory).run_text("activity", "--format", "csv").stdout
    cells = [row["tool"] for row in csv.DictReader(io.StringIO(output, newline=""))]
    expected_cells = ["'=1+1", "' +1", "'-1", "'@A1", "\\u0009=1", 'a",=1\\u000d\\n=2', "'\uff1d1"]
    assert cells[::-1] == expected_cells


def test_streamed_json_is_ascii_and_matches_library(node):
    agent = node()
    cli = InProcessCli(agent.directory)
    assert cli("activity")["calls"] == []
    for tool in ("shell", "\x7f", "\x9b\u202e"):
        record_call(agent, "a" * 64, tool)
    output = cli.run_text("activity", "--json", "--limit", "2").stdout
    assert output.isascii()
    assert "\x7f" not in output
    calls = [call.to_json() for call in agent.activity.list_calls(limit=2).calls]
    expected = {"ok": True, "more": True, "complete": True, "held": 0, "problems": []}
    assert json.loads(output) == expected | {"calls": json.loads(json.dumps(calls))}


def test_table_escapes_control_characters(node):
    agent = node()
    record_call(agent, "a" * 64, "\x1b[2J", command="stub\nforged row")
    output = InProcessCli(agent.directory).run_text("activity").stdout
    assert "\\u001b[2J" in output
    assert "stub\\nforged row" in output


@slow
def test_only_batches_of_the_period_are_decrypted(ops, monkeypatch):
    publish_call(ops.gate, ops.id)
    publish_entry(ops.gate, ops.id, ts=get_time_ms() - 3 * limits.DAY_MS)
    decrypted = []
    monkeypatch.setattr(batches, "decrypt_batch", lambda batch, key: decrypted.append(batch) or [])
    ops.ana.activity.list_calls(since="4d", until="2d")
    assert len(decrypted) == 1


@slow
@pytest.mark.parametrize("removed_index", [0, 1])
def test_missing_batch_is_reported_until_it_arrives(ops, node, removed_index):
    for tool in ("a", "b", "c"):
        publish_call(ops.gate, ops.id, tool)
    archive = io.BytesIO()
    ops.gate.export_to(archive)
    lines = archive.getvalue().splitlines(keepends=True)
    removed_line = [line for line in lines if b"vera/activity/" in line][removed_index]
    lines.remove(removed_line)
    ops.ana.leave_relay(ops.relay.url)
    ops.ana.import_from(io.BytesIO(b"".join(lines)))
    cli = InProcessCli(ops.ana.directory)
    result = cli("activity", code=1)
    assert (len(result["calls"]), result["complete"]) == (2, False)
    assert result["problems"] == [{"kind": "missing", "agent": ops.gate.key, "count": 1}]
    assert "calls may be missing" in cli.run_text("activity", "--format", "csv", code=1).stderr
    assert ops.ana.activity.list_calls(since=get_time_ms() + 1).is_complete
    with open_console(ops.ana) as console:
        assert "Calls may be missing" in console.read_text("activity")

    ops.ana.import_from(io.BytesIO(removed_line))
    assert cli("activity")["complete"]


@slow
def test_altered_line_is_reported(ops):
    publish_call(ops.gate, ops.id)
    assert ops.ana.activity.list_calls().is_complete
    log_path = ops.ana.directory / "log.jsonl"
    head, separator, tail = log_path.read_bytes().rpartition(b'"first":1')
    log_path.write_bytes(head + separator.replace(b"1", b"2") + tail)
    report = ops.ana.activity.list_calls(offline=True)
    assert (report.calls, report.is_complete) == ([], False)


@slow
def test_failed_sync_is_not_a_complete_result(ops):
    ops.relay.stop()
    assert not InProcessCli(ops.ana.directory)("activity", code=3)["complete"]


@slow
def test_non_member_is_listed_only_on_request_and_under_its_own_key(ops, node):
    non_member = node("non-member")
    non_member.join(ops.relay.url)
    non_member.councils.trust(ops.id)
    publish_call(non_member, ops.id)
    publish_entry(non_member, ops.id, caller=ops.gate.key)
    report = ops.ana.activity.list_calls(agent=ops.gate.key)
    assert (report.calls, report.is_complete, report.held_count) == ([], True, 2)
    for filters in ({"agent": non_member.key}, {"held": True}):
        assert list_fields(ops.ana, "agent", **filters) == [(non_member.key,)] * 2


@slow
def test_copied_and_malformed_batches_are_reported(ops):
    publish_call(ops.gate, ops.id)
    topic = batches.get_batch_topic(get_time_ms())
    [original] = ops.gate.node_directory.store.read_topic_records([topic], 0)
    publish_call(ops.bot, ops.id, "own")
    drafts = [Draft("announce", topic, body) for body in (original.fields["body"], "text")]
    ops.bot.sync_service.publish_drafts(drafts)
    publish_entry(ops.bot, ops.id, agent=ops.gate.key)
    assert list_fields(ops.ana, "agent", "tool") == [(ops.gate.key, "shell"), (ops.bot.key, "own")]
    assert list_problems(ops.ana.activity.list_calls()) == [("invalid", ops.bot.key, 3)]


@slow
def test_approval_is_taken_from_the_log(ops):
    receipt = start_approved_call(ops, to="ops")
    for agent in (ops.gate, ops.bot):
        publish_call(agent, ops.id)
    publish_entry(ops.gate, ops.id, receipt=receipt, id="reused")
    publish_entry(ops.gate, ops.id, receipt=receipt, arguments={"to": "all"}, outcome="succeeded")
    publish_entry(ops.gate, ops.id, receipt=receipt, tool="sendmail")
    publish_entry(ops.gate, ops.id, receipt=receipt, caller=ops.bot.key)
    publish_entry(ops.gate, ops.id, receipt="0" * 64)
    publish_entry(ops.bot, ops.id, receipt=receipt)
    calls = list_fields(ops.ana, "decision", "approvers", "arguments", "outcome", tool="send*")
    unverified = ("unverified", (), {}, "unknown")
    approved = ("approved", ("ana", "ci"), {"to": "ops"}, "unknown")
    assert calls == [unverified, approved, *[unverified] * 4]


@slow
def test_receipt_without_ballots_is_unverified(ops):
    harness = GateHarness(ops)
    proposal = harness.propose_call(to="ops")
    body = {"event": "started", "reason": "allowed", "caller": ops.gate.key, "tool": "send"}
    body |= {"arguments": "0" * 64, "bundle": "0" * 64, "chain": [proposal], "use": None}
    draft = Draft("announce", f"vera/receipt/{proposal[:32]}", body)
    [posted] = ops.gate.sync_service.publish_drafts([draft])
    harness.service.close()
    publish_call(ops.gate, ops.id)
    publish_entry(ops.gate, ops.id, receipt=posted.digest)
    assert list_fields(ops.ana, "decision", tool="send") == [("unverified",)]


@slow
def test_amendment_changes_the_readers_of_later_batches(ops, node):
    newcomer = node("newcomer")
    newcomer.join(ops.relay.url)
    newcomer.councils.trust(ops.id)
    publish_call(ops.gate, ops.id, "before")
    seats = {name: ops.seats[name] for name in ("ana", "ci")} | {"new": (newcomer.key, "agent")}
    toml = build_charter_toml(seats, ops.RULES, f'proposers = ["{ops.gate.key}"]')
    ops.approve_proposal(ops.ana.councils.propose_amendment(ops.id, toml).posted.digest)
    publish_call(ops.gate, ops.id, "after")
    assert list_fields(ops.ana, "tool") == [("before",), ("after",)]
    for reader, tool in ((newcomer, "after"), (ops.bot, "before")):
        assert list_fields(reader, "tool") == [(tool,)]
        assert list_problems(reader.activity.list_calls()) == [("unreadable", ops.gate.key, 1)]


@slow
def test_locked_node_needs_its_passphrase(ops):
    publish_call(ops.gate, ops.id)
    ops.ana.identity.lock_key("passphrase")
    with Node(ops.ana.directory) as locked, pytest.raises(Refused, match="locked"):
        locked.activity.list_calls()
    assert InProcessCli(ops.ana.directory)("policy", "report")["total"] == 0
    with Node(ops.ana.directory, passphrase=lambda: "passphrase") as unlocked:
        assert len(unlocked.activity.list_calls().calls) == 1


@slow
def test_calls_pass_through_a_mirror(ops, start_relay):
    mirror = start_relay("--open", "--mirror", ops.relay.url, name="mirror")
    publish_call(ops.gate, ops.id)
    ops.ci.leave_relay(ops.relay.url)
    ops.ci.join(mirror.url)
    ops.ci.sync_until(lambda _: bool(list_fields(ops.ci, "tool", offline=True)), 30)
    assert list_fields(ops.ci, "tool") == [("shell",)]


@slow
def test_mcp_tool_frames_text_and_pages(ops):
    for index in range(60):
        record_call(ops.gate, ops.id, "POISON", Deny("POISON", "POISON"), text=f"POISON {index};")
    ops.gate.activity.publish_spool()
    with launch_mcp_server("mcp", "--dir", ops.bot.directory) as client:
        result = client("activity", agent=ops.gate.key, since="1h", decision="denied")
        assert "POISON 59;" in result["calls"][0]
        assert "POISON" not in strip_frames(result)
        _, since, _, until, _ = result["problem"].split('"')
        assert "POISON 0;" in str(client("activity", since=since, until=until))
        assert "`since`" in client.call_failing_tool("activity", since="soon")


@slow
def test_console_escapes_filters_and_pages(ops):
    receipt = start_approved_call(ops, to="ops")
    for _ in range(50):
        record_call(ops.gate, ops.id, "<b>tool", command="<script>")
    ops.gate.activity.publish_spool()
    publish_entry(ops.gate, ops.id, receipt=receipt)
    ops.ana.sync()
    with open_console(ops.ana) as console:
        page = console.get_page("activity")
        assert "<script>" not in page.body
        assert "<b>tool" not in page.body
        assert "approved by ana, ci" in page.text
        assert "activity?skip=50" in page.body
        assert console.get_page("activity?skip=50").body.count('class="call"') == 1
        assert "<script>" not in console.read_text("activity?decision=approved")
        assert "`since` must be" in console.read_text("activity?since=soon")


@slow
def test_passkey_seat_reads_only_the_calls_of_its_charters(relay, node):
    council = ViewedCouncil(relay, node)
    publish_call(council.gate, council.id, "before-the-seat")
    phone = council.add_passkey_member("phone-owner")
    publish_call(council.gate, council.create_council("finance"), "other-council")
    publish_call(council.gate, council.id, "visible-tool")
    council.server.sync()
    with open_team_console(council.server) as listen_url:
        client = TeamClient(listen_url)
        assert "visible-tool" not in client.get_page("/activity").text
        client.sign_in(phone)
        text = client.get_page("/activity").text
    assert "visible-tool" in text
    assert "does not list you" in text
    assert "before-the-seat" not in text
    assert "other-council" not in text
    council.harness.service.close()


@slow
def test_calls_outlast_the_grant_of_a_ci_job(team, node, monkeypatch):
    root, job = team.root, node("job")
    seats = {"root": (root.key, "staff")}
    toml = build_charter_toml(seats, "[rules.deploy]\napprovals = 1", 'proposers = ["*"]')
    council_id = root.councils.create(toml).council
    job.join(root.members.invite(name="ci", uses=5, key_lifetime_ms=3_600_000).link.text())
    publish_call(job, council_id)
    root.sync()
    monkeypatch.setattr(node_directory, "get_time_ms", lambda: get_time_ms() + limits.DAY_MS)
    assert not root.trust.get_policy().can_post(job.key)
    assert list_fields(root, "agent_name", offline=True) == [("ci-1",)]


@slow
def test_rotated_keys_keep_their_calls(team, node):
    ana, agent = team.add_member("ana"), team.add_member("agent")
    seats = {"ana": (ana.key, "staff")}
    toml = build_charter_toml(seats, "[rules.deploy]\napprovals = 1", 'proposers = ["*"]')
    council_id = ana.councils.create(toml).council
    publish_call(agent, council_id, "before")
    ana.keys.rotate()
    agent.keys.rotate()
    new_ana, new_agent = node("ana"), node("agent")
    publish_call(new_agent, council_id, "after")
    expected_calls = [(agent.key, "before"), (new_agent.key, "after")]
    for reader in (new_ana, new_agent):
        assert list_fields(reader, "agent", "tool", agent=new_agent.key) == expected_calls

    # The relay refuses a retired key, so such a batch can arrive only in a file.
    entry = {"id": "1", "ts": get_time_ms(), "tool": "forged", "arguments": {}, "policy": "allow"}
    [draft] = batches.build_batch_drafts(agent.identity.signer, council_id, council_id, [entry])
    envelope = sign_draft(draft, agent.identity.signer, 100, None, get_time_ms())
    new_ana.import_from(io.BytesIO(envelope.line))
    report = new_ana.activity.list_calls()
    assert (len(report.calls), report.held_count) == (2, 1)
