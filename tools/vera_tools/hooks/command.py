"""The supported clients, their hook events, and the shell line that a client runs for each."""

import math
import shlex
import sys
from enum import StrEnum
from pathlib import Path
lazy import subprocess

from vera import limits
from vera.wire.canonical import Json

THIN_CLIENT_PATH = Path(__file__).with_name("thin_client.py")
# Python exits with 2 if its script is missing, which must not wake an agent.
WAKE_EXIT_CODE = 3
STOP_EVENT = "stop"


class Client(StrEnum):
    CLAUDE_CODE = "claude-code"
    CODEX = "codex"
    GEMINI = "gemini"
    CURSOR = "cursor"
    COPILOT = "copilot"
    OPENCODE = "opencode"


class HookEvent(StrEnum):
    PRE_TOOL = "pre-tool"
    POST_TOOL = "post-tool"
    POST_TOOL_FAILURE = "post-tool-failure"
    MAIL = "mail"  # Prints the counts of waiting messages, at a session's start or a prompt.
    WAKE = "wake"  # Runs in the background, and exits with 2 when a message or decision arrives.


# Each client's names for the events that it supports.
CLIENT_EVENT_NAMES: dict[Client, dict[HookEvent, tuple[str, ...]]] = {
    Client.CLAUDE_CODE: {
        HookEvent.PRE_TOOL: ("PreToolUse",),
        HookEvent.POST_TOOL: ("PostToolUse",),
        HookEvent.POST_TOOL_FAILURE: ("PostToolUseFailure",),
        HookEvent.MAIL: ("SessionStart", "UserPromptSubmit"),
        HookEvent.WAKE: ("Stop",),  # with "asyncRewake": true
    },
    Client.CODEX: {
        HookEvent.PRE_TOOL: ("PreToolUse",),
        HookEvent.POST_TOOL: ("PostToolUse",),
        HookEvent.MAIL: ("SessionStart", "UserPromptSubmit"),
    },
    Client.GEMINI: {
        HookEvent.PRE_TOOL: ("BeforeTool",),
        HookEvent.POST_TOOL: ("AfterTool",),
        HookEvent.MAIL: ("BeforeAgent",),
    },
    Client.CURSOR: {
        HookEvent.PRE_TOOL: ("preToolUse",),
        HookEvent.POST_TOOL: ("postToolUse",),
        HookEvent.POST_TOOL_FAILURE: ("postToolUseFailure",),
        HookEvent.MAIL: ("sessionStart",),
    },
    Client.COPILOT: {
        HookEvent.PRE_TOOL: ("preToolUse",),
        HookEvent.POST_TOOL: ("postToolUse",),
        HookEvent.POST_TOOL_FAILURE: ("postToolUseFailure",),
        HookEvent.MAIL: ("sessionStart",),
    },
    # The plugin sends `{hook_event_name, cwd, tool, sessionID, callID, args}`, and after the call
    # also the result's `metadata`.
    Client.OPENCODE: {
        HookEvent.PRE_TOOL: ("tool.execute.before",),
        HookEvent.POST_TOOL: ("tool.execute.after",),
    },
}


def build_hook_command(agent_directory: Path, client: Client, event: HookEvent) -> str:
    """Return the shell line that `client` runs for `event`, with the event's JSON on stdin.

    The pre-tool line exits with 0, or with 2 and a reason on stderr. It also accepts a post-tool
    event. The wake line exits with 2 to wake the agent. The other lines always exit with 0.
    """
    directory = str(agent_directory.absolute())
    command = shlex.join([sys.executable, "-IS", str(THIN_CLIENT_PATH), directory, client, event])
    if event is HookEvent.PRE_TOOL:
        # Clients run the tool after any other exit code, and some also if stderr is empty.
        return f"{command} && exit 0; echo 'vera did not let this call run.' >&2; exit 2"
    if event is HookEvent.WAKE:
        return f"{command}; test $? = {WAKE_EXIT_CODE} && exit 2; exit 0"
    return f"{command}; exit 0"


def stop_daemon(agent_directory: Path) -> None:
    """Make the directory's daemon exit, if one runs. The next event starts another."""
    argv = [sys.executable, "-IS", str(THIN_CLIENT_PATH), str(agent_directory), "none", STOP_EVENT]
    subprocess.run(argv, input=b"", capture_output=True)


def compute_client_timeout(wait_seconds: float, event: HookEvent = HookEvent.PRE_TOOL) -> int:
    """Return the timeout in seconds to set in a client. The hook always exits before it."""
    if event is HookEvent.WAKE:
        wait_seconds = limits.MAX_WAKE_WAIT_SECONDS
    elif event is not HookEvent.PRE_TOOL:
        wait_seconds = 0
    return math.ceil(wait_seconds) + 2 * limits.HOOK_REPLY_SECONDS


def build_shell_event(client: Client, command: str, cwd: Path) -> dict[str, Json]:
    """Return the pre-tool event that `client` sends before it runs `command` in `cwd`."""
    arguments = {"command": command}
    if client is Client.COPILOT:
        return {"sessionId": "vera", "cwd": str(cwd), "toolName": "bash", "toolArgs": arguments}
    [event_name] = CLIENT_EVENT_NAMES[client][HookEvent.PRE_TOOL]
    event: dict[str, Json] = {"hook_event_name": event_name, "cwd": str(cwd)}
    if client is Client.OPENCODE:
        return event | {"sessionID": "vera", "tool": "bash", "args": arguments}
    tool = {Client.GEMINI: "run_shell_command", Client.CURSOR: "Shell"}.get(client, "Bash")
    return event | {"session_id": "vera", "tool_name": tool, "tool_input": arguments}
