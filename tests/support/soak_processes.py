"""The processes of the soak test. Each restarts on its next use after a SIGKILL."""

import http.client
import json
import os
import signal
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from support.cli import PROGRAM_DIRECTORY
from support.console import start_server_command
from support.console_client import ConsoleClient
from support.faults import kill_process
from support.hooks import POLICY_RULES, HookHarness, wait_for_result
from support.mcp_gate import McpGateHarness
from support.polling import wait_until
from support.rpc_clients import StdioRpcClient

VOTE_WAIT_SECONDS = 1
# How long a stub runs after its effect, so that a kill can precede the outcome's receipt.
_EFFECT_SECONDS = 0.1
_COMMAND_TIMEOUT_SECONDS = 60
# Refused proposals count as pending until they expire.
_MAX_PENDING_SETTING = "max_pending = 1000\n"


class CallResponse(NamedTuple):
    has_run: bool
    text: str


def append_event(events_path, kind, call_id):
    """Append a line in the format of `upstream.py`. The order of the lines is that of events."""
    with events_path.open("a") as file:
        print(json.dumps([kind, {"call": call_id}]), file=file)


def kill_running_process(process):
    return process is not None and process.poll() is None and kill_process(process)


def kill_child_process(parent):
    """Send SIGKILL to the first child of `parent`, and return whether it had one."""
    if parent is None or parent.poll() is not None:
        return False
    with suppress(OSError):
        for task_directory in Path(f"/proc/{parent.pid}/task").iterdir():
            for pid in (task_directory / "children").read_text().split():
                os.kill(int(pid), signal.SIGKILL)
                return True
    return False


class HookCaller:
    """Acts as a coding agent's client. In place of executing a command, it records an effect."""

    name = "hook"

    def __init__(self, ops, directory, events_path):
        self.gate_key = ops.bot2.key
        self._events_path = events_path
        self._shell = None
        self._hook = HookHarness(directory, ops.bot2.directory, ops.id)
        self._hook.policy_file.write_text(
            f'council = "{ops.id}"\n{_MAX_PENDING_SETTING}{POLICY_RULES}'
        )
        self._hook.write_settings(wait_seconds=VOTE_WAIT_SECONDS)
        self.kill_functions = {
            "hook shell": lambda: kill_running_process(self._shell),
            "hook client": lambda: kill_child_process(self._shell),
            "hook daemon": self._kill_daemon,
        }

    def send_call(self, call_id):
        event = self._hook.build_event(f"deploy-stub {call_id}", tool_use_id=os.urandom(8).hex())
        result = self._send_event(event)
        # The client runs a call after any exit code but 2. A killed shell means a killed client.
        has_run = result.returncode not in (2, -signal.SIGKILL)
        if has_run:
            append_event(self._events_path, "write", call_id)
            self._send_event(event | {"hook_event_name": "PostToolUse"})
        return CallResponse(has_run, result.stderr)

    def close(self):
        self._hook.__exit__()

    def _send_event(self, event):
        self._shell = self._hook.start_line(event)
        return wait_for_result(self._shell)

    def _kill_daemon(self):
        try:
            os.kill(self._hook.get_daemon_pid(), signal.SIGKILL)
        except OSError, ValueError:  # No daemon is running.
            return False
        return True


