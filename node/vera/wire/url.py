"""Normalizes relay URLs and validates bearer tokens."""

import ipaddress
from urllib.parse import urlsplit

from vera.errors import InputError
from vera.text.escaping import quote_untrusted

_DEFAULT_PORTS = {"http": 80, "https": 443}


def normalize_relay_url(url: str) -> str:
    """Return the scheme, host, non-default port and path of `url`, without a trailing slash."""
    try:
        parts = urlsplit(url.strip())
        host = (parts.hostname or "").encode("idna").decode()
        port = parts.port
    except ValueError:
        raise _build_invalid_url_error(url) from None
    path = parts.path.rstrip("/")
    if parts.scheme not in _DEFAULT_PORTS or not host or not _is_visible_ascii(host + path):
        raise _build_invalid_url_error(url)
    if parts.username is not None or parts.query or parts.fragment:
        raise InputError(
            f"{_quote_without_secrets(url)} has a login, a query or a fragment",
            "give the plain URL",
        )
    is_ipv6 = ":" in host
    authority = f"[{host}]" if is_ipv6 else host
    if port is not None and port != _DEFAULT_PORTS[parts.scheme]:
        authority += f":{port}"
    return f"{parts.scheme}://{authority}{path}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def validate_token(token: str) -> str:
    """Return `token`, or raise `InputError` if it cannot be sent in an HTTP header."""
    if not (token and token.isascii() and token.isprintable()):
        raise InputError("the token is empty, or has characters that are not printable ASCII")
    return token


def _is_visible_ascii(text: str) -> bool:
    return text.isascii() and text.isprintable() and " " not in text


def _quote_without_secrets(url: str) -> str:
    """Omit the fragment and the login, which may contain an invite secret or a password."""
    without_fragment, _, _ = url.partition("#")
    _, _, without_login = without_fragment.rpartition("@")
    return quote_untrusted(without_login)


def _build_invalid_url_error(url: str) -> InputError:
    return InputError(
        f"{_quote_without_secrets(url)} is not a relay's URL", "it looks like http://127.0.0.1:8787"
    )
