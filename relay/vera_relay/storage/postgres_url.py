"""Translates a libpq connection URL for asyncpg. See `docs/operating.md`, Connection parameters.

asyncpg sends each unrecognized parameter to the server as a setting, reads `+` as a space,
and lets the URL's authority override its query. libpq does none of these.
"""

import re
import socket
import ssl
from dataclasses import dataclass, field
from urllib.parse import quote, unquote, urlencode

from vera import limits
from vera.errors import InputError

SocketOption = tuple[int, int, int]  # The arguments of `setsockopt`.

_URL_PATTERN = re.compile(
    r"postgres(?:ql)?://(?:(?P<user>[^@/:]*)(?::(?P<password>[^@/]*))?@)?"
    r"(?P<servers>[^/?]*)(?:/(?P<dbname>[^?]*))?(?:\?(?P<query>.*))?"
)
_SERVER_PATTERN = re.compile(r"(?:\[(?P<ipv6>[^\]]+)\]|(?P<name>[^:\[\]]*))(?::(?P<port>[0-9]*))?")
_INTEGER_PATTERN = re.compile(r"\s*[-+]?[0-9]{1,9}\s*")

# Each parameter's possible `socket` constants. libpq ignores an option that the platform lacks.
_TCP_OPTIONS = {
    "keepalives_idle": ("TCP_KEEPIDLE", "TCP_KEEPALIVE"),
    "keepalives_interval": ("TCP_KEEPINTVL",),
    "keepalives_count": ("TCP_KEEPCNT",),
    "tcp_user_timeout": ("TCP_USER_TIMEOUT",),
}
# asyncpg does not implement these. Each maps to the values that its fixed behaviour satisfies.
_SUPPORTED_VALUES = {
    "gssencmode": ("disable", "prefer"),
    "gssdelegation": ("0",),
    "sslcertmode": ("allow",),
    "sslcompression": ("0", "1"),  # no current server compresses
    "sslsni": ("1",),
    "replication": ("0", "false", "no", "off"),
    "min_protocol_version": ("3.0",),
    "max_protocol_version": ("3.0", "3.2", "latest"),
    "require_auth": (),
    "requirepeer": (),
    "sslcrldir": (),
}


@dataclass(frozen=True)
class Server:
    """A server's address. A field that is None uses the environment variable or the default."""

    host: str | None
    port: int | None


@dataclass(frozen=True)
class ConnectionOptions:
    servers: list[Server]  # They are tried in order.
    dsn: str = field(repr=False)  # The parameters that asyncpg interprets as libpq does.
    timeout_seconds: int | None  # It applies to each server separately.
    socket_options: list[SocketOption]
    shuffle_servers: bool
    use_default_ssl_context: bool

    @property
    def host_names(self) -> str:
        return ", ".join(server.host or "this machine" for server in self.servers)


def parse_connection_url(url: str) -> ConnectionOptions:
    parameters = _split_url(url)
    servers = _pop_servers(parameters)
    for name, supported_values in _SUPPORTED_VALUES.items():
        _pop_choice(parameters, name, supported_values)
    timeout_seconds = _pop_integer(parameters, "connect_timeout", limits.MAX_CONNECT_SECONDS)
    socket_options = _pop_socket_options(parameters)
    load_balancing = _pop_choice(parameters, "load_balance_hosts", ("disable", "random"))
    use_default_ssl_context = _resolve_tls_parameters(parameters)
    parameters.pop("client_encoding", None)  # asyncpg needs UTF-8, and vera prints no query result
    fallback_name = parameters.pop("fallback_application_name", None)
    if fallback_name:
        parameters.setdefault("application_name", fallback_name)
    return ConnectionOptions(
        servers=servers,
        dsn=f"postgresql://?{urlencode(parameters, quote_via=quote)}",
        timeout_seconds=timeout_seconds if timeout_seconds > 0 else None,
        socket_options=socket_options,
        shuffle_servers=load_balancing == "random",
        use_default_ssl_context=use_default_ssl_context,
    )


