import pytest

from vera import limits
from vera.text.escaping import escape_untrusted, quote_untrusted
from vera.text.formatting import format_count, format_timestamp


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("café <<x>>", "café <<x>>"),
        ("é\nb\x1b", r"é\nb\u001b"),
        ("\u202e\u3164", r"\u202e\u3164"),
        ("\U000e0041", r"\udb40\udc41"),
        ("<<<x>>>", r"\u003c\u003c\u003cx\u003e\u003e\u003e"),
    ],
)
def test_only_unsafe_characters_are_escaped(text, expected):
    assert escape_untrusted(text) == expected


def test_quotation_escapes_quotes():
    assert quote_untrusted('a"\\') == r'"a\"\\"'


def test_quotation_is_truncated_only_over_limit():
    text = "x" * limits.MAX_QUOTED_CHARS
    assert quote_untrusted(text) == f'"{text}"'
    assert quote_untrusted(text + "x") == f'"{text}"...'


@pytest.mark.parametrize(
    ("timestamp_ms", "expected"), [(-1, "1970-01-01T00:00:00Z"), (2**63, "9999-12-31T23:59:59Z")]
)
def test_out_of_range_timestamp_is_clamped(timestamp_ms, expected):
    assert format_timestamp(timestamp_ms) == expected


@pytest.mark.parametrize(
    ("count", "expected"), [(0, "0 lines"), (1, "1 line"), (2000, "2,000 lines")]
)
def test_count_is_pluralized(count, expected):
    assert format_count(count, "line") == expected