class McpCaller:
    """Calls a tool of `upstream.py` through `vera gate`."""

    name = "mcp"

    def __init__(self, ops, directory, events_path):
        self.gate_key = ops.gate.key
        harness = McpGateHarness(ops, directory)
        options = harness.write_config(wait_seconds=VOTE_WAIT_SECONDS)
        harness.config_path.write_text(_MAX_PENDING_SETTING + harness.config_path.read_text())
        upstream_command = (*harness.upstream_command[:-1], events_path)
        self._argv = [PROGRAM_DIRECTORY / "vera", "gate", *options, "--", *upstream_command]
        self._log_path = directory / "gate.log"
        self._client = None
        self._process = None
        self.kill_functions = {
            "vera gate": lambda: kill_running_process(self._process),
            "MCP server": lambda: kill_child_process(self._process),
        }

    def send_call(self, call_id):
        try:
            if self._client is None:
                self._start_gate()
            arguments = {"call": call_id, "sleep": _EFFECT_SECONDS}
            response = self._send_request("tools/call", name="write", arguments=arguments)
        except BrokenPipeError:
            self.close()
            return CallResponse(False, self._log_path.read_text())
        has_run = "result" in response and not response["result"].get("isError")
        return CallResponse(has_run, json.dumps(response))

    def close(self):
        if self._client is not None:
            with suppress(BrokenPipeError):
                self._process.stdin.close()
            self._client.close()
            self._client = None

    def _start_gate(self):
        self._client = StdioRpcClient(self._argv, self._log_path)
        self._process = self._client.process
        client_info = {"name": "soak", "version": "1"}
        self._send_request(
            "initialize", protocolVersion="2025-11-25", capabilities={}, clientInfo=client_info
        )
        self._client.send_message(method="notifications/initialized")

    def _send_request(self, method, /, **params):
        self._client.messages.clear()
        request_id = self._client.start_request(method, **params)

        def find_response():
            return next((m for m in self._client.messages if m.get("id") == request_id), None)

        wait_until(lambda: find_response() or self._process.poll() is not None)
        if find_response() is None:
            raise BrokenPipeError
        return find_response()


class CommandCaller:
    """Runs a stub program through `vera run`, in the node directory that `vera gate` uses."""

    name = "run"

    def __init__(self, ops, directory, events_path):
        self.gate_key = ops.gate.key
        self._directory = directory
        self._process = None
        config_path = directory / "run.toml"
        config_path.write_text(
            f'council = "{ops.id}"\nwait_seconds = {VOTE_WAIT_SECONDS}\n{_MAX_PENDING_SETTING}'
            '[tools]\nrun = { rule = "deploy" }'
        )
        # An approval binds each file in the arguments, so the program itself names `events_path`.
        program_path = directory / "stub-program"
        program_path.write_text(
            f"""#!/bin/sh\nprintf '["write", {{"call": "%s"}}]\\n' "$1" >> '{events_path}'\n"""
            f"sleep {_EFFECT_SECONDS}\n"
        )
        program_path.chmod(0o755)
        options = ["--dir", ops.gate.directory, "--config", config_path]
        self._argv = [PROGRAM_DIRECTORY / "vera", "run", *options, "--", program_path]
        self.kill_functions = {"vera run": lambda: kill_running_process(self._process)}

    def send_call(self, call_id):
        self._process = subprocess.Popen(
            [*self._argv, call_id],
            cwd=self._directory,
            stdin=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        )
        _, stderr = self._process.communicate(timeout=_COMMAND_TIMEOUT_SECONDS)
        return CallResponse(self._process.returncode == 0, stderr)

    def close(self):
        kill_running_process(self._process)


class ConsoleVoter:
    """Casts the votes of `node` through `vera console`."""

    def __init__(self, node):
        self.key = node.key
        self._directory = node.directory
        self._exit_stack = ExitStack()
        self._process = None

    def start_console(self):
        """Start the console, unless it is running."""
        if self._process is None or self._process.poll() is not None:
            self.close()
            command = start_server_command("console", "--dir", self._directory, "--port", 0)
            self._process = self._exit_stack.enter_context(command)

    def submit_vote(self, proposal, vote):
        """Return whether the console acknowledged the vote."""
        self.start_console()
        try:
            client = ConsoleClient(self._process.url)
            response = client.post_form("vote", proposal=proposal, vote=vote)
        except OSError, http.client.HTTPException:
            return False
        assert response.status != 500, response.text
        return response.status == 303

    def kill_console(self):
        return kill_running_process(self._process)

    def close(self):
        self._exit_stack.close()
