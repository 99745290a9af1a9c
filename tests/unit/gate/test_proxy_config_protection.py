"""The checks that keep a server behind the gate from changing the gate's configuration."""

import pytest

from vera.policy.config import read_proxy_config
from vera.policy.evaluation import evaluate_call
from vera_tools.gate.call_builder import ProxyCallBuilder
from vera_tools.gate.confirmed_config import is_restriction

CONFIG_TOML = """wait_seconds = 30
[tools]
look = "allow"
pinned = "allow"
write = { rule = "two" }
[pins]
pinned = { sha256 = "0", rule = "two" }
[resources]
"note://a" = "allow"
[callers]
ci = "key"
"""


@pytest.mark.parametrize(
    ("old_text", "new_text", "expected"),
    [
        ("[tools]", "[tools]  # a comment", True),
        ('ci = "key"', "", True),
        ('"note://a" = "allow"', "", True),
        ('write = { rule = "two" }', "", True),
        ('look = "allow"', 'look = { rule = "one" }', True),
        ('pinned = "allow"', 'pinned = { rule = "two" }', True),
        ('pinned = "allow"', 'pinned = { rule = "one" }', False),
        ('write = { rule = "two" }', 'write = "allow"', False),
        ('write = { rule = "two" }', 'write = { rule = "one" }', False),
        ("look", "other", False),
        ('"key"', '"other key"', False),
        ("note://a", "note://*", False),
        ('sha256 = "0"', 'sha256 = "1"', False),
        ("[pins]", '[policy]\nmode = "observe"\n[pins]', False),
        ("wait_seconds = 30", 'origins = ["https://example.com"]', False),
    ],
)
def test_only_removal_or_guarding_is_a_restriction(old_text, new_text, expected):
    assert is_restriction(CONFIG_TOML, CONFIG_TOML.replace(old_text, new_text)) == expected


def test_removing_a_tool_beside_a_policy_is_not_a_restriction():
    config_toml = f'{CONFIG_TOML}[policy]\nunmatched = "allow"'
    assert not is_restriction(config_toml, config_toml.replace('write = { rule = "two" }', ""))


@pytest.mark.parametrize(
    ("is_root_named", "tool", "path", "expected"),
    [
        (False, "write_file", "gate.toml", "deny"),
        (False, "write_file", "x/../etc/gate.toml", "deny"),
        (False, "read_file", "node/identity.json", "deny"),
        (False, "write_file", "etc/other.toml", "allow"),
        (False, "move_file", "node/..", "allow"),
        (True, "write_file", "link", "deny"),
        (True, "move_file", "../etc", "deny"),
        (True, "write_file", "other.toml", "allow"),
    ],
)
def test_relative_path_is_resolved_against_each_possible_root(
    tmp_path, monkeypatch, is_root_named, tool, path, expected
):
    for name in ("cwd", "etc", "node", "files"):
        (tmp_path / name).mkdir()
    for name in ("etc/gate.toml", "node/identity.json", "node/head.json"):
        (tmp_path / name).touch()
    config_path = tmp_path / "etc" / "gate.toml"
    (tmp_path / "files" / "link").symlink_to(config_path)
    monkeypatch.chdir(tmp_path / "cwd")
    policy = read_proxy_config(f'council = "{"0" * 64}"\n[tools]\n{tool} = "allow"', "").policy
    argv = ["server", f"--root={tmp_path / 'files'}"] if is_root_named else ["server"]
    builder = ProxyCallBuilder(argv, tmp_path / "node", config_path, policy.is_shell_tool)
    assert evaluate_call(policy, builder.build_call(tool, {"path": path})).name == expected
