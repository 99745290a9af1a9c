"""A file in a legacy code page is refused wherever a misread character would change its meaning."""

import json

import pytest

from support.cli import InProcessCli
from vera.errors import StoreError
from vera_tools.notifications.settings import read_settings

POLICY = """[[policy.rules]]
name = "data"
tool = "save"
arguments = { %s }
decision = "deny"
"""
CALL = '{"tool": "save", "arguments": {"table": "données", "clé": "a"}}'
CONDITIONS = ['table = "données"', '"clé" = "a"']


@pytest.fixture
def check_policy(tmp_path):
    def run_command(policy_content, calls_content, **options):
        policy_path, calls_path = tmp_path / "policy.toml", tmp_path / "calls.ndjson"
        policy_path.write_bytes(policy_content)
        calls_path.write_bytes(calls_content)
        arguments = ["policy", "check", "--config", policy_path, "--input", calls_path]
        return InProcessCli(tmp_path / "node")(*arguments, **options)

    return run_command


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_unicode_policy_matches_unicode_call(check_policy, encoding):
    policy = POLICY % ", ".join(CONDITIONS)
    [result] = check_policy(policy.encode(encoding), CALL.encode(encoding))["results"]
    assert result["decision"] == "deny"


@pytest.mark.parametrize("condition", CONDITIONS)
def test_policy_with_undecodable_key_or_value_is_refused(check_policy, condition):
    error = check_policy((POLICY % condition).encode("cp1252"), CALL.encode(), code=2)["error"]
    assert "$.policy.rules[0].arguments" in error["message"]
    assert "not valid UTF-8" in error["message"]


def test_policy_with_undecodable_comment_is_accepted(check_policy):
    policy = "# données\n" + POLICY % 'table = "*"'
    [result] = check_policy(policy.encode("cp1252"), CALL.encode())["results"]
    assert result["decision"] == "deny"


def test_undecodable_call_is_refused(check_policy):
    error = check_policy((POLICY % CONDITIONS[0]).encode(), CALL.encode("cp1252"), code=2)["error"]
    assert "line 1" in error["message"]
    assert "not valid UTF-8" in error["message"]


def test_undecodable_passphrase_does_not_lock_key(node, tmp_path):
    directory = node().directory
    passphrase_path = tmp_path / "passphrase"
    passphrase_path.write_bytes("длинный пароль\r\n".encode("cp1251"))
    arguments = ["lock", "--new-passphrase-file", passphrase_path]
    assert "not valid UTF-8" in InProcessCli(directory)(*arguments, code=2)["error"]["message"]
    assert not node().identity.is_locked


def test_notice_command_is_never_misread(tmp_path):
    targets = [{"kind": "command", "arguments": ["stub", "café"]}]
    text = json.dumps({"v": 1, "console_url": None, "targets": targets}, ensure_ascii=False)
    for encoding in ("utf-8-sig", "utf-16"):
        (tmp_path / "notify.json").write_text(text, encoding)
        assert read_settings(tmp_path).targets[0].arguments == ("stub", "café")
    (tmp_path / "notify.json").write_text(text, "cp1252")
    with pytest.raises(StoreError, match="is not UTF-8"):
        read_settings(tmp_path)
