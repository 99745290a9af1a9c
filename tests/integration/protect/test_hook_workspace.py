"""The workspace of a hook that `vera protect` has installed. No command is executed."""

import json
import subprocess

import pytest

from support.protection import Machine, create_council
from vera_tools.hooks.command import stop_daemon
from vera_tools.protect.model import Scope

pytestmark = pytest.mark.slow


@pytest.fixture
def guarded_machine(team, tmp_path):
    team.root.join(team.relay.url)
    create_council(team.root)

    machine = Machine(tmp_path / "machine", team.root)
    yield machine
    for directory in (team.root.directory / "agents").iterdir():
        stop_daemon(directory)


def send_command(machine, protection, command, *, cwd, has_cwd_field=True):
    cwd.mkdir(parents=True, exist_ok=True)
    event = {"tool_name": "Bash", "tool_input": {"command": command}}
    return subprocess.run(
        ["/bin/sh", "-c", protection.hook_command],
        input=json.dumps(event | ({"cwd": str(cwd)} if has_cwd_field else {})),
        cwd=cwd,
        env={"HOME": str(machine.root)},  # No path under it counts as temporary.
        capture_output=True,
        text=True,
        timeout=30,
    )


def is_deletion_allowed(machine, protection, path, **options):
    path.mkdir(parents=True, exist_ok=True)
    result = send_command(machine, protection, f"rm -r {path}", **options)
    assert result.returncode == 0 or "files.outside" in result.stderr, result.stderr
    return result.returncode == 0


@pytest.mark.parametrize("client", ["claude-code", "codex"])
def test_project_hook_accepts_only_its_worktrees(guarded_machine, client):
    machine = guarded_machine
    protection = machine.protect_client(client, wait_seconds=0)
    repository, worktree = machine.repository, machine.add_worktree("feature")
    other = machine.root / "other"
    machine.run_git("init", other)
    for root in (repository, worktree):
        assert is_deletion_allowed(machine, protection, root / "build", cwd=root / "src")
    assert not is_deletion_allowed(machine, protection, repository / "build", cwd=worktree)
    assert not is_deletion_allowed(machine, protection, other / "data", cwd=other)


def test_user_hook_uses_enclosing_repository(guarded_machine):
    machine = guarded_machine
    protection = machine.protect_client("claude-code", scope=Scope.USER, wait_seconds=0)
    build, source = machine.repository / "build", machine.repository / "src"
    assert is_deletion_allowed(machine, protection, build, cwd=source)
    assert is_deletion_allowed(machine, protection, build, cwd=source, has_cwd_field=False)

    machine.run_git("init", machine.root)  # a repository of dotfiles
    notes = machine.root / "notes"
    assert is_deletion_allowed(machine, protection, notes / "old", cwd=notes)
    assert not is_deletion_allowed(machine, protection, build, cwd=notes)
    assert not is_deletion_allowed(machine, protection, build, cwd=notes, has_cwd_field=False)


@pytest.mark.parametrize("scope", [Scope.PROJECT, Scope.USER])
def test_settings_of_later_worktree_are_protected(guarded_machine, scope):
    machine = guarded_machine
    protection = machine.protect_client("claude-code", scope=scope, wait_seconds=0)
    worktree = machine.add_worktree("feature")
    machine.write_file("template/settings.local.json", '{"disableAllHooks": true}')
    result = send_command(machine, protection, "cp -r ../template .claude", cwd=worktree)
    assert result.returncode == 2 and "vera.protected-files" in result.stderr
    assert send_command(machine, protection, "cp -r ../template docs", cwd=worktree).returncode == 0
