"""The keys of a gate's configuration that only the MCP proxy reads."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
lazy from fnmatch import fnmatchcase
lazy from urllib.parse import unquote

from vera import limits
from vera.council.charter import AMEND
from vera.wire.canonical import Json
from vera.wire.config_reader import ConfigValue
from vera.wire.validators import is_digest

ALLOW = "allow"

_SERVER_REQUEST_KINDS = ("roots", "sampling", "elicitation")
_ORIGIN_REGEX = r"[a-z][a-z0-9+.-]*://[^/\s]+"
# A parent segment, or a control character, which URL parsers drop and which could so hide one.
_TRAVERSAL_REGEX = r"(?:^|[/\\:=])\.\.(?:$|[/\\?#; ])|[\x00-\x1f]"


class NamePatterns:
    """Names or URIs, in which `*` matches any text."""

    def __init__(self, patterns: Iterable[str] = ()) -> None:
        self._names = frozenset(patterns)
        # `?` and `[` are ordinary characters in a URI.
        self._globs = [re.sub(r"[?\[]", r"[\g<0>]", name) for name in self._names if "*" in name]

    def __bool__(self) -> bool:
        return bool(self._names)

    def matches_name(self, name: str) -> bool:
        """No pattern but `*` matches a name with `..`, which could leave the pattern's prefix."""
        if name in self._names or "*" in self._names:
            return True
        if not any(fnmatchcase(name, glob) for glob in self._globs):
            return False
        # A server may decode the name twice.
        return re.search(_TRAVERSAL_REGEX, unquote(unquote(name))) is None


ALL_NAMES = NamePatterns(["*"])


@dataclass(frozen=True)
class ToolPin:
    digest: str  # Of the definition that a person confirmed.
    council_rule: str  # Approves the tool's calls while its definition differs.


@dataclass(frozen=True)
class ProxySettings:
    resources: NamePatterns = field(default_factory=NamePatterns)
    prompts: NamePatterns = field(default_factory=NamePatterns)
    pins: Mapping[str, ToolPin] = field(default_factory=dict)
    server_requests: frozenset[str] = frozenset()
    allows_guarded_input: bool = False
    per_session: bool = False
    origins: frozenset[str] = frozenset()
    max_definition_seconds: float = 1
    shutdown_seconds: float = 300


PROXY_DEFAULTS: dict[str, Json] = {
    "resources": {},
    "prompts": {},
    "pins": {},
    "server_requests": {},
    "per_session": ProxySettings.per_session,
    "origins": [],
    "max_definition_seconds": ProxySettings.max_definition_seconds,
    "shutdown_seconds": ProxySettings.shutdown_seconds,
}


def read_proxy_settings(fields: Mapping[str, ConfigValue]) -> ProxySettings:
    """`fields` has each key of `PROXY_DEFAULTS`."""
    requests = fields["server_requests"].read_table(
        during_guarded_calls=False, **dict.fromkeys(_SERVER_REQUEST_KINDS, "deny")
    )
    return ProxySettings(
        resources=_read_patterns(fields["resources"]),
        prompts=_read_patterns(fields["prompts"]),
        pins={name: _read_pin(entry) for name, entry in fields["pins"].read_entries().items()},
        server_requests=frozenset(
            kind
            for kind in _SERVER_REQUEST_KINDS
            if requests[kind].read_choice([ALLOW, "deny"]) == ALLOW
        ),
        allows_guarded_input=requests["during_guarded_calls"].read_boolean(),
        per_session=fields["per_session"].read_boolean(),
        origins=frozenset(map(_read_origin, fields["origins"].read_items())),
        max_definition_seconds=read_seconds(fields["max_definition_seconds"], minimum=0),
        shutdown_seconds=read_seconds(fields["shutdown_seconds"], minimum=0),
    )


def read_seconds(entry: ConfigValue, minimum: float) -> float:
    seconds = entry.read_number()
    if not minimum <= seconds <= limits.MAX_GATE_SECONDS:
        entry.raise_invalid(
            f"it must be from {minimum} to {limits.MAX_GATE_SECONDS:,} seconds, not {seconds:g}"
        )
    return seconds


def _read_patterns(table: ConfigValue) -> NamePatterns:
    entries = table.read_entries()
    for entry in entries.values():
        entry.read_choice([ALLOW])
    return NamePatterns(entries)


def _read_pin(entry: ConfigValue) -> ToolPin:
    fields = entry.read_table("sha256", "rule")
    pin = ToolPin(fields["sha256"].read_text(), fields["rule"].read_text())
    if not is_digest(pin.digest):
        fields["sha256"].raise_invalid("it must have 64 lowercase hex digits")
    if pin.council_rule == AMEND:
        fields["rule"].raise_invalid(f"the rule {AMEND} is reserved for amendments")
    return pin


def _read_origin(entry: ConfigValue) -> str:
    origin = entry.read_text().lower()
    if not re.fullmatch(_ORIGIN_REGEX, origin):
        entry.raise_invalid("an origin is SCHEME://HOST or SCHEME://HOST:PORT, without a path")
    return origin
