"""Calls that need approval, from the proposal to the outcome."""

import json
import os
import re
import signal

import pytest

from support.hooks import (
    POLICY_RULES,
    HookHarness,
    assert_allowed,
    assert_blocked,
    needs_linux,
    wait_for_result,
)
from support.polling import wait_until
from vera import Level
from vera.system.clock import get_time_ms
from vera_recount import recount
from vera_tools.hooks.command import Client, HookEvent, stop_daemon

WORKFLOW_RULE = """
[[policy.rules]]
name = "workflows"
path = "workflows"
access = "write"
decision = "require_approval"
"""


def get_pending_proposal(result):
    assert_blocked(result, "The call is pending")
    return re.search(r"proposal ([0-9a-f]{64}) waits", result.stderr)[1]


def wait_for_proposal(ops):
    [decision] = ops.ana.proposals(wait=30)
    return decision.proposal.digest


def read_arguments(ops, proposal):
    return ops.ana.councils.action(ops.sync_decision(ops.ana, proposal))["value"]["arguments"]


def list_outcomes(ops, proposal):
    ops.ana.sync()
    trail = json.dumps(ops.ana.trails.export_trail(proposal)).encode()
    report = recount(trail, ops.id, rule="deploy", gate=ops.gate.key, at=get_time_ms())
    assert report["valid"], report
    return [run["outcome"] for run in report["executed"]]


def test_approval_is_used_once_and_gets_its_outcome(hook, ops):
    first_try = {"command": "deploy-stub", "description": "Deploy"}
    proposal = get_pending_proposal(hook.send_tool("Bash", **first_try))
    retry = hook.send_tool("Bash", command="deploy-stub", description="Again", timeout=5)
    assert get_pending_proposal(retry) == proposal
    assert ops.sync_decision(ops.ana, proposal).proposal.title == "Let coder call shell"

    ops.approve_proposal(proposal)
    assert_allowed(hook.send_command("deploy-stub", tool_use_id="1"))
    assert get_pending_proposal(hook.send_command("deploy-stub", tool_use_id="2")) != proposal
    post_event = hook.build_event("deploy-stub", hook_event_name="PostToolUse")
    assert_allowed(hook.send_event(post_event | {"tool_use_id": "2"}))
    assert list_outcomes(ops, proposal) == ["unknown"]
    assert_allowed(hook.send_event(post_event | {"tool_use_id": "1"}))
    assert list_outcomes(ops, proposal) == ["succeeded"]


@pytest.mark.slow
def test_failure_is_recorded_after_daemon_restart_without_call_id(hook, ops):
    hook.client = Client.GEMINI
    hook.write_settings()
    proposal = get_pending_proposal(hook.send_command("deploy-stub"))
    ops.approve_proposal(proposal)
    assert_allowed(hook.send_command("deploy-stub"))
    stop_daemon(hook.directory)
    result = {"llmContent": "Output: (empty)\nExit Code: 1\nProcess Group PGID: 7"}
    event = hook.build_event("deploy-stub", hook_event_name="AfterTool", tool_response=result)
    assert_allowed(hook.send_event(event, HookEvent.POST_TOOL))
    assert list_outcomes(ops, proposal) == ["failed"]


@pytest.mark.slow
def test_refusal_reaches_waiting_call_with_framed_reason(hook, ops):
    hook.write_settings(wait_seconds=90)
    waiting_call = hook.start_line(hook.build_event("deploy-stub"))
    proposal = wait_for_proposal(ops)
    assert_allowed(hook.send_command("ls"))
    assert waiting_call.poll() is None
    ops.ana.vote(proposal, "no", "use staging")
    result = wait_for_result(waiting_call)
    assert_blocked(result, "refused", "Do not repeat it", "<<<UNTRUSTED")
    assert "| refusal: ana: use staging" in result.stderr.splitlines()
    assert result.stderr.count("use staging") == 1


