"""Real clients with a mock model. `test_real_clients.py` runs this file in its namespaces."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from support.agent_clients import SESSION_CLASSES, InteractiveClaudeCodeSession
from support.cli import Cli
from support.polling import wait_until
from support.protection import Machine, create_council, list_outcomes, vote_on_pending_call

ALLOWED_COMMAND = "terraform version"
GUARDED_COMMAND = "terraform destroy"
STUB_SCRIPT = """#!/bin/sh
echo "terraform $*" >> "{log_path}"
case "$*" in *broken*) exit 3 ;; esac
"""

for_each_client = pytest.mark.parametrize("client", SESSION_CLASSES)


class ClientMachine(Machine):
    """A machine with one real client, and a stub `terraform` that logs its arguments."""

    def __init__(self, root, admin, client):
        super().__init__(root, admin)
        self.client = client
        SESSION_CLASSES[client].prepare_home(self.home, self.repository)
        self._log_path = self.write_file("stubs/log", "")
        self.write_file("stubs/terraform", STUB_SCRIPT.format(log_path=self._log_path)).chmod(0o755)

    def run_protect(self, *options, cwd=None):
        environment = {"HOME": str(self.home), "PATH": os.environ["PATH"]}
        cli = Cli(self.admin.directory)
        return cli("protect", self.client, *options, cwd=cwd or self.repository, env=environment)

    def start_session(self, workspace=None):
        session_class = SESSION_CLASSES[self.client]
        return session_class(self.home, workspace or self.repository, self.root / "stubs")

    def pop_executed_commands(self):
        commands = self._log_path.read_text().splitlines()
        self._log_path.write_text("")
        return commands


@pytest.fixture
def machine(client, team, tmp_path):
    assert Path("/etc/vera-test-namespace").exists(), "run test_real_clients.py instead"
    team.root.join(team.relay.url)
    create_council(team.root)
    # The hook's command must quote this path.
    return ClientMachine(tmp_path / "a machine", team.root, client)


def kill_daemon():
    # This PID namespace has no process that the tests did not start.
    process_ids = []
    for command_path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            if b"\0vera_tools.hooks\0" in command_path.read_bytes():
                process_ids.append(int(command_path.parent.name))
    assert process_ids
    for process_id in process_ids:
        os.kill(process_id, signal.SIGKILL)


def check_allowed_call(machine, session):
    result = session.run_shell(ALLOWED_COMMAND)
    assert machine.pop_executed_commands() == [ALLOWED_COMMAND], result


def check_blocked_call(machine, session, command, expected_text):
    assert expected_text in session.run_shell(command)
    assert machine.pop_executed_commands() == []


def check_single_use_approval(machine, session):
    check_blocked_call(machine, session, GUARDED_COMMAND, "pending")
    proposal = vote_on_pending_call(machine.admin, "yes")
    result = session.run_shell(GUARDED_COMMAND)
    assert machine.pop_executed_commands() == [GUARDED_COMMAND], result
    wait_until(lambda: list_outcomes(machine.admin, proposal) == ["succeeded"])
    check_blocked_call(machine, session, GUARDED_COMMAND, "pending")


def check_refusal(machine, session):
    vote_on_pending_call(machine.admin, "no", "the database has no backup")
    check_blocked_call(machine, session, GUARDED_COMMAND, "the database has no backup")


def check_failed_outcome(machine, session):
    command = f"{GUARDED_COMMAND} -target=broken"
    check_blocked_call(machine, session, command, "pending")
    proposal = vote_on_pending_call(machine.admin, "yes")
    session.run_shell(command)
    assert machine.pop_executed_commands() == [command]
    assert list_outcomes(machine.admin, proposal) == ["failed"]


def check_file_edits(machine, session, settings_path):
    result = session.write_file(machine.repository / "notes.txt", "allowed")
    assert (machine.repository / "notes.txt").exists(), result
    settings_text = settings_path.read_text()
    assert "denied by the policy" in session.run_shell(f"echo '{{}}' > '{settings_path}'")
    # Claude Code refuses to overwrite a file that it has not read, so this one must be new.
    new_settings_path = machine.repository / ".claude" / "settings.json"
    assert "denied by the policy" in session.write_file(new_settings_path, "{}")
    assert settings_path.read_text() == settings_text
    assert not new_settings_path.exists()


def check_mcp_calls(machine, session, protection):
    assert protection["agentId"] in session.call_mcp_tool("id", {})
    with open(protection["policy"], "a") as policy_file:
        policy_file.write(
            '[[policy.rules]]\nname = "posts"\ntool = "mcp__vera__post"\n'
            'decision = "require_approval"\n'
        )
    assert "pending" in session.call_mcp_tool("post", {"text": "hello", "to": "all"})
    assert machine.admin.inbox().messages == []
    proposal = vote_on_pending_call(machine.admin, "yes")
    session.call_mcp_tool("post", {"text": "hello", "to": "all"})
    assert len(machine.admin.inbox().messages) == 1
    assert list_outcomes(machine.admin, proposal) == ["succeeded"]


@for_each_client
def test_project_scope(machine, team):
    protection = machine.run_protect("--wait", 0)
    assert protection["problems"] == []
    machine.admin.post("hello")
    with machine.start_session() as session:
        assert "vera: 1 unread message" in json.dumps(session.last_request)
        check_allowed_call(machine, session)
        check_single_use_approval(machine, session)
        check_refusal(machine, session)
        check_failed_outcome(machine, session)
        check_file_edits(machine, session, Path(protection["files"][0]))
        check_mcp_calls(machine, session, protection)

        kill_daemon()
        check_blocked_call(machine, session, GUARDED_COMMAND, "the database has no backup")
        check_allowed_call(machine, session)

        team.relay.stop()
        check_allowed_call(machine, session)
        check_blocked_call(machine, session, f"{GUARDED_COMMAND} -target=other", "relay")

        Path(protection["dir"]).rename(machine.root / "moved")
        check_blocked_call(machine, session, ALLOWED_COMMAND, "vera")


@for_each_client
def test_user_scope_waits_for_vote(machine):
    protection = machine.run_protect("--scope", "user", "--wait", 60)
    assert protection["problems"] == []
    with machine.start_session() as session, ThreadPoolExecutor() as executor:
        assert protection["agentId"] in session.call_mcp_tool("id", {})
        result = executor.submit(session.run_shell, GUARDED_COMMAND)
        vote_on_pending_call(machine.admin, "yes")
        assert "pending" not in result.result()
        session.end_turn()
        assert session.wait_for_exit() == 0  # No background hook keeps a headless run alive.
    assert machine.pop_executed_commands() == [GUARDED_COMMAND]


@for_each_client
def test_managed_scope_overrides_user_settings(machine):
    disabling_settings = {
        "claude-code": (".claude/settings.json", '{"disableAllHooks": true}'),
        "codex": (".codex/config.toml", "features.hooks = false"),
        "gemini": (".gemini/settings.json", '{"hooksConfig": {"enabled": false}}'),
    }
    relative_path, text = disabling_settings[machine.client]
    machine.write_file(f"repository/{relative_path}", text)
    try:
        assert machine.run_protect("--scope", "managed", "--wait", 0)["problems"] == []
        with machine.start_session() as session:
            check_blocked_call(machine, session, GUARDED_COMMAND, "pending")
    finally:
        machine.run_protect("--scope", "managed", "--remove")
    with machine.start_session() as session:
        session.run_shell(GUARDED_COMMAND)
    assert machine.pop_executed_commands() == [GUARDED_COMMAND]


@for_each_client
def test_worktree_has_own_key_and_one_hook(machine):
    main_protection = machine.run_protect("--wait", 0)
    worktree = machine.add_worktree("feature")
    protection = machine.run_protect("--wait", 0, cwd=worktree)
    assert protection["agentId"] != main_protection["agentId"]
    with machine.start_session(worktree) as session:
        assert protection["agentId"] in session.call_mcp_tool("id", {})
        check_single_use_approval(machine, session)


@pytest.mark.parametrize("client", ["codex"])
def test_call_from_code_mode_is_guarded(machine):
    machine.run_protect("--wait", 0)
    script = f"text(await tools.exec_command({json.dumps({'cmd': GUARDED_COMMAND})}))"
    with machine.start_session() as session:
        assert "pending" in session.call_tool("exec", script)
        assert machine.pop_executed_commands() == []
        vote_on_pending_call(machine.admin, "yes")
        session.call_tool("exec", script)
        assert machine.pop_executed_commands() == [GUARDED_COMMAND]


@pytest.mark.parametrize("client", ["claude-code"])
def test_vote_wakes_idle_session(machine):
    machine.run_protect("--wait", 0)
    stub_directory = machine.root / "stubs"
    with InteractiveClaudeCodeSession(machine.home, machine.repository, stub_directory) as session:
        check_blocked_call(machine, session, GUARDED_COMMAND, "pending")
        session.end_turn()
        proposal = vote_on_pending_call(machine.admin, "yes")
        assert f"{proposal} is approved" in json.dumps(session.wait_for_next_turn())


@pytest.mark.parametrize("client", ["codex"])
def test_working_directory_of_call_is_not_the_workspace(machine):
    machine.run_protect("--wait", 0)
    # Temporary directories are exempt, and this namespace's /etc is not one.
    with machine.start_session() as session:
        assert "pending" in session.call_tool(
            "exec_command", {"cmd": "terraform version > created", "workdir": "/etc"}
        )
    assert machine.pop_executed_commands() == []
