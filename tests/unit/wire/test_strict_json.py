import re

import pytest

from vera import InputError
from vera.wire.canonical import encode_canonical
from vera.wire.strict_json import parse_strict_json, validate_json


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ('{"a": [1, 9007199254740993]}', "at $.a[1]: the number 9007199254740993 would change"),
        ('{"a b": 1e400}', 'at $["a b"]: the number 1E+400 would change'),
        ("1e-400", "would change"),
        ("0.1000000000000000001", "would change"),
        ("1e99999999999999999999", "out of range"),
        ("9" * 5000, "would change"),
        ('{"a": NaN}', "at $.a: NaN is not a JSON number"),
        ('{"x": {"a": 1, "a": 1}}', 'at $.x: the key "a" appears twice'),
        ('["\\ud800"]', "at $[0]: the text is not valid Unicode"),
        ('{"a": 1,}', "line 1, column"),
        (" \n", "is empty"),
        ("[" * 100_000, "nested more than"),
        (b'"caf\xe9"', "not UTF-8"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_ambiguous_json_is_rejected_with_its_path(text, expected_message):
    with pytest.raises(InputError, match=re.escape(expected_message)):
        parse_strict_json(text, "the file")


def test_exactly_representable_numbers_are_accepted():
    text = "[1e16, 10000000000000000, 1.0, -0, 0.1, 9007199254740992]"
    expected = b"[10000000000000000,10000000000000000,1,0,0.1,9007199254740992]"
    assert encode_canonical(parse_strict_json(text, "the file")) == expected


@pytest.mark.parametrize(
    "value",
    [{1: 2}, {1, 2}, b"x", float("inf"), 2**53 + 1, pytest.param(10**400, id="10**400")],
)
def test_non_json_python_value_is_rejected(value):
    with pytest.raises(InputError, match=r"at \$\[0\]"):
        validate_json([value], "the body")
