"""The URL and the headers of a remote server, and the redaction of its credentials."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from urllib.parse import parse_qsl, urlsplit

from vera import InputError, limits
from vera.text.escaping import quote_untrusted
from vera.wire.canonical import Json
from vera.wire.url import is_loopback

_HEADER_NAME_PATTERN = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_VARIABLE_NAME_PATTERN = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_CREDENTIAL_NAME_PATTERN = re.compile(r"(key|token|secret|password|auth|authorization|cookie)$")
_RESERVED_HEADER_PATTERN = re.compile(
    r"accept|connection|content-.*|host|last-event-id|mcp-.*|transfer-encoding"
)
_CREDENTIAL_HINT = "pass it with --bearer-env or --header-env"


@dataclass(frozen=True)
class RemoteServer:
    url: str
    public_headers: Mapping[str, str]
    secret_headers: Mapping[str, str] = field(repr=False)

    def describe_upstream(self) -> dict[str, Json]:
        """Return the server's identity. Its digest is signed, so these fields are fixed."""
        if self.public_headers:
            return {"url": self.url, "headers": dict(self.public_headers)}
        return {"url": self.url}

    def redact_secrets(self, payload: bytes) -> bytes:
        """Remove the credentials from `payload`, since a server may echo a request's headers."""
        for pattern in self._secret_patterns:
            payload = pattern.sub(b"[redacted]", payload)
        return payload

    @cached_property
    def _secret_patterns(self) -> list[re.Pattern[bytes]]:
        values = set(self.secret_headers.values())
        # In `Bearer TOKEN`, the token may appear without its scheme.
        values |= {value.rpartition(" ")[2] for value in values}
        return [
            re.compile("".join(map(_build_character_regex, value)).encode())
            for value in sorted(values, key=len, reverse=True)
            if len(value) >= limits.MIN_REDACTED_SECRET_CHARS
        ]


def _build_character_regex(character: str) -> str:
    """Match `character` as it is, or as it is escaped in a URL, in JSON or in nested JSON."""
    if character.isalnum():
        return character
    code = f"(?i:{ord(character):02x})"
    return rf"(?:\\{{0,3}}{re.escape(character)}|\\{{1,2}}u00{code}|%{code})"


def parse_remote_server(
    url: str,
    headers: Sequence[str],
    header_variables: Sequence[str],
    bearer_variable: str | None,
    environment: Mapping[str, str],
) -> RemoteServer:
    """`headers` holds `NAME=VALUE` items, and `header_variables` holds `NAME=VARIABLE` items."""
    public_headers: dict[str, str] = {}
    secret_headers: dict[str, str] = {}
    if bearer_variable is not None:
        token = _read_variable(environment, bearer_variable, "--bearer-env")
        secret_headers["authorization"] = f"Bearer {token}"
    for item in header_variables:
        name, variable = _split_header(item, "--header-env", secret_headers)
        secret_headers[name] = _read_variable(environment, variable, "--header-env")
    for item in headers:
        name, value = _split_header(item, "--header", secret_headers | public_headers)
        if _CREDENTIAL_NAME_PATTERN.search(name):
            message = f"voters see --header, and {name} looks like a credential"
            raise InputError(message, _CREDENTIAL_HINT)
        if not (value.isascii() and value.isprintable()):
            raise InputError(f"the value of the header {name} is not printable ASCII")
        public_headers[name] = value
    _check_url(url, has_secrets=bool(secret_headers))
    return RemoteServer(url, public_headers, secret_headers)


def _split_header(item: str, option: str, earlier_headers: Mapping[str, str]) -> tuple[str, str]:
    name, separator, value = item.partition("=")
    # No message repeats `item`, which may be a credential that was passed by mistake.
    if not separator or not _HEADER_NAME_PATTERN.fullmatch(name):
        raise InputError(f"{option} must start with a header's name and =", kind="usage")
    name = name.lower()
    if _RESERVED_HEADER_PATTERN.fullmatch(name):
        raise InputError(f"{option} cannot set {name}, which the gate sets itself", kind="usage")
    if name in earlier_headers:
        raise InputError(f"the header {name} is given twice", kind="usage")
    return name, value


def _read_variable(environment: Mapping[str, str], variable: str, option: str) -> str:
    value = environment.get(variable, "").strip()
    if not value:
        is_name = _VARIABLE_NAME_PATTERN.fullmatch(variable) and variable.isupper()
        subject = variable if is_name else "that it names"
        message = f"{option}: the environment variable {subject} is not set"
        raise InputError(message, "give the variable's name, not its value")
    if not (value.isascii() and value.isprintable()):
        raise InputError(f"{option}: the value of {variable} is not printable ASCII")
    return value


def _check_url(url: str, *, has_secrets: bool) -> None:
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or not (url.isascii() and url.isprintable()) or " " in url or "#" in url:
        raise InputError("--upstream must be an http:// or https:// URL in ASCII, without a #")
    if "@" in parts.netloc:
        raise InputError("voters see the --upstream URL, and it has a login", _CREDENTIAL_HINT)
    for name, _ in parse_qsl(parts.query):
        if _CREDENTIAL_NAME_PATTERN.search(name.lower()):
            problem = f"its parameter {quote_untrusted(name)} looks like a credential"
            raise InputError(f"voters see the --upstream URL, and {problem}", _CREDENTIAL_HINT)
    if has_secrets and parts.scheme == "http" and not is_loopback(parts.hostname or ""):
        host = quote_untrusted(parts.hostname)
        raise InputError(f"the credentials would reach {host} unencrypted", "use an https:// URL")
