from dataclasses import replace

import pytest

from support.councils import InMemoryCouncil
from vera import limits
from vera.capability.records import COMMAND_UPSTREAM, HOOK_UPSTREAM, build_call_action
from vera.summary.actions import build_call_title, summarize_action
from vera.summary.diffs import format_diff
from vera.text.credentials import MASK

SERVER = {"server": ["npx", "files"], "cwd": "/srv"}
TOKEN = "ghp_" + "aB3dE6gH9jK2mN5pQ8sT1vW4yZ7cF0hJ3kL6"
COUNCIL = InMemoryCouncil()


def summarize_call(upstream, tool, arguments, *, private=True, mask=True):
    key = COUNCIL.members[0].key
    COUNCIL.propose(build_call_action(key, upstream, key, tool, arguments), private=private)
    return summarize_action(COUNCIL.proposal, COUNCIL.charter, COUNCIL.action, mask=mask)


def summarize_argv(*argv, **arguments):
    return summarize_call(COMMAND_UPSTREAM, "run", {"argv": list(argv), "cwd": "/w", **arguments})


@pytest.mark.parametrize(
    ("upstream", "tool", "arguments", "expected"),
    [
        (COMMAND_UPSTREAM, "run", {"argv": ["kubectl", "get", "a b"]}, "run kubectl get 'a b'"),
        (COMMAND_UPSTREAM, "run", {"argv": ["echo", "a\nb"]}, r"run echo $'a\nb'"),
        (HOOK_UPSTREAM, "shell", {"command": "a\nb"}, "run a ↵ b"),
        (HOOK_UPSTREAM, "delete", {"paths": ["/a", "/b c"]}, "delete /a '/b c'"),
        (HOOK_UPSTREAM, "fetch", {"url": "http://a.invalid"}, "fetch http://a.invalid"),
        (HOOK_UPSTREAM, "mcp__db__drop", {"table": "a"}, 'call mcp__db__drop table="a"'),
        (SERVER, "write_file", {"content": "x\n" * 300, "path": "/a"}, 'call write_file path="/a"'),
        (SERVER, "shell", {"command": "ls"}, 'call shell command="ls"'),
        ({"function": "m:f"}, "f", {"count": 1, "table": "1"}, 'call f table="1" count=1'),
    ],
)
def test_headline_names_the_command_or_target(upstream, tool, arguments, expected):
    summary = summarize_call(upstream, tool, arguments)
    assert f"{summary.request} {summary.subject}" == f"asks to {expected}"


def test_same_call_to_two_servers_differs():
    first, second = (summarize_call({"url": url}, "migrate", {}) for url in ("//a", "//b"))
    assert (first.location, second.location) == ("//a", "//b")


def test_public_imitation_of_a_call_is_shown_as_json():
    summary = summarize_call(COMMAND_UPSTREAM, "run", {"argv": ["ls"]}, private=False)
    assert (summary.request, summary.subject) == ("proposes", "title")
    assert '"argv"' in summary.sections[0].text


def test_long_command_is_visibly_cut_and_kept_whole():
    command = f"echo {'a' * 200}; second-program; echo {'b' * 200}"
    summary = summarize_call(HOOK_UPSTREAM, "shell", {"command": command})
    assert f"{len(command) - limits.MAX_SUMMARY_LINE_CHARS} characters" in summary.omission
    assert (summary.sections[0].text, summary.sections[0].is_essential) == (command, True)


def test_command_at_the_limit_is_not_cut():
    summary = summarize_argv("a" * limits.MAX_SUMMARY_LINE_CHARS)
    assert (summary.omission, summary.sections) == ("", [])


@pytest.mark.parametrize("name", ["extra", "files", "environment", "program", "edits", "paths"])
@pytest.mark.parametrize("upstream", [COMMAND_UPSTREAM, HOOK_UPSTREAM, SERVER])
@pytest.mark.parametrize("value", ["needle", {"a": "needle"}, ["x" * 300, "needle"]])
def test_every_argument_is_shown(upstream, name, value):
    summary = summarize_call(upstream, "edit", {"argv": ["a"], "path": "/a", name: value})
    assert "needle" in "".join(summary.list_texts())


def test_bound_and_unbound_files_are_listed():
    files = {"a.sh": {"size": 3, "sha256": "0" * 64, "text": "ls\n"}, "b": {"not_bound": "a pipe"}}
    summary = summarize_argv("sh", "a.sh", files=files)
    assert [(file.path, file.is_bound) for file in summary.files] == [("a.sh", True), ("b", False)]
    assert summary.sections[0].text == "ls\n"


