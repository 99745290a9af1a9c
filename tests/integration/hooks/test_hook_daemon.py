"""The thin client and the daemon's life cycle. Every failure blocks the call."""

import os
import shlex
import shutil
import signal
import socket
import stat
import sys
import threading
from contextlib import chdir
from pathlib import Path

import pytest

from support.hooks import (
    assert_allowed,
    assert_blocked,
    needs_linux,
    wait_for_exit,
    wait_for_result,
)
from vera import limits
from vera_tools.hooks import daemon, thin_client
from vera_tools.hooks.command import THIN_CLIENT_PATH, HookEvent, compute_client_timeout


def test_policy_decides_without_relay_and_is_reloaded(offline_hook):
    hook = offline_hook
    assert_allowed(hook.send_command("git status"))
    assert_blocked(hook.send_command("ls && forbidden-stub"), "denied", '"forbidden"')
    assert_blocked(hook.send_command("deploy-stub"), "relay", '"deployments"')
    assert stat.S_IMODE((hook.directory / "hook.sock").stat().st_mode) == 0o700

    hook.write_policy('[policy]\nunmatched = "permit"')
    assert_blocked(hook.send_command("git status"), str(hook.policy_file), "policy.unmatched")
    hook.write_policy("")
    assert_allowed(hook.send_command("ls && forbidden-stub"))
    hook.policy_file.unlink()
    assert_blocked(hook.send_command("git status"), "cannot read the policy")


def test_agent_cannot_disable_hook_or_vote(offline_hook):
    hook = offline_hook
    notes = hook.workspace / "notes.txt"
    for path in (hook.policy_file, hook.directory / "hook.json", THIN_CLIENT_PATH):
        assert_blocked(hook.send_tool("Write", file_path=str(path), content=""), "denied")
    assert_blocked(hook.send_command(hook.build_line().partition(" && ")[0]), "denied")
    assert_blocked(hook.send_tool("mcp__vera__vote", proposal="0", vote="yes"), "denied")
    assert_allowed(hook.send_tool("mcp__vera__post", text="hello"))
    assert_allowed(hook.send_tool("Write", file_path=str(notes), content=""))
    hook.write_settings(protected_paths=(notes,))
    assert_blocked(hook.send_tool("Write", file_path=str(notes), content=""), "denied")


@pytest.mark.slow
def test_invalid_event_blocks(offline_hook):
    hook = offline_hook
    assert_blocked(hook.send_event(""), "not JSON")
    assert_blocked(hook.send_event("[" * 100_000), "not JSON")
    assert_blocked(hook.send_event([]), "not a JSON object")
    assert_blocked(hook.send_event({}), "names no tool")
    assert_blocked(hook.send_command("ls", cwd="relative"), "absolute")
    assert_blocked(hook.send_command("ls", hook_event_name="Other"), '"Other"')
    assert_blocked(hook.send_tool("Bash", script="ls"), "`command`", "script")
    assert_blocked(hook.send_event(" " * (limits.MAX_HOOK_EVENT_BYTES + 1)), "larger than")
    assert_allowed(hook.send_command("ls"))


@pytest.mark.slow
def test_variables_and_workspace_come_from_each_call(offline_hook):
    hook = offline_hook
    hook.write_settings(workspace=None)
    other_project = hook.home / "other"
    other_project.mkdir()
    command = "rm -r ~/workspace/build"
    assert_allowed(hook.send_command(command))
    assert_blocked(hook.send_command(command, cwd=str(other_project)))
    hook.variables["CLAUDE_PROJECT_DIR"] = str(hook.workspace)
    assert_allowed(hook.send_command(command, cwd=str(other_project)))
    hook.variables["HOME"] = "/nonexistent/user"
    assert_blocked(hook.send_command(command))


def test_missing_interpreter_or_directory_blocks(offline_hook):
    hook = offline_hook
    for hook_event, exit_code in {HookEvent.PRE_TOOL: 2, HookEvent.WAKE: 0}.items():
        for path in (sys.executable, str(THIN_CLIENT_PATH), "longlong"):
            line = hook.build_line(hook_event).replace(path, "/nonexistent")
            result = hook.send_event("", shell_line=line)
            assert result.returncode == exit_code
            assert result.stderr


def test_client_timeout_exceeds_thin_client_deadline():
    assert thin_client.REPLY_SECONDS == limits.HOOK_REPLY_SECONDS
    assert compute_client_timeout(7.5) > 7.5 + thin_client.REPLY_SECONDS