@pytest.mark.slow
@needs_linux
def test_waiting_call_survives_killed_daemon(hook, ops):
    hook.write_settings(wait_seconds=90)
    waiting_call = hook.start_line(hook.build_event("deploy-stub"))
    proposal = wait_for_proposal(ops)
    os.kill(hook.get_daemon_pid(), signal.SIGKILL)
    ops.approve_proposal(proposal)
    assert_allowed(wait_for_result(waiting_call))
    assert list_outcomes(ops, proposal) == ["unknown"]


@pytest.mark.slow
def test_call_whose_client_has_exited_keeps_its_approval(hook, ops):
    hook.write_settings(wait_seconds=90)
    waiting_call = hook.start_line(hook.build_event("deploy-stub"))
    proposal = wait_for_proposal(ops)
    waiting_call.kill()  # This is the shell. Its child, the thin client, must notice.
    assert "caller has exited" in wait_for_result(waiting_call).stderr
    ops.approve_proposal(proposal)
    assert_allowed(hook.send_command("deploy-stub"))
    assert list_outcomes(ops, proposal)[-1] == "unknown"


@pytest.mark.slow
def test_policy_change_during_vote_applies(hook, ops):
    hook.write_settings(wait_seconds=90)
    waiting_call = hook.start_line(hook.build_event("deploy-stub"))
    proposal = wait_for_proposal(ops)
    hook.write_policy(POLICY_RULES.replace("require_approval", "deny"))
    ops.approve_proposal(proposal)
    assert_blocked(wait_for_result(waiting_call), "denied")


@pytest.mark.slow
def test_approval_binds_files_and_target_variables(hook, ops):
    plan = hook.workspace / "infra" / "plan.txt"
    plan.parent.mkdir()
    plan.write_text("one replica\n")
    command = "cd infra && deploy-stub --file=plan.txt $REGION"
    hook.variables |= {"AWS_PROFILE": "staging", "REGION": "eu", "SESSION_ID": "1"}
    proposal = get_pending_proposal(hook.send_command(command))
    assert read_arguments(ops, proposal)["files"][str(plan)]["text"] == "one replica\n"
    ops.approve_proposal(proposal)

    plan.write_text("no replica\n")
    assert_blocked(hook.send_command(command), "pending", f'file "{plan}"')
    plan.write_text("one replica\n")
    for name, value in (("AWS_PROFILE", "staging"), ("REGION", "eu")):
        hook.variables[name] = "other"
        assert_blocked(hook.send_command(command), "pending", f'variable "{name}"')
        hook.variables[name] = value
    hook.variables["SESSION_ID"] = "2"
    assert_allowed(hook.send_command(command))


@pytest.mark.slow
def test_proposal_withholds_text_of_credentials(hook, ops):
    kubeconfig = hook.home / ".kube" / "config"
    kubeconfig.parent.mkdir()
    kubeconfig.write_text("token: hunter2\n")
    kubeconfig.chmod(0o644)
    proposal = get_pending_proposal(hook.send_command("cat ~/.kube/config"))
    arguments = read_arguments(ops, proposal)
    assert "hmac" in arguments["files"][str(kubeconfig)]
    assert "hunter2" not in json.dumps(arguments)


@pytest.mark.slow
def test_large_write_binds_new_and_present_content(hook, ops):
    hook.write_policy(WORKFLOW_RULE)
    target = hook.workspace / "workflows" / "ci.yml"
    target.parent.mkdir()
    target.write_text("old")
    content = "x" * 3_000_000

    def send_write(text):
        return hook.send_tool("Write", file_path=str(target), content=text)

    proposal = get_pending_proposal(send_write(content))
    assert read_arguments(ops, proposal)["content"]["size"] == len(content)
    ops.approve_proposal(proposal)
    assert get_pending_proposal(send_write(f"{content[:-1]}y")) != proposal
    target.write_text("new")
    assert_blocked(send_write(content), "pending", f'file "{target}"')
    target.write_text("old")
    assert_allowed(send_write(content))