@pytest.mark.parametrize(
    ("upstream", "tool", "arguments"),
    [
        (HOOK_UPSTREAM, "edit", {"old_string": "a\nb", "new_string": "a\nc"}),
        (HOOK_UPSTREAM, "write", {"content": "a\nc", "files": {"/f": {"text": "a\nb"}}}),
        (SERVER, "edit_file", {"edits": [{"oldText": "a\nb", "newText": "a\nc"}]}),
    ],
)
def test_edit_has_a_diff(upstream, tool, arguments):
    summary = summarize_call(upstream, tool, arguments | {"path": "/f"})
    assert summary.sections[0].text.endswith(" a\n-b\n+c")


def test_changed_credential_is_a_change_in_the_diff():
    arguments = {"path": "/f", "old_string": TOKEN, "new_string": TOKEN + "x"}
    summary = summarize_call(HOOK_UPSTREAM, "edit", arguments)
    assert summary.sections[0].text == f"-ghp_{MASK}\n+ghp_{MASK}"


def test_diff_names_a_change_of_line_endings():
    assert format_diff("a\n", "a\r\n", str).endswith("change to CRLF")


def test_diff_over_the_limit_keeps_every_line():
    line_count = limits.MAX_DIFF_COMPARED_LINES + 1
    assert format_diff("a\n" * line_count, "b\n" * line_count, str).count("+b") == line_count


@pytest.mark.parametrize(
    ("upstream", "arguments"),
    [
        (COMMAND_UPSTREAM, {"argv": ["login", "--token", TOKEN[4:]]}),
        (COMMAND_UPSTREAM, {"argv": ["a"], "files": {"a": {"text": TOKEN}}}),
        (SERVER, {"options": [{"api_key": TOKEN[4:]}]}),
        ({"server": ["db", f"postgres://a:{TOKEN[4:]}@h"], "cwd": "/"}, {}),
    ],
)
def test_credential_is_masked_unless_revealed(upstream, arguments):
    masked = summarize_call(upstream, "t", arguments)
    assert masked.masked_kinds
    assert TOKEN[4:] not in repr(masked)
    assert TOKEN[4:] in repr(summarize_call(upstream, "t", arguments, mask=False))


def test_gate_name_for_the_caller_comes_from_the_title():
    summarize_argv("ls")
    proposal = replace(COUNCIL.proposal, title=build_call_title("coder", COMMAND_UPSTREAM, "ls"))
    assert summarize_action(proposal, COUNCIL.charter, COUNCIL.action).claimed_name == "coder"


@pytest.mark.parametrize(
    ("upstream", "tool", "expected"),
    [
        (COMMAND_UPSTREAM, "fire-alice.sh", "Let a run a command"),
        (SERVER, "/home/a/x", "Let a call a tool"),
        (SERVER, "write_file", "Let a call write_file"),
    ],
)
def test_title_has_no_path_or_command(upstream, tool, expected):
    assert build_call_title("a", upstream, tool) == expected


@pytest.mark.parametrize(
    ("upstream", "tool", "arguments"),
    [
        (HOOK_UPSTREAM, "edit", {"old_string": "a", "new_string": "b"}),
        (HOOK_UPSTREAM, "write", {"content": "a\n" * 100}),
        (SERVER, "edit_file", {"edits": [{"oldText": "a", "newText": "b"}]}),
    ],
)
@pytest.mark.parametrize(("path", "is_code"), [("/a b/run.sh", True), ("/a b/notes.md", False)])
def test_change_to_a_script_is_escaped_as_code(upstream, tool, arguments, path, is_code):
    [section] = summarize_call(upstream, tool, {"path": path, **arguments}).sections
    assert section.is_code == is_code


def test_single_carriage_return_is_visible_in_a_diff():
    assert format_diff("a \\\nb\n", "a \\\r\nb\n", str) == "-a \\\n+a \\␍\n b"
    assert format_diff("a\r\nb\r\n", "a\r\nc\r\n", str) == " a\n-b\n+c"


@pytest.mark.parametrize(
    ("upstream", "tool", "arguments", "is_essential"),
    [
        (SERVER, "execute", {"sql": "SELECT 1;\n" * 30}, True),
        (SERVER, "execute", {"argv": ["word"] * 50}, True),
        (HOOK_UPSTREAM, "shell", {"command": "ls", "cwd": "/a/.." * 50}, True),
        (SERVER, "send", {"body": "text\n" * 50}, False),
    ],
)
def test_padding_does_not_fold_what_is_executed(upstream, tool, arguments, is_essential):
    [section] = summarize_call(upstream, tool, arguments).sections
    assert section.is_essential == is_essential


@pytest.mark.parametrize(("name", "expected"), [("you", "ask to run"), ("coder", "asks to run")])
def test_verb_agrees_with_the_requester(name, expected):
    assert summarize_argv("ls").format_request(name) == expected
