"""`vera gate`: runs an MCP server's tools only with a council's approval."""

import logging
import os
from pathlib import Path
from typing import Annotated
lazy import asyncio

from vera import Node, limits
from vera.capability.caller_token import sign_caller_token
from vera.capability.records import COMMAND_UPSTREAM
from vera.directory.node_directory import resolve_directory
from vera.errors import InputError, Refused
from vera.policy.config import read_proxy_config
from vera.system.clock import get_time_ms
from vera.text.formatting import MAX_TIMESTAMP_MS, format_timestamp
from vera.wire.validators import compute_digest
from vera_tools.cli.context import CommandContext, describe_source
from vera_tools.cli.declaration import (
    add_group,
    create_app,
    register_command,
)
from vera_tools.cli.gate_config_commands import confirm_changes, create_config
from vera_tools.cli.gate_options import (
    DEFAULT_LISTEN_ADDRESS,
    BearerOption,
    ConfigFileOption,
    GateGroup,
    HeaderOption,
    SecretHeaderOption,
    ServerArgument,
    UpstreamOption,
    parse_target,
    require_target,
)
from vera_tools.cli.options import (
    make_duration_option,
    make_option,
)
from vera_tools.cli.output import configure_logging
from vera_tools.cli.sync_output import print_sync_warnings
from vera_tools.cli.tables import format_columns
lazy from vera import AsyncNode
lazy from vera.gate.service import Gate
lazy from vera_tools.gate.call_builder import ProxyCallBuilder
lazy from vera_tools.gate.confirmed_config import ConfirmedConfig
lazy from vera_tools.gate.gate_process import GateProcess
lazy from vera_tools.gate.listener import open_listener
lazy from vera_tools.gate.live_config import LiveConfig

app = create_app()
gate_app = add_group(
    app,
    "gate",
    "Run an MCP server's guarded tools only with a council's approval.",
    "vera gate init -- ./server",
    "vera gate --config gate.toml -- ./server",
    group_class=GateGroup,
)


@register_command(
    gate_app,
    "serve",
    "vera gate --config gate.toml -- npx @modelcontextprotocol/server-filesystem /srv",
    "vera gate --config gate.toml --listen 127.0.0.1:8790 -- ./server",
    "vera gate --config gate.toml --upstream https://mcp.example.com/mcp --bearer-env API_TOKEN",
)
def serve_gate(
    context: CommandContext,
    *,
    config_file: ConfigFileOption,
    listen_address: Annotated[
        str | None,
        make_option(
            "--listen",
            "[HOST:PORT]",
            "Serve the configured callers over HTTP instead of stdio. "
            f"Without a value: {DEFAULT_LISTEN_ADDRESS}.",
        ),
    ] = None,
    tls_certificate: Annotated[
        Path | None,
        make_option(
            "--tls-cert", "FILE", "The certificate for --listen.", exists=True, dir_okay=False
        ),
    ] = None,
    tls_key: Annotated[
        Path | None,
        make_option(
            "--tls-key", "FILE", "The certificate's private key.", exists=True, dir_okay=False
        ),
    ] = None,
    caller_directory: Annotated[
        str | None,
        make_option("--caller-dir", "DIRECTORY", "Over stdio, call with the key of this node."),
    ] = None,
    url: UpstreamOption = None,
    bearer_variable: BearerOption = None,
    header_variables: SecretHeaderOption = (),
    headers: HeaderOption = (),
    argv: ServerArgument = (),
) -> None:
    """Proxy an MCP server. This is what `vera gate` does without a subcommand."""
    target = require_target(parse_target(argv, url, headers, header_variables, bearer_variable))
    config_toml = context.read_text(config_file)
    node_directory = resolve_directory(context.directory)
    confirmed = None
    if os.path.isfile(config_file):  # A pipe cannot be read again.
        confirmed = ConfirmedConfig(node_directory, Path(config_file))
        if confirmed.is_file_untrusted():
            config_toml = confirmed.read_text() or config_toml
    config = read_proxy_config(config_toml, describe_source(config_file))
    if listen_address and not config.callers:
        hint = 'add [callers], with lines like ci = "KEY"'
        raise InputError(f"{config_file} lists no callers", hint)
    if listen_address and caller_directory:
        raise InputError("--caller-dir is for stdio, and conflicts with --listen", kind="usage")
    if (tls_certificate or tls_key) and not listen_address:
        raise InputError("--tls-cert and --tls-key need --listen", kind="usage")
    listener = open_listener(listen_address, tls_certificate, tls_key) if listen_address else None

    async_node = AsyncNode(context.directory, passphrase=context.read_passphrase)
    caller_key, caller_token = async_node.key, None
    if caller_directory:
        with Node(caller_directory) as caller:
            caller_key = caller.key
            signer = caller.identity.signer
            caller_token = sign_caller_token(signer, async_node.key, MAX_TIMESTAMP_MS)
    call_builder = ProxyCallBuilder(
        target.argv,
        node_directory,
        confirmed.config_path if confirmed else None,
        lambda tool: gate.config.policy.is_shell_tool(tool),
    )
    gate: Gate = async_node.blocking.open_gate(
        config, target.describe_upstream(), call_builder.build_call
    )
    if confirmed and not confirmed.is_file_untrusted():
        confirmed.write_text(config_toml)
    try:
        gate.check_setup()
    except Refused as error:
        message = f"guarded calls are denied for now: {error.message}"
        context.output.print_warning(message, error.hint)

    async def run_proxy() -> None:
        async with async_node:
            live_config = LiveConfig(gate, config_toml, confirmed)
            process = GateProcess(async_node, gate, live_config, target, listener)
            if listener is None:
                await process.serve_stdio(caller_key, caller_token)
                return
            result = {"url": listener.url, "gate": async_node.key, "bundle": gate.store.bundle}
            lines = format_columns(result.items())
            await process.serve_http(lambda: context.print_result(result, lines))

    configure_logging()
    logging.getLogger("vera.gate").setLevel(logging.INFO)
    with gate:
        asyncio.run(run_proxy())


