"""Normalization and validation of relay URLs."""

import pytest

from vera import InputError
from vera.wire.url import normalize_relay_url


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        (" HTTPS://Relay.Example:443/a/ ", "https://relay.example/a"),
        ("http://[::1]:8787", "http://[::1]:8787"),
    ],
)
def test_valid_url_is_normalized(url, expected):
    assert normalize_relay_url(url) == expected


@pytest.mark.parametrize(
    "url", ["relay.example", "file:///x", "http://", "http://a:b", "http://u:pw@a", "http://a b"]
)
def test_invalid_url_is_rejected_without_quoting_password(url):
    with pytest.raises(InputError) as raised:
        normalize_relay_url(url)
    assert "pw" not in raised.value.message
