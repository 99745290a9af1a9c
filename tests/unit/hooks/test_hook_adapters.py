"""Each client's events, as its documentation or its source gives them."""

import json
from pathlib import Path

import pytest

from vera import InputError
from vera_tools.hooks.adapters import adapt_call
from vera_tools.hooks.command import Client, HookEvent, build_shell_event
from vera_tools.hooks.events import parse_tool_event, read_outcome
from vera_tools.hooks.protocol import Request
from vera_tools.hooks.replies import build_denial, build_permission

PATCH = "*** Begin Patch\n*** Update File: a\n  *** Move to: b \n*** Delete File: /c\n*** End Patch"
PATCH_CALLS = [
    ("edit", {"path": "/w/a"}),
    ("edit", {"path": "/w/b"}),
    ("delete", {"path": "/w/a"}),
    ("delete", {"path": "/c"}),
]


def parse_event(client, tool, arguments, **fields):
    client = Client(client)
    tool_field, arguments_field = {
        Client.COPILOT: ("toolName", "toolArgs"),
        Client.OPENCODE: ("tool", "args"),
    }.get(client, ("tool_name", "tool_input"))
    event = build_shell_event(client, "", Path("/w"))
    event |= {tool_field: tool, arguments_field: arguments, **fields}
    return parse_tool_event(build_request(client, event))


def build_request(client, event):
    return Request(client, HookEvent.PRE_TOOL, 0, "/session", {}, json.dumps(event).encode())


@pytest.mark.parametrize("client", Client)
def test_shell_event_is_shell_call(client):
    event = build_shell_event(client, "ls", Path("/w"))
    call = adapt_call(parse_tool_event(build_request(client, event)))
    assert (call.tool, call.arguments, call.cwd) == ("shell", {"command": "ls"}, "/w")


@pytest.mark.parametrize(
    ("client", "tool", "name"),
    [
        ("codex", "Bash", "workdir"),
        ("gemini", "run_shell_command", "dir_path"),
        ("cursor", "Shell", "working_directory"),
        ("opencode", "bash", "workdir"),
    ],
)
def test_shell_uses_its_working_directory(client, tool, name):
    for directory, expected_cwd in (("sub", "/w/sub"), ("/other", "/other")):
        call = adapt_call(parse_event(client, tool, {"command": "ls", name: directory}))
        assert (call.arguments, call.cwd) == ({"command": "ls"}, expected_cwd)


@pytest.mark.parametrize(
    ("client", "tool", "arguments", "expected_tool", "expected_arguments"),
    [
        ("claude-code", "Monitor", {"command": "ls", "timeout_ms": 1}, "shell", {"command": "ls"}),
        ("claude-code", "Read", {"file_path": "/a"}, "read", {"path": "/a"}),
        ("claude-code", "Grep", {"pattern": "x"}, "search", {"path": "/w", "pattern": "x"}),
        ("claude-code", "NotebookEdit", {"notebook_path": "a"}, "edit", {"path": "/w/a"}),
        ("claude-code", "WebFetch", {"url": "u", "prompt": "p"}, "fetch", {"url": "u"}),
        ("claude-code", "mcp__db__run", {"mode": "x"}, "mcp__db__run", {"mode": "x"}),
        ("claude-code", "TodoWrite", {"todos": []}, "TodoWrite", {"todos": []}),
        ("codex", "shell", {"command": ["sh", "-c", "a b"]}, "shell", {"command": "sh -c 'a b'"}),
        ("gemini", "replace", {"file_path": "a", "instruction": "i"}, "edit", {"path": "/w/a"}),
        ("gemini", "read_many_files", {"include": ["a", "/b"]}, "read", {"paths": ["/w/a", "/b"]}),
        ("gemini", "web_fetch", {"prompt": "get file:///a now"}, "fetch", {"url": "file:///a"}),
        ("gemini", "mcp_db_run_sql", {"wait_for_previous": True}, "mcp__db__run_sql", {}),
        ("cursor", "Delete", {"file_path": "a"}, "delete", {"path": "/w/a"}),
        ("cursor", "MCP:run", '{"sql": "x"}', "mcp__unknown__run", {"sql": "x"}),
        ("copilot", "create", '{"path": "a"}', "write", {"path": "/w/a"}),
        ("copilot", "write_bash", {"input": "ls", "shellId": "1"}, "shell", {"command": "ls"}),
        ("copilot", "my-db-run_sql", {}, "mcp__my-db__run_sql", {}),
        ("opencode", "write", {"filePath": "~/a"}, "write", {"path": "~/a"}),
        ("opencode", "db_run_sql", {}, "mcp__db__run_sql", {}),
    ],
)
def test_tool_is_adapted(client, tool, arguments, expected_tool, expected_arguments):
    call = adapt_call(parse_event(client, tool, arguments))
    assert (call.tool, call.arguments) == (expected_tool, expected_arguments)