@register_command(gate_app, "show", "vera gate show -- ./server", "vera gate show")
def show_gate(
    context: CommandContext,
    *,
    url: UpstreamOption = None,
    bearer_variable: BearerOption = None,
    header_variables: SecretHeaderOption = (),
    headers: HeaderOption = (),
    argv: ServerArgument = (),
) -> None:
    """Print the gate's key and bundle.

    The bundle identifies the server in the current directory, or without a server `vera run`.
    Credentials are not part of it, and are not read.
    """
    target = parse_target(argv, url, headers, (), None)
    upstream = target.describe_upstream() if target else COMMAND_UPSTREAM
    result = {"gate": context.get_node().key, "bundle": compute_digest(upstream)}
    context.print_result(result, format_columns(result.items()))


@register_command(gate_app, "token", "vera gate token --dir ./agent --gate KEY --expires 30d")
def create_token(
    context: CommandContext,
    *,
    gate: Annotated[str, make_option("--gate", "KEY", "The gate's key, or its name.")],
    lifetime_ms: Annotated[
        int, make_duration_option("--expires", "How long it lasts. Default: 24h.")
    ] = limits.DAY_MS,
) -> None:
    """Print the secret bearer token with which this key calls a gate."""
    node = context.get_node()
    expires_at = get_time_ms() + min(lifetime_ms, limits.MAX_PROPOSAL_LIFETIME_MS)
    signer = node.identity.signer
    # A gate whose key was rotated since the last sync would reject a token for its retired key.
    print_sync_warnings(context, node.sync_if_joined(), None)
    token = sign_caller_token(signer, node.lookup.find_key(gate, for_authority=True), expires_at)
    result = {"token": token, "expires": expires_at, "until": format_timestamp(expires_at)}
    context.print_result(result, [token])


register_command(
    gate_app,
    "init",
    "vera gate init --out gate.toml -- npx @modelcontextprotocol/server-filesystem /srv",
)(create_config)
register_command(
    gate_app,
    "confirm",
    "vera gate confirm --config gate.toml",
    "vera gate confirm --config gate.toml -- ./server",
)(confirm_changes)
