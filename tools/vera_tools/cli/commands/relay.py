"""Commands that run a relay and move its storage."""

import sys
from typing import Annotated
lazy import asyncio

import typer

from vera import Node, limits
from vera.errors import InputError, VeraError
from vera.text.formatting import format_count
from vera.wire.quota import Quota
from vera.wire.url import normalize_relay_url, validate_token
from vera_relay.settings import OWN_LEASES, AccessMode, RelaySettings
from vera_tools.cli.context import CommandContext
from vera_tools.cli.declaration import create_app, register_command
from vera_tools.cli.options import (
    HostOption,
    PortOption,
    TrustedProxiesOption,
    make_flag,
    make_option,
)
from vera_tools.cli.output import configure_logging
from vera_tools.cli.tables import format_columns
lazy from vera_relay.http.runner import run_service
lazy from vera_relay.server import RelayInfo, serve_relay
lazy from vera_relay.storage import failover
lazy from vera_relay.storage.migration import move_from_database, move_to_database

_MAX_QUOTA_MIB = 2**32  # In bytes, this is still a safe integer in JSON.

app = create_app()


@register_command(app, "relay", "vera relay", "vera relay --open --port 9000")
def run_relay(
    context: CommandContext,
    *,
    host: HostOption = "127.0.0.1",
    port: PortOption = 8787,
    is_open: Annotated[bool, make_flag("--open", "Anyone reads and writes.")] = False,
    is_public: Annotated[bool, make_flag("--public", "Anyone reads, posters write.")] = False,
    is_private: Annotated[
        bool, make_flag("--private", "Members read, posters write. The default.")
    ] = False,
    public_url: Annotated[
        str | None, make_option("--public-url", "URL", "The URL at which others reach this relay.")
    ] = None,
    root_key: Annotated[
        str | None,
        make_option("--root", "KEY", "A root whose key is elsewhere. Default: the directory's."),
    ] = None,
    witnesses: Annotated[
        tuple[str, ...],
        make_option("--witness", "VKEY@URL", "Get cosignatures from this witness; repeatable."),
    ] = (),
    mirror_urls: Annotated[
        tuple[str, ...], make_option("--mirror", "URL", "Follow this relay too; repeatable.")
    ] = (),
    lease_relay: Annotated[
        str | None,
        make_option(
            "--lease-relay",
            "URL",
            f"The mirrored relay that decides leases, or `{OWN_LEASES}`. Default: the only one.",
        ),
    ] = None,
    accepted_urls: Annotated[
        tuple[str, ...],
        make_option("--accept", "URL", "Accept this mirrored relay's current key and history."),
    ] = (),
    database_url: Annotated[
        str | None,
        make_option(
            "--database", "URL", "Keep the log in this PostgreSQL database.", envvar="VERA_DATABASE"
        ),
    ] = None,
    auto_resume: Annotated[
        bool,
        make_flag("--auto-resume", "Resume after a failover, if replication was synchronous."),
    ] = False,
    trusted_proxies: TrustedProxiesOption = (),
    token: Annotated[
        str | None,
        make_option(
            "--token", "TOKEN", "Require this bearer token for every write.", envvar="VERA_TOKEN"
        ),
    ] = None,
    key_rate_limit: Annotated[
        int,
        make_option(
            "--rate-limit", "N", "Envelopes a second from one key; 0 turns both limits off.", min=0
        ),
    ] = limits.DEFAULT_KEY_ENVELOPES_PER_SECOND,
    address_rate_limit: Annotated[
        int | None,
        make_option(
            "--address-rate-limit",
            "N",
            "Envelopes a second from one address. "
            f"Default: {limits.DEFAULT_ADDRESS_ENVELOPES_PER_SECOND}.",
            min=0,
        ),
    ] = None,
    key_quota_mib: Annotated[
        int,
        make_option(
            "--attachment-quota",
            "MIB",
            "For one key's attachments; 0 refuses all.",
            min=0,
            max=_MAX_QUOTA_MIB,
        ),
    ] = limits.DEFAULT_KEY_QUOTA_BYTES // limits.MIB,
    total_quota_mib: Annotated[
        int,
        make_option(
            "--attachment-total-quota", "MIB", "For all attachments.", min=0, max=_MAX_QUOTA_MIB
        ),
    ] = limits.DEFAULT_TOTAL_QUOTA_BYTES // limits.MIB,
) -> None:
    """Run a relay until Ctrl+C.

    Its key and log are in relay/ under the directory. The access mode is stored with the relay, and
    only --private, --public or --open changes it.
    """
    access_mode = _select_access_mode(is_open=is_open, is_public=is_public, is_private=is_private)
    if len(witnesses) > limits.MAX_WITNESSES:
        raise InputError(
            f"a relay has at most {limits.MAX_WITNESSES} witnesses, "
            f"and --witness is given {len(witnesses)} times"
        )
    if auto_resume and database_url is None:
        raise InputError("--auto-resume needs --database", kind="usage")
    if address_rate_limit is None:
        address_rate_limit = limits.DEFAULT_ADDRESS_ENVELOPES_PER_SECOND if key_rate_limit else 0
    unique_mirror_urls = dict.fromkeys(normalize_relay_url(url) for url in mirror_urls)
    if lease_relay and lease_relay != OWN_LEASES:
        lease_relay = normalize_relay_url(lease_relay)
        if lease_relay not in unique_mirror_urls:
            raise InputError(f"--lease-relay must be `{OWN_LEASES}` or the URL of a --mirror")
    settings = RelaySettings(
        directory=context.resolve_directory(),
        host=host,
        port=port,
        chosen_mode=access_mode,
        public_url=normalize_relay_url(public_url) if public_url else None,
        root=root_key,
        witnesses=witnesses,
        mirrors=tuple(unique_mirror_urls),
        reset_mirrors=tuple(normalize_relay_url(url) for url in accepted_urls),
        lease_relay=lease_relay,
        token=None if token is None else validate_token(token),
        database=database_url,
        auto_resume=auto_resume,
        trusted_proxies=frozenset(trusted_proxies),
        key_rate=key_rate_limit,
        address_rate=address_rate_limit,
        attachment_quota=Quota(key_quota_mib * limits.MIB, total_quota_mib * limits.MIB),
    )
    configure_logging()
    run_service(
        lambda stop_event: serve_relay(settings, stop_event),
        lambda info: _report_startup(context, settings, info),
    )


