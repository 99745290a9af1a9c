import pytest

from vera import InputError
from vera.wire.url import normalize_relay_url, validate_token


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        (" HTTP://Relay.Example:80/ ", "http://relay.example"),
        ("https://relay.example:80/prefix/", "https://relay.example:80/prefix"),
        ("http://[::1]:8787", "http://[::1]:8787"),
        ("https://é.example", "https://xn--9ca.example"),
    ],
)
def test_url_is_normalized(url, expected):
    assert normalize_relay_url(url) == expected


@pytest.mark.parametrize(
    "url",
    [
        "ftp://relay.example/#SECRET",
        "http://relay.example:port/#SECRET",
        "http://relay.example/a b#SECRET",
        "http://relay.example/#SECRET",
        "http://user:SECRET@relay.example",
    ],
)
def test_invalid_url_error_omits_secret(url):
    with pytest.raises(InputError) as error_info:
        normalize_relay_url(url)
    assert "SECRET" not in error_info.value.message


def test_printable_ascii_token_is_accepted():
    assert validate_token("abc-123") == "abc-123"


@pytest.mark.parametrize("token", ["", "a\nb", "é"])
def test_token_invalid_in_header_is_rejected(token):
    with pytest.raises(InputError):
        validate_token(token)