@pytest.mark.slow
def test_every_file_of_patch_is_checked(offline_hook):
    hook = offline_hook
    hook.client = Client.CODEX
    hook.write_settings()

    def build_patch(destination):
        headers = f"*** Add File: a\n+a\n*** Update File: b\n*** Move to: {destination}"
        return f"*** Begin Patch\n{headers}\n*** End Patch"

    for destination, check_result in (("c", assert_allowed), ("policy.toml", assert_blocked)):
        patch = build_patch(destination)
        check_result(hook.send_tool("apply_patch", command=patch))
        check_result(hook.send_command(f"apply_patch <<'EOF'\n{patch}\nEOF\n"))
    assert_blocked(hook.send_command("cat change.txt | apply_patch"), "cannot be determined")
    assert_allowed(hook.send_command("grep -r apply_patch src"))


@pytest.mark.slow
def test_copilot_call_that_reaches_two_hooks_needs_one_approval(hook, ops, tmp_path, node):
    event = hook.build_event("deploy-stub", timestamp="2027-01-01T00:00:00Z")
    result = hook.send_event(event)
    get_pending_proposal(result)
    assert json.loads(result.stdout)["permissionDecision"] == "deny"

    own_hook = HookHarness(tmp_path, node("copilot").directory, ops.id, Client.COPILOT)
    settings_file = hook.workspace / ".github" / "hooks" / "vera.json"
    settings_file.parent.mkdir(parents=True)
    settings = {"hooks": {"preToolUse": [{"type": "command", "bash": own_hook.build_line()}]}}
    settings_file.write_text(json.dumps(settings))
    assert_allowed(hook.send_event(event))
    assert_blocked(hook.send_event(event | {"tool_input": {"command": "forbidden-stub"}}))
    get_pending_proposal(hook.send_command("deploy-stub"))  # This one is from Claude Code.
    settings_file.write_text(json.dumps(settings | {"disableAllHooks": True}))
    get_pending_proposal(hook.send_event(event))


@pytest.mark.slow
def test_mail_is_counted_and_wakes_agent_once(hook, ops, cli):
    event = {"session_id": "vera"}
    ops.gate.allow(ops.ana.key, Level.POSTER)
    assert_allowed(hook.send_event(event, HookEvent.MAIL))
    ops.ana.post("first")
    assert hook.send_event(event, HookEvent.MAIL).stdout == "vera: 1 unread message\n"
    assert cli("gate").run_text("hook").stdout == "vera: 1 unread message\n"
    stop_daemon(hook.directory)

    waits = [hook.start_line(event, HookEvent.WAKE) for _ in range(2)]
    wait_until(lambda: any(process.poll() is not None for process in waits))
    ops.ana.post("second")
    results = sorted(map(wait_for_result, waits), key=lambda result: result.returncode)
    assert_allowed(results[0])
    assert (results[1].returncode, results[1].stderr) == (2, "vera: 2 unread messages\n")


@pytest.mark.slow
@needs_linux
def test_other_proxy_settings_replace_daemon_only_without_relay(hook, ops):
    assert_allowed(hook.send_command("ls"))
    pid = hook.get_daemon_pid()
    hook.variables["no_proxy"] = "*"
    get_pending_proposal(hook.send_command("deploy-stub"))
    assert hook.get_daemon_pid() == pid
    ops.relay.stop()
    assert_blocked(hook.send_command("deploy-stub"), "without the relay")
    assert hook.get_daemon_pid() != pid


@pytest.mark.slow
def test_unacknowledged_permission_is_released(hook, ops):
    proposal = get_pending_proposal(hook.send_command("deploy-stub"))
    ops.approve_proposal(proposal)
    event = hook.build_event("deploy-stub")
    with hook.open_request("pre-tool", event) as connection, connection.makefile() as stream:
        assert [stream.readline(), stream.readline()] == ["wait 0\n", "0 0 0\n"]
    wait_until(lambda: not any((hook.directory / "hook-calls").glob("started-*")))
    assert_allowed(hook.send_command("deploy-stub"))


@pytest.mark.slow
def test_file_changed_during_vote_needs_new_approval(hook, ops):
    hook.write_settings(wait_seconds=90)
    plan = hook.workspace / "plan.txt"
    plan.write_text("one replica")
    waiting_call = hook.start_line(hook.build_event("deploy-stub plan.txt"))
    proposal = wait_for_proposal(ops)
    plan.write_text("no replica")
    ops.approve_proposal(proposal)
    ops.ana.vote(wait_for_proposal(ops), "no")
    assert_blocked(wait_for_result(waiting_call), "refused", f'file "{plan}"')


