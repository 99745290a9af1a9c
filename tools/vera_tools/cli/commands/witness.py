"""The command that runs a witness."""

from typing import Annotated

from vera_tools.cli.context import CommandContext
from vera_tools.cli.declaration import create_app, register_command
from vera_tools.cli.options import HostOption, PortOption, make_option
from vera_tools.cli.output import configure_logging
from vera_tools.cli.tables import format_columns
lazy from vera_relay.http.runner import run_service
lazy from vera_relay.witness.server import WitnessInfo, parse_log_key, serve_witness

app = create_app()


@register_command(
    app, "witness", "vera witness --log RELAY_KEY", "vera witness --log KEY1 --log KEY2 --port 9001"
)
def run_witness(
    context: CommandContext,
    *,
    log_keys: Annotated[
        tuple[str, ...],
        make_option("--log", "KEY", "A relay's key, or any log's verifier key; repeatable."),
    ],
    name: Annotated[
        str | None,
        make_option("--name", "NAME", "The name in its cosignatures. Default: from its key."),
    ] = None,
    host: HostOption = "127.0.0.1",
    port: PortOption = 8788,
) -> None:
    """Run a witness, which cosigns a relay's checkpoints if they are consistent."""
    directory = context.resolve_directory()
    log_verifiers = [parse_log_key(key) for key in log_keys]
    configure_logging()
    run_service(
        lambda stop_event: serve_witness(directory, host, port, name, log_verifiers),
        lambda info: _report_startup(context, info),
    )


def _report_startup(context: CommandContext, info: WitnessInfo) -> None:
    verifier_key = str(info.verifier)
    rows = [("witnesses", origin) for origin in info.origins]
    rows += [
        ("for the relay", f'vera relay --witness "{verifier_key}@{info.url}"'),
        ("for a node", f'vera trust --witness "{verifier_key}"'),
    ]
    result = {"url": info.url, "key": verifier_key, "origins": info.origins}
    context.print_result(result, [f"Witness listening on {info.url}", *format_columns(rows)])
