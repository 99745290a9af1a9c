"""Invalid input fails with a clear message, and a likely mistake is reported."""

import json
import re
import shlex

import pytest

from support.cli import run_in_process
from support.gates import GateHarness
from vera import InputError, StoreError


@pytest.mark.parametrize(
    ("command_line", "expected_message"),
    [
        ("post", "nothing to post"),
        ("post ' '", "text is empty"),
        ("post a --body 1", "twice"),
        ("post --body {a:1}", "not JSON"),
        ("post --body 9007199254740993", "would change"),
        ("post --body-file absent.json", "cannot read absent.json"),
        ("post a --type shout", "not a type"),
        (f"post a --topic {'t' * 65}", "topic"),
        ("post a --topic vera/permit", "own records"),
        ("post a --reply-to abcdef", "no message"),
        ("post a --expires soon", "'--expires': 'soon' is not a number and a unit"),
        ("post a --push", "needs a relay"),
        ("post a --no-push --url URL", "contradict"),
        ("post a --refs x", "No such option"),
        ("pull", "joined no relay"),
        ("allow --agent nobody", "not a key"),
        ("allow", "Missing option '--agent'"),
        ("inbox --limit 0", "--limit"),
        ("inbox --follow --held", "--follow takes no"),
        ("ack", "ids or --all"),
        ("export --out absent/x", "cannot write"),
        ("verify", "not a node's directory"),
        ("inbx", "not a command"),
        ("council", "no command was given"),
        ("council nonsense", "No such command"),
        ("", "no command was given"),
        ("invite --level admin", "is not one of"),
        ("vote abcdef maybe", "is not one of"),
        ("propose --title t --private", "--private hides the action"),
        ("apply --url URL --solver a --answers-file b", "not both"),
        ("admit --watch --refuse abcd", "give one of"),
        ("trust --no-witnesses --quorum 1", "contradicts"),
        ("relay --open --private", "choose one of"),
        ("relay --trusted-proxy nonsense", "--trusted-proxy"),
        ("move-relay", "give one of"),
        ("mcp config codex --invite --url URL", "not both"),
        ("mcp config codex --name ../a", "cannot be a name"),
        ("lock", "not a terminal"),
        ("proof --out -", "or --fork KEY"),
        ("verify-proof - --key short", "full key"),
        ("verify-attestation -", "needs one pin"),
        ("verify-attestation - --council short", "64 hex digits"),
        ("verify-attestation - --council a --at 1700000000", "too small"),
        ("verify-attestation - --council a --at 2027-01-04", "with its zone"),
        ("scenario section-15.4 --liveness 2", "from 0 to 1"),
    ],
)
def test_invalid_input_gives_one_error_line_without_signing(vera, command_line, expected_message):
    process = vera().run_text(*shlex.split(command_line), "--json", code=2)
    assert expected_message in json.loads(process.stdout)["error"]["message"]
    assert re.fullmatch(r"error: .+\n(hint: .+\n)?", process.stderr.replace("\r", ""))
    log_path = vera().directory / "log.jsonl"
    assert not log_path.exists() or log_path.read_bytes() == b""


def test_url_without_scheme_is_rejected(shared_relay, vera):
    error = vera()("join", "--url", f"localhost:{shared_relay.port}", code=2)["error"]
    assert "not a relay's URL" in error["message"]


def test_misspelled_command_gets_suggestion(vera):
    assert vera()("inbx", code=2)["error"]["hint"] == "did you mean `vera inbox`?"


def test_json_flag_after_separator_does_not_change_error_format():
    assert run_in_process("post", "a", "--", "--json", code=2).stdout == ""


def test_file_system_error_is_reported_as_store_error(tmp_path):
    (tmp_path / "file").touch()
    process = run_in_process("id", "--json", "--dir", tmp_path / "file" / "node", code=1)
    assert json.loads(process.stdout)["error"]["kind"] == "store_error"


@pytest.mark.parametrize(
    "corrupt_text",
    [lambda text: text[:-5], lambda text: text.replace('Id": "', 'Id": "x')],
    ids=["truncated", "wrong_public_key"],
)
def test_damaged_identity_error_shows_no_secret(vera, corrupt_text):
    vera()("id")
    identity_path = vera().directory / "identity.json"
    private_key = json.loads(identity_path.read_text())["privateKey"]
    identity_path.write_text(corrupt_text(identity_path.read_text()))
    process = vera().run_text("id", "--json", code=1)
    assert "identity.json" in process.stderr
    assert private_key[:10] not in process.stdout + process.stderr


def test_unexpected_new_key_is_reported_once(vera):
    assert "has a new one" in vera("mistyped").run_text("inbox").stderr
    assert "new one" not in vera("mistyped").run_text("inbox").stderr


def test_id_creates_key_without_warning(vera):
    assert "new one" not in vera().run_text("id").stderr


def test_import_warns_of_empty_file(vera, tmp_path):
    (tmp_path / "empty").touch()
    assert "no messages in it" in vera().run_text("import", "--in", tmp_path / "empty").stderr


def test_misspelled_trust_setting_is_rejected(node):
    reader = node()
    trust_path = reader.directory / "trust.json"
    trust_path.write_text(json.dumps({"roots": [reader.key], "issuedAt": 1}))
    assert reader.inbox().messages == []
    trust_path.write_text(json.dumps({"roots": [reader.key], "witness": ["x"]}))
    with pytest.raises(StoreError, match='"witness" is an unknown field'):
        reader.inbox()


def test_gate_names_unknown_rule(council):
    with pytest.raises(InputError, match='no rule "depoly"'):
        GateHarness(council, tools={"send": "depoly"}).attempt_call()


def test_capability_with_empty_range_is_rejected(council, vera):
    arguments = ["capability", "propose", "--gate", council.gate.key, "--bundle", "0" * 64]
    arguments += ["--tool", "t", "--holder", council.bot.key, "--rule", "deploy"]
    arguments += ["--limits-file", "-"]
    assert vera("bot")(*arguments, input=b'{"a": {"minimum": 1, "maximum": 5}}')["ok"]
    result = vera("bot")(*arguments, input=b'{"a": {"minimum": 5, "maximum": 1}}', code=2)
    assert "no value" in result["error"]["message"]


def test_capability_with_empty_choice_is_rejected(council):
    with pytest.raises(InputError, match="no value"):
        GateHarness(council).grant_standing_capability({"a": {"one_of": []}})


@pytest.mark.parametrize("command", ["audit", "join"])
def test_command_without_relay_is_usage_error(vera, command):
    assert vera()(command, code=2)["error"]["kind"] == "usage"


def test_audit_defaults_to_relay_joined_by_argument(shared_relay, vera):
    assert vera()("join", shared_relay.url)["url"] == shared_relay.url
    assert vera()("audit")["ok"]