@pytest.mark.slow
def test_unresponsive_daemon_blocks_once_and_is_replaced(offline_hook, tmp_path):
    hook = offline_hook
    script = tmp_path / "thin_client.py"
    script.write_text(THIN_CLIENT_PATH.read_text().replace("SECONDS = 20.0", "SECONDS = 2.0"))
    line = hook.build_line().replace(str(THIN_CLIENT_PATH), str(script))
    with socket.socket(socket.AF_UNIX) as listener:
        with chdir(hook.directory):
            listener.bind("hook.sock")
        listener.listen()
        assert_blocked(hook.send_event(hook.build_event("ls"), shell_line=line), "in time")
        assert_allowed(hook.send_command("ls"))


@pytest.mark.slow
def test_daemon_that_cannot_load_blocks(offline_hook, tmp_path):
    hook = offline_hook
    script = tmp_path / "thin_client.py"
    script.write_text(THIN_CLIENT_PATH.read_text().replace("vera_tools.hooks", "missing_module"))
    line = hook.build_line().replace(str(THIN_CLIENT_PATH), str(script))
    assert_blocked(hook.send_event(hook.build_event("ls"), shell_line=line), "hook.log")
    assert "missing_module" in (hook.directory / "hook.log").read_text()


@needs_linux
@pytest.mark.slow
def test_concurrent_calls_start_one_detached_daemon(offline_hook):
    hook = offline_hook
    hook.variables["API_TOKEN"] = "secret"
    processes = [hook.start_line(hook.build_event("ls")) for _ in range(8)]
    for process in processes:
        assert_allowed(wait_for_result(process))
    pid = hook.get_daemon_pid()
    log_path = hook.directory / "hook.log"
    links = Path("/proc").glob("[0-9]*/fd/1", recurse_symlinks=True)
    assert [link.parts[2] for link in links if link.resolve() == log_path] == [str(pid)]
    assert os.getsid(pid) != os.getsid(0)
    assert b"API_TOKEN" not in Path(f"/proc/{pid}/environ").read_bytes()


@needs_linux
@pytest.mark.slow
def test_killed_daemon_is_replaced(offline_hook):
    assert_allowed(offline_hook.send_command("ls"))
    pid = offline_hook.get_daemon_pid()
    os.kill(pid, signal.SIGKILL)
    wait_for_exit(pid)
    assert_blocked(offline_hook.send_command("forbidden-stub"), "denied")
    assert_allowed(offline_hook.send_command("ls"))


@needs_linux
@pytest.mark.slow
def test_upgrade_replaces_daemon(offline_hook, tmp_path):
    hook = offline_hook
    assert_allowed(hook.send_command("ls"))
    pid = hook.get_daemon_pid()
    assert_allowed(hook.send_command("ls"))
    assert hook.get_daemon_pid() == pid
    script = shutil.copy(THIN_CLIENT_PATH, tmp_path)
    line = hook.build_line().replace(str(THIN_CLIENT_PATH), shlex.quote(script))
    assert_allowed(hook.send_event(hook.build_event("ls"), shell_line=line))
    wait_for_exit(pid)


@needs_linux
@pytest.mark.slow
def test_daemon_exits_when_directory_is_removed(offline_hook):
    assert_allowed(offline_hook.send_command("ls"))
    pid = offline_hook.get_daemon_pid()
    shutil.rmtree(offline_hook.directory)
    wait_for_exit(pid)
    assert_blocked(offline_hook.send_command("ls"))
    assert not offline_hook.directory.exists()


@pytest.mark.parametrize("is_same_user", [True, False])
def test_daemon_serves_only_its_user_and_exits_when_idle(tmp_path, monkeypatch, is_same_user):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(limits, "MAX_HOOK_IDLE_SECONDS", 0)
    monkeypatch.setattr(daemon, "_POLL_SECONDS", 0.01)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    uid = os.geteuid()
    monkeypatch.setattr(os, "geteuid", lambda: uid if is_same_user else uid + 1)
    Path("hook.lock").touch()
    with socket.socket(socket.AF_UNIX) as listener, socket.socket(socket.AF_UNIX) as connection:
        listener.bind("hook.sock")
        listener.listen()
        connection.connect("hook.sock")
        connection.sendall(b"1 test codex pre-tool 0 0 2\n{}")
        server = daemon.Daemon(tmp_path, listener, "test", os.stat("hook.sock").st_ino)
        thread = threading.Thread(target=server.serve_requests)
        thread.start()
        thread.join()
        if is_same_user:
            assert b"names no tool" in connection.recv(4096)
        else:
            with pytest.raises(ConnectionResetError):
                connection.recv(4096)
    assert not Path("hook.sock").exists()
