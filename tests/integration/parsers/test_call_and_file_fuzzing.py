"""Fuzzes the parsers of agents' calls and of users' files. No shell line here is executed."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from support.fuzzing import (
    ParserCase,
    encode_with_surrogates,
    fuzz_parser,
    generate_json_mutations,
    generate_token_mutations,
    generate_toml_mutations,
)
from support.peers import Sender
from support.policies import decide_line
from vera import limits
from vera.directory.trust_files import TrustFiles
from vera.leases import resources
from vera.policy.config import read_call_policy
from vera.policy.operation import Query
from vera.policy.sql import classify_query
from vera.trust.recovery_code import RecoveryCode
from vera_tools.hooks.adapters import adapt_call
from vera_tools.hooks.command import Client, HookEvent, build_shell_event
from vera_tools.hooks.events import parse_tool_event, read_outcome
from vera_tools.hooks.protocol import Request
from vera_tools.notifications.settings import read_settings
from vera_tools.protect.documents import SettingsDocument

pytestmark = pytest.mark.slow

KEY = Sender().key
RECOVERY_CODE = RecoveryCode(bytes(range(20)))
SHELL_LINES = [
    """A=(a b); cd "${A[0]:-x}" && ls -l ~/{a,b}{1..3}/*.[ch] 2>&1 | tee $'o\\x41\\u00e9' >>log""",
    """f() { for x in $(ls `pwd`); do case $x in a|b) echo $((1+2));; esac; done; }; f &""",
    """cat <<-EOF >a.sh\n\techo ${x/a/b} ${#y} ${z:1:2}\nEOF\nif [[ -f a ]]; then sh a.sh; fi""",
    """env -S 'A=1 timeout 5' xargs -n1 -I{} sh -c 'stub "$1"' _ {} < <(printf '%5s\\n' a)""",
    """find . -name '*.o' -exec stub {} + ; git -C a -c alias.x=log push origin +a:b""",
    """psql -c 'SELECT 1'; python3 -c "open('a', 'w')"; sed -i.bak -e 's/a/b/w c' d; eval ls""",
    """while read -r a; do set -- $a; shift 1; done <<<x; curl -d@a http://[::1]:80/a; dd of=b""",
]
SQL_TEXTS = [
    "WITH a AS (SELECT 1, 'b' FROM \"t\" /* c */) SELECT now(), $$x$$ FROM a WHERE b IN (1); -- d",
    "\\dt\nEXPLAIN (ANALYZE) UPDATE t SET a = CASE WHEN NOT b THEN -1.5 END::int; SHOW x",
]
POLICY_TOML = """[policy]
council_rule = "deploy"
packs = []
unmatched = "allow"
mode = "enforce"
[[policy.programs]]
names = ["with-role"]
value_options = "--region"
runs = "command"
runs_after = 1
[[policy.rules]]
name = "cluster"
command = ["stub", "apply"]
options = { "--context" = "prod*", "-r" = true }
operands = "main"
decision = "require_approval"
examples = ["stub apply --context=prod -r main"]
counterexamples = ["stub get"]
[[policy.rules]]
name = "select"
tool = "query"
arguments = { sql = { sql_kind = "read" }, count = { min = 1, max = 5 } }
decision = "allow"
[[policy.rules]]
name = "workflows"
path = "workflows/**"
access = "write"
location = "outside"
decision = "deny"
reason = "no"
"""
JSONC_TEXT = '// a\n{"hooks": {"a": [1, {"b": "\\u00e9//"},], /* c */ "d": null}, "e": -1.5e3,\n}'
CLIENT_TOML = '# a\nmodel = "m"\nx.y = 1\n[hooks]\na = [1]\n[[other]]\nb = { c = true }\n'
TOOL_INPUTS = {
    "Bash": {"command": "ls", "run_in_background": False},
    "Edit": {"file_path": "a", "old_string": "b", "new_string": "c"},
    "WebFetch": {"url": "https://example.com", "prompt": "a"},
    "mcp__a__b": {"c": [1]},
}


def parse_shell_line(line):
    decide_line(line).reason.encode()


def classify_sql(dialect, text):
    assert classify_query(Query(text, dialect))


def parse_policy(text):
    read_call_policy(text, "policy.toml", for_hook=True)


def edit_settings(file_name, text):
    document = SettingsDocument(Path(file_name), text)
    document.set_value(("hooks", "vera"), {"command": "stub"})
    document.delete_value(("hooks", "vera"))


def parse_hook_event(client, text):
    request = Request(client, HookEvent.PRE_TOOL, 0, "/w", {}, encode_with_surrogates(text))
    event = parse_tool_event(request)
    assert type(event.project_directory) is str
    call = adapt_call(event)
    read_outcome(replace(event, stage=HookEvent.POST_TOOL), is_shell=call.tool == "shell")


