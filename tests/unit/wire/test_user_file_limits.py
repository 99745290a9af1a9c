"""Files that would cost far more to parse than to read are rejected before they are parsed."""

import pytest

from vera import InputError, limits, verify_attestation
from vera.wire.config_reader import ConfigValue
from vera.wire.strict_json import parse_strict_json, validate_json


def test_toml_at_size_limit_is_accepted():
    assert ConfigValue.from_toml("#" * limits.MAX_TOML_CHARS, "ops.toml").value == {}


def test_toml_over_size_limit_is_rejected():
    with pytest.raises(InputError, match=r"ops\.toml has 1,048,577 characters"):
        ConfigValue.from_toml("#" * (limits.MAX_TOML_CHARS + 1), "ops.toml")


def test_attestation_of_empty_objects_is_rejected():
    verification = verify_attestation(b"[" + b"{}," * 5_000_000 + b"{}]", "0" * 64)
    assert verification.reason == "malformed"
    assert "more than 1,000,000 values" in verification.detail


def test_value_limit_ignores_string_content(monkeypatch):
    monkeypatch.setattr(limits, "MAX_JSON_VALUES", 3)
    assert parse_strict_json('[1, 2, "[{,\\",,"]', "the file") == [1, 2, '[{,",,']
    with pytest.raises(InputError, match="more than 3 values"):
        parse_strict_json("[1, 2, 3, 4]", "the file")


def test_value_limit_applies_to_parsed_data():
    with pytest.raises(InputError, match="more than 1,000,000 values"):
        validate_json([{}] * 5_000_000, "the attestation")
