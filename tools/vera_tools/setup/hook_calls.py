"""Sends a shell call to an agent's hook as its client would. The call itself is never executed."""

import json
import os
import signal
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from vera.errors import VeraError
from vera.gate.call_context import build_call_context
from vera.policy.evaluation import evaluate_call
from vera.policy.model import SHELL_TOOL, PolicyDecision, ToolCall
from vera.policy.rules import CallPolicy
from vera_tools.hooks.command import build_shell_event, compute_client_timeout
from vera_tools.protect.model import Protection


@dataclass(frozen=True)
class HookReply:
    exit_code: int
    message: str  # What the client would show the model.

    @property
    def is_allowed(self) -> bool:
        return self.exit_code == 0

    @property
    def is_blocked(self) -> bool:
        """Whether every client would block the call. Some run it after another exit code."""
        return self.exit_code == 2 and bool(self.message)


class HookCall:
    """A running hook. Leaving the `with` block ends it."""

    def __init__(self, protection: Protection, command: str, cwd: Path | None = None) -> None:
        self._timeout_seconds = compute_client_timeout(protection.wait_seconds)
        cwd = cwd or get_call_directory(protection)
        with tempfile.TemporaryFile() as event_file:
            event = build_shell_event(protection.client, command, cwd)
            event_file.write(json.dumps(event).encode())
            event_file.seek(0)
            self._process = subprocess.Popen(
                protection.hook_command,
                shell=True,
                cwd=cwd,
                stdin=event_file,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                process_group=0,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        with self._process:
            # The group's id cannot be reused before its leader has been reaped.
            if not self.has_exited:
                os.killpg(self._process.pid, signal.SIGKILL)

    @property
    def has_exited(self) -> bool:
        return self._process.poll() is not None

    def wait_for_reply(self) -> HookReply:
        try:
            _, stderr = self._process.communicate(timeout=self._timeout_seconds)
        except subprocess.TimeoutExpired:
            message = f"the hook did not exit within {self._timeout_seconds} s"
            raise VeraError(message, kind="timeout") from None
        return HookReply(self._process.returncode, stderr.decode(errors="replace").strip())


def send_hook_call(protection: Protection, command: str, cwd: Path | None = None) -> HookReply:
    with HookCall(protection, command, cwd) as call:
        return call.wait_for_reply()


def predict_decision(protection: Protection, policy: CallPolicy, command: str) -> PolicyDecision:
    """Return the decision that the hook of `protection` would enforce for `command`."""
    cwd = str(get_call_directory(protection))
    context = build_call_context(cwd, protected_paths=[protection.policy_path])
    return evaluate_call(policy, ToolCall(SHELL_TOOL, {"command": command}, context))


def get_call_directory(protection: Protection) -> Path:
    return protection.project.root if protection.project else Path.cwd()