def build_hook_case(client, **fields):
    result = {"exit_code": None, "output": "Exit Code: 1"}
    event = build_shell_event(client, "ls", Path("/w")) | {"tool_response": result, **fields}
    return ParserCase(partial(parse_hook_event, client), json.dumps(event), generate_json_mutations)


def parse_embedded_json(text):
    """Some clients send a tool's arguments, or its result, as JSON inside a string."""
    event = build_shell_event(Client.CURSOR, "ls", Path("/w"))
    parse_hook_event(Client.CURSOR, json.dumps(event | {"tool_output": text}))
    parse_hook_event(Client.CURSOR, json.dumps(event | {"tool_input": text}))


def parse_recovery_code(text):
    assert RecoveryCode.from_text(text) == RECOVERY_CODE


def parse_lease_glob(text):
    resources.check_resource(text)
    assert resources.resources_overlap(text, text)
    other = "src/**/a*b?/*.py"
    assert resources.resources_overlap(text, other) == resources.resources_overlap(other, text)


# These never raise an error: a policy decides on input that it cannot analyze.
ANALYZER_CASES = {
    **{
        f"shell {index}": ParserCase(parse_shell_line, line, generate_token_mutations)
        for index, line in enumerate(SHELL_LINES)
    },
    **{
        f"SQL {index} {dialect}": ParserCase(
            partial(classify_sql, dialect), text, generate_token_mutations
        )
        for index, text in enumerate(SQL_TEXTS)
        for dialect in (None, "sqlite")
    },
}
PARSER_CASES = {
    "policy": ParserCase(parse_policy, POLICY_TOML, generate_toml_mutations),
    "JSONC": ParserCase(partial(edit_settings, "a.json"), JSONC_TEXT, generate_token_mutations),
    "client TOML": ParserCase(
        partial(edit_settings, "a.toml"), CLIENT_TOML, generate_toml_mutations
    ),
    "recovery code": ParserCase(
        parse_recovery_code, RECOVERY_CODE.format_text(), generate_token_mutations
    ),
    "lease glob": ParserCase(parse_lease_glob, "src/**/[a-c]?é*/*.py", generate_token_mutations),
    "embedded JSON": ParserCase(
        parse_embedded_json, '{"command": "ls", "a": [1]}', generate_token_mutations
    ),
    "workspace roots": build_hook_case(Client.CURSOR, workspace_roots=["/w"]),
    **{f"{client} event": build_hook_case(client) for client in Client},
    **{
        f"{tool} event": build_hook_case(Client.CLAUDE_CODE, tool_name=tool, tool_input=tool_input)
        for tool, tool_input in TOOL_INPUTS.items()
    },
}
DIRECTORY_FILES = {
    "allowlist.json": ({KEY: "poster"}, lambda path: TrustFiles(path).allowlist.read()),
    "trust.json": (
        {"v": 1, "roots": [KEY], "councils": ["0" * 64], "witnesses": [], "quorum": None},
        lambda path: TrustFiles(path).anchors.read(),
    ),
    "notify.json": (
        {
            "v": 1,
            "console_url": "https://example.com",
            "targets": [
                {"kind": "webhook", "arguments": ["https://example.com/a"]},
                {"kind": "command", "arguments": ["stub", "a"]},
            ],
        },
        lambda path: [(target.id, target.label) for target in read_settings(path).targets],
    ),
}


@pytest.mark.parametrize("case_name", ANALYZER_CASES)
def test_analyzer_raises_no_error(case_name):
    assert fuzz_parser(ANALYZER_CASES[case_name], example_count=40, mutation_step=1) == 0


@pytest.mark.parametrize("operator", ["<", ">", ")", "a=("])
def test_long_run_of_operators_needs_approval(operator):
    decision = decide_line("ls " + operator * (limits.MAX_SHELL_CHARS // 4))
    assert decision.name == "require_approval"
    assert "too complex to analyze" in decision.reason


@pytest.mark.parametrize("template", ["echo '{}'", 'echo "{}"', "cat <<EOF\n{}\nEOF"])
def test_long_quoted_run_of_operators_is_allowed(template):
    line = template.format("<)" * (limits.MAX_SHELL_CHARS // 2 - 10))
    assert decide_line(line).name == "allow"


@pytest.mark.parametrize("case_name", PARSER_CASES)
def test_parser_raises_only_vera_errors(case_name):
    assert fuzz_parser(PARSER_CASES[case_name], example_count=40, mutation_step=1)


@pytest.mark.parametrize("file_name", DIRECTORY_FILES)
def test_directory_file_raises_only_vera_errors(file_name, tmp_path):
    document, read_directory = DIRECTORY_FILES[file_name]

    def parse_text(text):
        (tmp_path / file_name).write_bytes(encode_with_surrogates(text))
        read_directory(tmp_path)

    case = ParserCase(parse_text, json.dumps(document), generate_json_mutations)
    assert fuzz_parser(case, example_count=40, mutation_step=1)
