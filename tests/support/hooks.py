"""Runs a hook's shell lines as a client does. No command in an event is ever executed."""

import json
import socket
import struct
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from support.polling import wait_until
from vera_tools.hooks.command import (
    THIN_CLIENT_PATH,
    Client,
    HookEvent,
    build_hook_command,
    build_shell_event,
    stop_daemon,
)
from vera_tools.hooks.settings import HookSettings, write_hook_settings

_TIMEOUT_SECONDS = 30
# The policy holds `deploy-stub`, and denies `forbidden-stub`. Neither program exists.
POLICY_RULES = """
[[policy.rules]]
name = "deployments"
command = ["deploy-stub"]
decision = "require_approval"

[[policy.rules]]
name = "forbidden"
command = ["forbidden-stub"]
decision = "deny"
"""

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs the daemon's process id")


class HookHarness:
    """The hook of the agent in `directory`, with a home directory and a workspace under `root`."""

    def __init__(self, root, directory, council="0" * 64, client=Client.CLAUDE_CODE):
        self.directory = directory
        self.council = council
        self.client = client
        self.home = root / "home"
        self.workspace = self.home / "workspace"
        self.workspace.mkdir(parents=True, exist_ok=True)
        self.policy_file = self.workspace / "policy.toml"
        self.variables = {"HOME": str(self.home)}
        self.write_policy(POLICY_RULES)
        self.write_settings()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        stop_daemon(self.directory)

    def write_policy(self, text):
        self.policy_file.write_text(f'council = "{self.council}"\nmax_pending = 100\n{text}')

    def write_settings(self, **fields):
        fields = {"workspace": self.workspace, "wait_seconds": 0} | fields
        settings = HookSettings(self.client, "coder", self.policy_file, **fields)
        write_hook_settings(self.directory, settings)

    def build_event(self, command, **fields):
        return build_shell_event(self.client, command, self.workspace) | fields

    def start_line(self, event, hook_event=HookEvent.PRE_TOOL, shell_line=None):
        """Return the shell's process, which has received `event`."""
        process = subprocess.Popen(
            ["/bin/sh", "-c", shell_line or self.build_line(hook_event)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=self.variables,
            text=True,
        )
        with process.stdin as stdin:
            stdin.write(event if isinstance(event, str) else json.dumps(event))
        process.stdin = None
        return process

    def build_line(self, hook_event=HookEvent.PRE_TOOL):
        return build_hook_command(self.directory, self.client, hook_event)

    def send_event(self, event, hook_event=HookEvent.PRE_TOOL, shell_line=None):
        return wait_for_result(self.start_line(event, hook_event, shell_line))

    def send_command(self, command, **fields):
        return self.send_event(self.build_event(command, **fields))

    def send_tool(self, tool, **arguments):
        return self.send_command("", tool_name=tool, tool_input=arguments)

    def open_request(self, event_name, event):
        """Send a request to the running daemon as `spec/hook.md` says, and return the socket."""
        status = THIN_CLIENT_PATH.stat()
        installation = f"{status.st_dev}:{status.st_ino}:{status.st_mtime_ns}"
        context = f"/\0HOME={self.home}".encode()
        payload = json.dumps(event).encode()
        header = f"1 {installation} {self.client} {event_name} 0 {len(context)} {len(payload)}\n"
        connection = socket.socket(socket.AF_UNIX)
        if sys.platform == "linux":
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        # The link keeps the socket's path short. `chdir` would also affect other threads.
        with TemporaryDirectory() as link_directory:
            link_path = Path(link_directory, "agent")
            link_path.symlink_to(self.directory.absolute())
            connection.connect(str(link_path / "hook.sock"))
        connection.sendall(header.encode() + context + payload)
        return connection

    def get_daemon_pid(self):
        # The peer credentials are those of the thin client that bound the socket.
        with self.open_request("pre-tool", self.build_event("ls")) as connection:
            reply, [(_, _, credentials)], _, _ = connection.recvmsg(4096, 64)
        if not reply:
            # At EOF the pid is 0, and a signal to pid 0 reaches the test's own process group.
            raise ConnectionError("the daemon closed the connection without a reply")
        return struct.unpack_from("i", credentials)[0]


def wait_for_result(process):
    stdout, stderr = process.communicate(timeout=_TIMEOUT_SECONDS)
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def wait_for_exit(pid):
    def has_exited():
        try:
            return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
        except OSError:
            return True

    wait_until(has_exited)


def assert_allowed(result):
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def assert_blocked(result, *expected_texts):
    assert result.returncode == 2, result
    assert "Traceback" not in result.stderr
    for text in expected_texts:
        assert text in result.stderr, result.stderr