@pytest.mark.parametrize(
    ("client", "tool", "fields"),
    [
        ("codex", "mcp__vera__vote", {}),
        ("gemini", "mcp_vera_coder_vote", {}),
        ("gemini", "read_file", {"mcp_context": {"server_name": "vera", "tool_name": "vote"}}),
        ("cursor", "MCP:vote", {}),
        ("cursor", "MCP:vera:vote", {}),
        ("copilot", "vera-coder-vote", {}),
        ("opencode", "vera_coder_vote", {}),
    ],
)
def test_vote_tool_has_one_name(client, tool, fields):
    assert adapt_call(parse_event(client, tool, {}, **fields)).tool == "mcp__vera__vote"


@pytest.mark.parametrize(
    ("client", "tool", "arguments"),
    [
        ("claude-code", "Bash", None),
        ("claude-code", "Bash", {"command": 1}),
        ("claude-code", "Bash", {"command": "a", "cmd": "b"}),
        ("claude-code", "Write", {"destination": "a"}),
        ("claude-code", "Edit", {"file": "a"}),
        ("claude-code", "WebFetch", {"address": "a"}),
        ("codex", "apply_patch", {"command": "no header"}),
        ("gemini", "run_shell_command", {"command": "ls", "dir_path": ["a"]}),
        ("copilot", "bash", "{"),
        ("opencode", "read", {"filePath": {}}),
    ],
)
def test_unknown_shape_of_known_tool_is_refused(client, tool, arguments):
    with pytest.raises(InputError):
        adapt_call(parse_event(client, tool, arguments))


@pytest.mark.parametrize(
    ("client", "tool", "arguments", "fields"),
    [
        ("codex", "apply_patch", {"command": PATCH}, {}),
        ("copilot", "apply_patch", PATCH, {}),
        ("claude-code", "Edit", {"input": PATCH}, {"timestamp": "now"}),
        ("opencode", "apply_patch", {"patchText": PATCH.replace("\n", "\r\n")}, {}),
    ],
)
def test_patch_implies_call_for_each_file(client, tool, arguments, fields):
    implied_calls = adapt_call(parse_event(client, tool, arguments, **fields)).implied_calls
    assert sorted(implied_calls, key=str) == sorted(PATCH_CALLS, key=str)


def test_search_with_literal_filter_implies_that_file():
    for pattern, expected_calls in ((".env", [("search", {"path": "/w/.env"})]), ("*.py", [])):
        call = adapt_call(parse_event("claude-code", "Grep", {"glob": pattern}))
        assert call.implied_calls == expected_calls


@pytest.mark.parametrize(
    ("client", "fields", "expected_outcome"),
    [
        ("claude-code", {"tool_response": {"stdout": "Exit Code: 1", "stderr": "x"}}, "succeeded"),
        ("claude-code", {"hook_event_name": "PostToolUseFailure"}, "failed"),
        ("claude-code", {"hook_event_name": "PostToolUseFailure", "is_interrupt": True}, None),
        ("claude-code", {"tool_response": {"backgroundTaskId": "1"}}, None),
        ("codex", {"tool_response": "Exit code: 2\nOutput:"}, "failed"),
        ("gemini", {"tool_response": {"error": {"message": "x"}}}, "failed"),
        ("gemini", {"tool_response": {"llmContent": "Output: x"}}, "succeeded"),
        ("cursor", {"tool_output": '{"exitCode": 1}'}, "failed"),
        ("cursor", {"tool_output": '{"exitCode": 0}'}, "succeeded"),
        ("copilot", {"error": "x"}, "failed"),
        ("copilot", {"toolResult": {"textResultForLlm": "<exited with exit code 1>"}}, "failed"),
        ("opencode", {"status": "error"}, "failed"),
        ("opencode", {"metadata": {"exit": 1}}, "failed"),
    ],
)
def test_outcome_is_what_client_reports(client, fields, expected_outcome):
    event = parse_event(client, "shell", {}, **fields)
    assert read_outcome(event, is_shell=True) == expected_outcome


def test_codex_outcome_comes_from_transcript(tmp_path):
    transcript = tmp_path / "rollout.jsonl"
    items = [{"id": "call_1", "exit_code": 3}, {"id": "call_2", "exit_code": 0}]
    transcript.write_text("\n".join(json.dumps({"payload": {"item": item}}) for item in items))
    for call_id, expected_outcome in (("call_1", "failed"), ("call_2", "succeeded")):
        fields = {"transcript_path": str(transcript), "tool_use_id": call_id, "tool_response": ""}
        event = parse_event("codex", "Bash", {}, **fields)
        assert read_outcome(event, is_shell=True) == expected_outcome


def test_codex_working_directory_is_not_project_directory():
    event = parse_event("codex", "Bash", {}, turn_id="1", cwd="/chosen")
    assert (event.cwd, event.project_directory) == ("/chosen", "/session")


def test_cursor_gets_its_decisions_as_json():
    assert json.loads(build_permission("cursor").stdout) == {"permission": "allow"}
    denial = build_denial("cursor", "why")
    assert (denial.exit_code, denial.stderr) == (2, "why\n")
    assert json.loads(denial.stdout)["agent_message"] == "why"
