"""The options and arguments that several commands share."""

from typing import Annotated, Any

import typer

from vera import limits
from vera_tools.cli.parameter_types import parse_duration_ms, parse_ip_address, parse_seconds


def make_option(flag: str, metavar: str, description: str, **settings: Any) -> Any:
    """Declare an option that takes a value. `settings` are passed on to `typer.Option`."""
    return typer.Option(flag, metavar=metavar, description=description, **settings)


def make_flag(flag: str, description: str) -> Any:
    """Declare an option that takes no value."""
    return typer.Option(flag, description=description, show_default=False)


def make_argument(metavar: str, description: str, **settings: Any) -> Any:
    return typer.Argument(metavar=metavar, description=description, **settings)


def make_duration_option(flag: str, description: str) -> Any:
    """Declare an option that takes a duration such as `15m`, and passes it in milliseconds."""
    return make_option(flag, "DURATION", description, parser=parse_duration_ms, show_default=False)


def make_wait_option(description: str) -> Any:
    """Declare --wait, which takes a number of seconds or a duration, and passes seconds."""
    return make_option("--wait", "SECONDS", description, parser=parse_seconds, show_default=False)


def make_level_option(description: str) -> Any:
    return typer.Option("--level", case_sensitive=False, description=description)


def make_output_option(description: str, metavar: str = "FILE") -> Any:
    return typer.Option("--out", "--output", metavar=metavar, description=description)


YesOption = Annotated[bool, make_flag("--yes", "Do not ask for confirmation.")]
OutputFileOption = Annotated[str, make_output_option("The file to write; - for stdout.")]
LimitOption = Annotated[int, make_option("--limit", "N", "The most to list.", min=1)]

HostOption = Annotated[str, make_option("--host", "ADDRESS", "The address to bind.")]
PortOption = Annotated[
    int, make_option("--port", "PORT", "The port to bind; 0 picks a free one.", min=0, max=65535)
]

TrustedProxiesOption = Annotated[
    tuple[str, ...],
    make_option(
        "--trusted-proxy",
        "ADDRESS",
        "Take clients' addresses from its X-Forwarded-For; repeatable.",
        parser=parse_ip_address,
    ),
]

ServicePortOption = Annotated[
    int | None,
    make_option(
        "--port",
        "PORT",
        "The relay's port. Default: its last one, else the first free one from 8787.",
        min=0,
        max=65535,
    ),
]

OfflineOption = Annotated[bool, make_flag("--offline", "Do not sync first.")]
PUSH_FLAG = make_flag("--push/--no-push", "Publish now (the default), or leave it in the outbox.")
PushOption = Annotated[bool, PUSH_FLAG]
RequiredUrlOption = Annotated[str, make_option("--url", "URL", "The relay.")]
SingleUrlOption = Annotated[
    str | None, make_option("--url", "URL", "The relay, if this node has joined several.")
]
TokenOption = Annotated[
    str | None,
    make_option(
        "--token", "TOKEN", "The bearer token, if the relay requires one.", envvar="VERA_TOKEN"
    ),
]

WitnessesOption = Annotated[
    tuple[str, ...], make_option("--witness", "VKEY", "Require this witness; repeatable.")
]
QuorumOption = Annotated[
    int | None,
    make_option("--quorum", "K", "How many of the witnesses must cosign. Default: a majority."),
]

AgentOption = Annotated[str, make_option("--agent", "KEY", "A full key, or its name.")]
LocalNameOption = Annotated[str | None, make_option("--name", "NAME", "A local name for the key.")]

MessageIdArgument = Annotated[str, make_argument("ID", "A message's id, or a unique prefix.")]
RawBodyOption = Annotated[bool, make_flag("--raw", "With --json, add each body as untrusted_body.")]

ProposalArgument = Annotated[
    str, make_argument("PROPOSAL", "A proposal's digest, or a unique prefix.")
]
CouncilOption = Annotated[
    str | None,
    make_option("--council", "ID", "The council's id or name. Default: the only trusted one."),
]
CouncilFilterOption = Annotated[str | None, make_option("--council", "ID", "Only this council's.")]
TitleOption = Annotated[str | None, make_option("--title", "TEXT", "What voters read first.")]
ProposalLifetimeOption = Annotated[
    int,
    make_duration_option(
        "--expires",
        "How long it can be voted on and acted on. "
        f"Default: {limits.DEFAULT_PROPOSAL_LIFETIME_MS // limits.DAY_MS}d.",
    ),
]
UnlockOption = Annotated[
    bool, make_flag("--unlock", "Ask for the passphrase, to open a private action.")
]