def _split_url(url: str) -> dict[str, str]:
    """Return every part of `url` as a named parameter, without those that are empty."""
    match = _URL_PATTERN.fullmatch(url)
    if match is None:
        raise InputError("a database is given as postgresql://USER@HOST/NAME")
    parameters = {name: unquote(match[name] or "") for name in ("user", "password", "dbname")}
    hosts = []
    ports = []
    for text in match["servers"].split(","):
        server = _SERVER_PATTERN.fullmatch(text)
        if server is None:
            raise _build_malformed_url_error("a host or port is invalid")
        hosts.append(unquote(server["ipv6"] or server["name"]))
        ports.append(server["port"] or "")
    parameters["host"] = ",".join(hosts)
    parameters["port"] = ",".join(ports)
    for pair in filter(None, (match["query"] or "").split("&")):
        name, separator, value = pair.partition("=")
        if not separator:
            raise _build_malformed_url_error("a query parameter has no `=`")
        parameters[unquote(name)] = unquote(value)
    return {name: value for name, value in parameters.items() if value}


def _pop_servers(parameters: dict[str, str]) -> list[Server]:
    host_names = parameters.pop("host", "")
    hosts = parameters.pop("hostaddr", host_names).split(",")
    ports = parameters.pop("port", "").split(",")
    if len(ports) == 1:
        ports *= len(hosts)
    if len(ports) != len(hosts):
        raise _build_malformed_url_error(f"it has {len(ports)} ports for {len(hosts)} hosts")
    servers = []
    for host, port in zip(hosts, ports, strict=True):
        if port and not (_INTEGER_PATTERN.fullmatch(port) and 0 < int(port) < 65536):
            raise _build_malformed_url_error("a port is not between 1 and 65535")
        servers.append(Server(host or None, int(port) if port else None))
    return servers


def _pop_socket_options(parameters: dict[str, str]) -> list[SocketOption]:
    use_keepalives = _pop_integer(parameters, "keepalives", 1) != 0
    options = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, int(use_keepalives))]
    for name, constant_names in _TCP_OPTIONS.items():
        value = _pop_integer(parameters, name, 0)  # 0 keeps the system's default
        constants = [getattr(socket, key) for key in constant_names if hasattr(socket, key)]
        if value > 0 and constants:
            options.append((socket.IPPROTO_TCP, constants[0], value))
    return options


def _resolve_tls_parameters(parameters: dict[str, str]) -> bool:
    """Translate the TLS `parameters` for asyncpg. Return whether to use the default SSL context."""
    if _pop_choice(parameters, "ssl", ("true",)):
        parameters.setdefault("sslmode", "require")
    if _pop_choice(parameters, "requiressl", ("0", "1")) == "1":
        parameters.setdefault("sslmode", "require")
    if _pop_choice(parameters, "channel_binding", ("disable", "prefer", "require")) == "require":
        if parameters.get("sslmode") == "disable":
            raise InputError("the database URL has channel_binding=require with sslmode=disable")
        # asyncpg has no SCRAM-SHA-256-PLUS. A verified certificate also rules out a man in the
        # middle, whereas ignoring the parameter would not.
        parameters["sslmode"] = "verify-full"
        parameters.setdefault("sslrootcert", "system")
    if parameters.get("sslrootcert") != "system":
        return False
    if parameters.setdefault("sslmode", "verify-full") != "verify-full":
        raise InputError("the database URL has sslrootcert=system, which needs sslmode=verify-full")
    # A CA file is preferred, because asyncpg ignores `sslcert` and related parameters if it is
    # given an SSL context.
    if bundle_path := ssl.get_default_verify_paths().cafile:
        parameters["sslrootcert"] = bundle_path
        return False
    return True


def _pop_choice(parameters: dict[str, str], name: str, choices: tuple[str, ...]) -> str | None:
    value = parameters.pop(name, None)
    if value is not None and value not in choices:
        hint = f"use one of: {', '.join(choices)}" if choices else f"remove {name} from the URL"
        raise InputError(f"the database parameter {name}={value} is not supported", hint)
    return value


def _pop_integer(parameters: dict[str, str], name: str, default: int) -> int:
    value = parameters.pop(name, str(default))
    if not _INTEGER_PATTERN.fullmatch(value):
        raise InputError(f"the database parameter {name}={value} is not an integer")
    return int(value)


def _build_malformed_url_error(cause: str) -> InputError:
    # No value is quoted, because it may be part of a password that was not encoded.
    return InputError(f"the database's URL is malformed: {cause}", "percent-encode its password")