@pytest.mark.slow
def test_decision_wakes_agent(hook, ops):
    proposal = get_pending_proposal(hook.send_command("deploy-stub"))
    wait = hook.start_line({"session_id": "vera"}, HookEvent.WAKE)
    ops.approve_proposal(proposal)
    assert_blocked(wait_for_result(wait), f"proposal {proposal} is approved")


@pytest.mark.slow
def test_call_that_cannot_be_proposed_tells_model_what_to_do(hook, ops, tmp_path):
    hook.policy_file.write_text(f'council = "{ops.id}"\nmax_pending = 1\n{POLICY_RULES}')
    get_pending_proposal(hook.send_command("deploy-stub first"))
    result = hook.send_command("deploy-stub second")
    assert_blocked(result, "max_pending", "was not proposed", '"deployments"', "Tell the user")

    hook.write_policy(f'[policy]\ncouncil_rule = "missing"\n{POLICY_RULES}')
    result = hook.send_command("deploy-stub third")
    assert_blocked(result, 'no rule "missing"', '"deployments"', "run vera doctor")
    hook.write_policy("[policy")
    assert_blocked(hook.send_command("ls"), "not TOML", "every call is blocked", "vera doctor")


def grant_timed_approval(ops, call):
    approval = ops.ana.timed_approvals.propose_approval(call)
    ops.approve_proposal(approval.id)
    return approval.id


@pytest.mark.slow
def test_timed_approval_covers_same_command_and_files_until_suspension(hook, ops):
    manifest = hook.workspace / "app.yaml"
    manifest.write_text("old")
    command = "deploy-stub ./app.yaml"
    approval = grant_timed_approval(ops, get_pending_proposal(hook.send_command(command)))
    for _ in range(2):
        assert_allowed(hook.send_command(command))
    assert list_outcomes(ops, approval) == ["unknown"] * 2
    get_pending_proposal(hook.send_command(f"{command} --all"))
    manifest.write_text("new")
    get_pending_proposal(hook.send_command(command))
    manifest.write_text("old")
    ops.ci.suspensions.suspend_calls(reason="incident")
    assert_blocked(hook.send_command(command), "council_suspended", "ci: incident")


@pytest.mark.slow
def test_hook_proposes_requested_timed_approval(hook, ops):
    hook.write_policy(WORKFLOW_RULE)
    path = str(hook.workspace / "workflows" / "ci.yml")
    call = get_pending_proposal(hook.send_tool("Write", file_path=path, content="first"))
    scope = ops.ana.timed_approvals.require_scope(ops.sync_decision(ops.ana, call))
    for voter in (ops.ana, ops.ci):
        voter.vote(call, "yes", scope.format_request(60_000))
    assert_allowed(hook.send_tool("Write", file_path=path, content="first"))
    ops.ana.sync()
    approvals = ops.ana.timed_approvals.list_approvals()
    [approval] = [item for item in approvals if item.scope.call == call]
    ops.approve_proposal(approval.id)
    assert_allowed(hook.send_tool("Write", file_path=path, content="second"))


@pytest.mark.slow
def test_timed_approval_covers_any_content_of_same_file(hook, ops):
    hook.write_policy(WORKFLOW_RULE)
    target, other = (hook.workspace / "workflows" / name for name in ("ci.yml", "release.yml"))
    target.parent.mkdir()
    other.write_text("other")

    def send_write(path, text):
        return hook.send_tool("Write", file_path=str(path), content=text)

    grant_timed_approval(ops, get_pending_proposal(send_write(target, "first")))
    assert_allowed(send_write(target, "first"))
    target.write_text("first")
    assert_allowed(send_write(target, "second"))
    get_pending_proposal(send_write(other, "second"))
    target.unlink()
    target.symlink_to(other)
    get_pending_proposal(send_write(target, "second"))
    target.unlink()
    target.hardlink_to(other)
    get_pending_proposal(send_write(target, "third"))
