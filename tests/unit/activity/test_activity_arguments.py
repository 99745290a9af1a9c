import json

import orjson
import pytest

from vera import limits
from vera.activity.arguments import redact_arguments

SECRET = "Zq8Xw3Lp5Vn7Rt2Ky9Bd4Hs6Jm1Fc0GaEu"
TOKEN = f"ghp_{SECRET}"


@pytest.mark.parametrize(
    "arguments",
    [
        {"command": f"stub --header 'Authorization: Bearer {SECRET}'"},
        {"command": f"stub postgres://app:{SECRET}@db.example.com/shop"},
        {"argv": ["stub", "--token", SECRET]},
        {"headers": {"api_key": SECRET}},
        {"api_key": [SECRET]},
        {"db_password": f"two words {SECRET}"},
        {TOKEN: 1},
        {"content": " " * (limits.MAX_ACTIVITY_STRING_CHARS - 20) + TOKEN},
    ],
)
def test_credential_is_masked(arguments):
    redacted, _ = redact_arguments(arguments)
    assert SECRET[:6] not in json.dumps(redacted)
    assert "••" in json.dumps(redacted, ensure_ascii=False)


def test_ordinary_arguments_are_unchanged():
    arguments = {"command": f"git show {'a1' * 20}", "options": [1, 2.5, None, {"all": True}]}
    assert redact_arguments(arguments) == (arguments, False)


def test_large_values_do_not_displace_a_path():
    arguments = {f"content{index}": "x" * 10**6 for index in range(9)} | {"path": "/etc/hosts"}
    redacted, is_truncated = redact_arguments(arguments)
    assert is_truncated
    assert redacted["path"] == "/etc/hosts"
    assert len(orjson.dumps(redacted)) < 1.1 * limits.MAX_ACTIVITY_ARGUMENT_CHARS


@pytest.mark.parametrize(
    "value",
    [
        list(range(10**5)),
        json.loads("[" * 300 + "]" * 300),
        1 << 20_000,
        dict.fromkeys("a" * 9, b""),
    ],
    ids=["long", "deep", "huge_integer", "not_json"],
)
def test_value_past_a_limit_is_truncated(value):
    redacted, is_truncated = redact_arguments({"value": value})
    assert is_truncated
    assert len(orjson.dumps(redacted)) < limits.MAX_ACTIVITY_ARGUMENT_CHARS


def test_values_that_json_cannot_carry_become_text():
    redacted, _ = redact_arguments({"a": "\ud83d", "b": 2**70, "c": float("nan")})
    assert orjson.loads(orjson.dumps(redacted)) == {"a": "?", "b": str(2**70), "c": "nan"}
