import pytest

from vera import InputError
from vera.policy.config import GateConfig
from vera.policy.evaluation import evaluate_call
from vera.policy.model import Allow, Deny, RequireApproval, ToolCall

COUNCIL_ID = "0" * 64


def parse_config(tools="", settings=""):
    return GateConfig.from_toml(f'council = "{COUNCIL_ID}"\n{settings}\n[tools]\n{tools}')


@pytest.mark.parametrize(
    ("tool", "expected"),
    [("read", Allow("read")), ("write", RequireApproval("write", "deploy")), ("drop", Deny(None))],
)
def test_tools_table_becomes_policy(tool, expected):
    config = parse_config('read = "allow"\nwrite = { rule = "deploy" }')
    assert evaluate_call(config.policy, ToolCall(tool, {})) == expected


def test_empty_council_rule_denies_tool():
    config = GateConfig(COUNCIL_ID, {"write": ""})
    assert evaluate_call(config.policy, ToolCall("write", {})) == Deny("write")


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        ('a = "deny"', r"tools\.a: it must be"),
        ('a = { rules = "x" }', r'tools\.a: .*"rules"'),
        ('"read_*" = "allow"', r"no \*"),
        ('a = { rule = "amend" }', "amendments"),
        ("wait_seconds = 5", r"tools\.wait_seconds"),
        ('[callers]\nci = "abc"', "full key"),
        ('[resources]\n"x://y" = { rule = "r" }', "resources"),
    ],
)
def test_invalid_entry_is_reported_with_its_path(line, expected_message):
    with pytest.raises(InputError, match=expected_message):
        parse_config(line)


def test_duration_below_minimum_is_rejected():
    with pytest.raises(InputError, match=r"proposal_seconds: .* not 0\.5"):
        parse_config(settings="proposal_seconds = 0.5")


def test_duration_at_minimum_is_accepted():
    assert parse_config(settings="proposal_seconds = 1").proposal_seconds == 1


def test_abbreviated_council_id_is_rejected_in_file():
    with pytest.raises(InputError, match="full id"):
        GateConfig.from_toml('council = "3f2a91c0"\n[tools]')


def test_abbreviated_council_id_is_rejected_by_constructor():
    with pytest.raises(InputError, match="3f2a91c0"):
        GateConfig("3f2a91c0", {})
