"""Parses the JSON that each client sends for a tool call."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from vera.capability.enforcer import ReceiptEvent
from vera.errors import InputError
from vera.text.escaping import quote_untrusted
from vera.wire.canonical import Json
from vera_tools.hooks.command import CLIENT_EVENT_NAMES, Client, HookEvent
from vera_tools.hooks.protocol import Request
lazy from vera_tools.hooks.codex_transcript import find_exit_code

_TOOL_STAGES = (HookEvent.PRE_TOOL, HookEvent.POST_TOOL, HookEvent.POST_TOOL_FAILURE)
_STAGES_BY_NAME = {
    name: stage
    for names_by_stage in CLIENT_EVENT_NAMES.values()
    for stage in _TOOL_STAGES
    for name in names_by_stage.get(stage, ())
}
_PROJECT_VARIABLES = {Client.CLAUDE_CODE: "CLAUDE_PROJECT_DIR", Client.GEMINI: "GEMINI_PROJECT_DIR"}
_BACKGROUND_ARGUMENTS = ("background", "is_background", "run_in_background")
_RESULT_FIELDS = ("tool_response", "tool_output", "toolResult", "tool_result", "metadata")
# Where a client reports a shell's exit code only in the text for the model.
_EXIT_CODE_PATTERNS = {
    Client.CODEX: re.compile(r"\AExit code: (-?\d+)$", re.MULTILINE),
    Client.GEMINI: re.compile(r"^Exit Code: (-?\d+)$", re.MULTILINE),
    Client.COPILOT: re.compile(r"exit code (-?\d+)>\s*\Z"),
}


@dataclass(frozen=True)
class ToolEvent:
    client: Client  # The sender. Copilot and Cursor also run the hooks of Claude Code.
    stage: HookEvent
    session_id: str
    call_id: str | None
    tool: str
    tool_input: Json
    cwd: str
    project_directory: str  # Where the session started.
    fields: Mapping[str, Json]


def parse_fields(payload: bytes) -> dict[str, Json]:
    try:
        fields = json.loads(payload)
    except (ValueError, RecursionError) as error:
        raise InputError(f"the event is not JSON: {error}") from None
    if not isinstance(fields, dict):
        raise InputError("the event is not a JSON object")
    return fields


def detect_sender(client: Client, fields: Mapping[str, Json]) -> Client:
    """Return the client that sent `fields` to a hook that was installed for `client`."""
    if client is Client.CLAUDE_CODE:
        if "cursor_version" in fields:
            return Client.CURSOR
        if "timestamp" in fields and "transcript_path" not in fields:
            return Client.COPILOT
    return client


def get_session_id(fields: Mapping[str, Json]) -> str:
    return str(_get_first(fields, "session_id", "sessionId", "sessionID", "conversation_id"))


def parse_tool_event(request: Request) -> ToolEvent:
    """Raises `InputError` if the event is invalid."""
    fields = parse_fields(request.payload)
    client = detect_sender(Client(request.client), fields)
    tool = _get_first(fields, "tool_name", "toolName", "tool")
    if not isinstance(tool, str) or not tool:
        raise InputError("the event names no tool")
    tool_input = _get_first(fields, "tool_input", "toolArgs", "args")
    if isinstance(tool_input, str):
        with suppress(ValueError):  # A patch is plain text.
            tool_input = json.loads(tool_input)
    roots = fields.get("workspace_roots") or []
    if not isinstance(roots, list) or not all(isinstance(root, str) for root in roots):
        raise InputError(
            f"the event's `workspace_roots` must be a list of paths, not {quote_untrusted(roots)}"
        )
    cwd = fields.get("cwd") or next(iter(roots), None) or request.cwd
    if not isinstance(cwd, str) or not os.path.isabs(cwd):
        raise InputError(f"the event's `cwd` must be an absolute path, not {quote_untrusted(cwd)}")
    if roots:
        enclosing_roots = (root for root in roots if f"{cwd}/".startswith(f"{root}/"))
        project_directory = next(enclosing_roots, roots[0])
    elif client is Client.CODEX and "turn_id" in fields:
        # The model chooses `cwd` for each command, and the hook runs in the session's directory.
        project_directory = request.cwd or "/"
    else:
        project_directory = request.variables.get(_PROJECT_VARIABLES.get(client, "")) or cwd
    call_id = _get_first(fields, "tool_use_id", "callID")
    return ToolEvent(
        client=client,
        stage=_read_stage(fields, HookEvent(request.event)),
        session_id=get_session_id(fields),
        call_id=str(call_id) if call_id else None,
        tool=tool,
        tool_input=tool_input,
        cwd=cwd,
        project_directory=project_directory,
        fields=fields,
    )


def read_outcome(event: ToolEvent, *, is_shell: bool) -> ReceiptEvent | None:
    """Return the outcome in a post-tool event, or None if the call has none that is known."""
    if event.fields.get("is_interrupt") or event.fields.get("failure_type") == "timeout":
        return None
    if event.stage is HookEvent.POST_TOOL_FAILURE or event.fields.get("status") == "error":
        return ReceiptEvent.FAILED
    result = _get_first(event.fields, *_RESULT_FIELDS)
    if isinstance(result, str) and event.client is Client.CURSOR:
        with suppress(ValueError):
            result = json.loads(result)
    details = result if isinstance(result, dict) else {"output": result}
    if details.get("interrupted") or details.get("backgroundTaskId"):
        return None
    has_failed = bool(_get_first(details, "error", "isError", "is_error"))
    has_failed |= _get_first(details, "resultType", "result_type") == "failure"
    if is_shell:
        if any(map(event.tool_input.get, _BACKGROUND_ARGUMENTS)):
            return None
        exit_code = _read_exit_code(event, details)
        # Other clients report a failure in the event itself, so their silence means success.
        if exit_code is None and event.client is Client.CODEX and not has_failed:
            return None
        has_failed |= exit_code not in (None, 0)
    return ReceiptEvent.FAILED if has_failed else ReceiptEvent.SUCCEEDED


def _read_exit_code(event: ToolEvent, details: Mapping[str, Json]) -> Json:
    transcript_path = event.fields.get("transcript_path")
    if event.client is Client.CODEX and isinstance(transcript_path, str) and event.call_id:
        return find_exit_code(transcript_path, event.call_id)
    exit_code = _get_first(details, "exit_code", "exitCode", "exit")
    text = _get_first(details, "output", "llmContent", "textResultForLlm", "text_result_for_llm")
    pattern = _EXIT_CODE_PATTERNS.get(event.client)
    if exit_code is None and pattern and isinstance(text, str):
        return next(map(int, reversed(pattern.findall(text))), None)
    return exit_code


def _read_stage(fields: Mapping[str, Json], default: HookEvent) -> HookEvent:
    name = fields.get("hook_event_name")
    if name is None:  # Copilot's own format has no name.
        if "toolResult" in fields:
            return HookEvent.POST_TOOL
        return HookEvent.POST_TOOL_FAILURE if fields.get("error") else default
    if not isinstance(name, str) or name not in _STAGES_BY_NAME:
        raise InputError(f"{quote_untrusted(name)} is not an event of a tool call")
    return _STAGES_BY_NAME[name]


def _get_first(fields: Mapping[str, Json], *names: str) -> Json:
    return next((fields[name] for name in names if fields.get(name) is not None), None)