def _select_access_mode(*, is_open: bool, is_public: bool, is_private: bool) -> AccessMode | None:
    """Return the mode whose flag is set, or None to keep the stored mode."""
    flags = {AccessMode.OPEN: is_open, AccessMode.PUBLIC: is_public, AccessMode.PRIVATE: is_private}
    modes = [mode for mode, is_set in flags.items() if is_set]
    if len(modes) > 1:
        raise InputError("choose one of --open, --public and --private", kind="usage")
    return modes[0] if modes else None


def _report_startup(context: CommandContext, settings: RelaySettings, info: RelayInfo) -> None:
    output = context.output
    url = settings.public_url or info.url
    if not info.is_joined:
        join_command = context.format_command(f"join --also --url {info.url}")
        output.print_warning(
            "this directory has joined another relay, so its node does not use this one",
            f"to use both, run `{join_command}`",
        )
    result = {
        "url": info.url,
        "public_url": settings.public_url,
        "key": info.key,
        "root": info.roots[0],
        "access": str(info.mode),
        "messages": info.message_count,
    }
    context.print_result(result, _format_startup(context, info, url))
    if info.mode is AccessMode.PRIVATE and not url.startswith("https:") and settings.is_exposed:
        output.print_warning(
            "without TLS, the network can read what members read", "see docs/relay.md"
        )
    # An invite is a secret, so it is printed only to an interactive terminal, never to a log.
    is_interactive = sys.stdout.isatty() and not output.as_json
    needs_invite = info.mode is not AccessMode.OPEN and info.member_count == 1
    if is_interactive and needs_invite and info.is_joined:
        _print_first_invite(context)


def _format_startup(context: CommandContext, info: RelayInfo, url: str) -> list[str]:
    rows = [("key", info.key)]
    rows += [("root", root) for root in info.roots]
    rows += [
        ("log", format_count(info.message_count, "message")),
        ("access", str(info.mode)),
        ("may read", "members" if info.mode is AccessMode.PRIVATE else "anyone"),
        ("may write", "anyone" if info.mode is AccessMode.OPEN else "posters"),
    ]
    if info.mode is AccessMode.OPEN:
        rows.append(("to join", f"vera join --url {url}"))
    else:
        rows.append(("to invite", context.format_command("invite")))
    return [f"Relay listening on {info.url}", *format_columns(rows)]


def _print_first_invite(context: CommandContext) -> None:
    with Node(context.directory) as node:
        if node.identity.is_locked or node.key not in node.trust.get_roots():
            return
        try:
            link = node.members.invite().link.text()
        except VeraError as error:
            context.output.print_warning(f"no first invite: {error.message}", error.hint)
            return
    typer.echo(
        "\nA first invite, for one agent within 24 hours. On this machine, add --dir DIRECTORY."
    )
    typer.echo(f'  vera join --url "{link}"')


@register_command(
    app,
    "move-relay",
    "vera move-relay --to-database postgresql://vera@db/vera",
    "vera move-relay --from-database postgresql://vera@db/vera",
)
def move_relay(
    context: CommandContext,
    *,
    target_url: Annotated[
        str | None,
        make_option("--to-database", "URL", "From this directory, into an empty database."),
    ] = None,
    source_url: Annotated[
        str | None,
        make_option("--from-database", "URL", "Into this directory. It closes the database."),
    ] = None,
) -> None:
    """Move a stopped relay's key and log to or from PostgreSQL.

    Nodes notice no change.
    """
    directory = context.resolve_directory()
    if target_url and source_url is None:
        line_count, root_hash = asyncio.run(move_to_database(directory, target_url))
        instruction = "Start the relay with --database."
    elif source_url and target_url is None:
        line_count, root_hash = asyncio.run(move_from_database(directory, source_url))
        instruction = "Start the relay without --database."
    else:
        raise InputError("give one of --to-database and --from-database", kind="usage")
    summary = f"Moved {format_count(line_count, 'line')}, root {root_hash.hex()[:16]}."
    result = {"size": line_count, "root": root_hash.hex()}
    context.print_result(result, [f"{summary} {instruction}"])


@register_command(
    app, "resume-relay", "vera resume-relay --database postgresql://vera@db/vera --size 1200"
)
def resume_relay(
    context: CommandContext,
    *,
    database_url: Annotated[
        str, make_option("--database", "URL", "The promoted database.", envvar="VERA_DATABASE")
    ],
    expected_size: Annotated[
        int, make_option("--size", "N", "The largest vera_log_envelopes of any process.", min=0)
    ],
) -> None:
    """Let a relay serve again after a failover of PostgreSQL.

    Stop the old primary first. The command refuses while the database has fewer lines than --size.
    """
    directory = context.resolve_directory()
    line_count = asyncio.run(failover.resume_relay(directory, database_url, expected_size))
    summary = f"Resumed with {format_count(line_count, 'line')}."
    context.print_result({"size": line_count}, [summary])
