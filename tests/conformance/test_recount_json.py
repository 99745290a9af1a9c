"""vera-recount's JSON parser: encodings, ambiguous text and size limits."""

import json

import pytest

from support.attestation_builders import (
    APPROVAL,
    COUNCIL_ID,
    NOW_MS,
    build_attestation,
    recount_attestation,
)
from support.trail_builders import STANDING, recount_trail
from vera_recount import recount


def recount_content(content, **options):
    return recount(content, COUNCIL_ID, at=NOW_MS, **options)


def count_structural_characters(value):
    """Return how many of `[`, `{` and `,` the JSON of `value` has outside its strings."""
    if not isinstance(value, dict | list):
        return 0
    children = value.values() if isinstance(value, dict) else value
    return max(1, len(children)) + sum(map(count_structural_characters, children))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_equivalent_json_verifies_in_any_unicode_encoding(encoding):
    content = json.dumps(APPROVAL).replace('"v": 1', '"v": 1.0').encode(encoding)
    action = '{"deploy": 20e-1}'.encode(encoding)
    assert recount_content(content, action=action)["approved"]


@pytest.mark.parametrize(
    "action_json",
    [
        pytest.param(b"", id="missing_value"),
        pytest.param(b"\xff", id="invalid_utf8"),
        pytest.param(b"NaN", id="nan"),
        pytest.param(b"1e400", id="overflow"),
        pytest.param(b"1e-400", id="underflow"),
        pytest.param(b"9007199254740993", id="inexact_integer"),
        pytest.param(b'"\\ud800"', id="lone_surrogate"),
        pytest.param(b'{"a": 1, "a": 1}', id="duplicate_key"),
        pytest.param(b"[" * 63 + b"]" * 63, id="above_depth_limit"),
        pytest.param(b"[" * 100_000, id="above_recursion_limit"),
    ],
)
def test_ambiguous_json_is_malformed(action_json):
    template = json.dumps(APPROVAL | {"action": "PLACEHOLDER"}).encode()
    content = template.replace(b'"PLACEHOLDER"', action_json)
    assert recount_content(content)["reason"] == "malformed"


@pytest.mark.parametrize(
    "encoding",
    [
        "utf-16",
        pytest.param("utf-8", marks=pytest.mark.slow),
        pytest.param("utf-32-be", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize(
    ("character_count", "expected_reason"),
    [pytest.param(1_000_000, "bad_action", marks=pytest.mark.slow), (1_000_001, "malformed")],
)
def test_structural_limit_is_exact(encoding, character_count, expected_reason):
    # The seal excludes `action`. In UTF-16 and UTF-32, U+2C22 has the bytes of `"` and `,`.
    action = ["\\", "[{,", '"[{,', '\\"[{,', "\u2c22", {}, []]
    padding_count = character_count - count_structural_characters(APPROVAL | {"action": action})
    attestation = APPROVAL | {"action": action + [""] * padding_count}
    content = json.dumps(attestation, ensure_ascii=False).encode(encoding)
    assert recount_content(content)["reason"] == expected_reason


def test_structural_limit_excludes_string_content():
    assert recount_attestation(build_attestation(value='"' + "[{," * 400_000))["approved"]


@pytest.mark.parametrize(
    ("item_count", "expected_reason"),
    [pytest.param(990_000, "bad_seal", marks=pytest.mark.slow), (1_000_000, "malformed")],
)
def test_structural_limit_applies_to_trails(item_count, expected_reason):
    trail = STANDING.build_trail() | {"arguments": [None] * item_count}
    assert recount_trail(trail)["reason"] == expected_reason


@pytest.mark.parametrize(
    "fragment", [b"{},", b"[],", b"0,", b"[", b'{"":', b'"",', b'"\\\\",', b'"']
)
def test_oversized_input_is_rejected_before_parsing(fragment, monkeypatch):
    content = b'{"ballots":[' + fragment * (15_000_000 // len(fragment)) + b"{}]}"
    with monkeypatch.context() as patch:
        patch.setattr(json, "loads", lambda *_, **__: pytest.fail("json.loads was called"))
        report = recount_content(content)
    assert report["reason"] == "malformed"
