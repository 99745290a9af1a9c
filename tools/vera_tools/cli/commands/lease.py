"""`vera lease`: one holder for a task name or a path glob."""

from collections.abc import Callable
from typing import Annotated

from vera import Lease, LeaseTaken
from vera.text.formatting import format_timestamp
from vera_tools.cli.context import CommandContext
from vera_tools.cli.declaration import add_group, create_app, register_command
from vera_tools.cli.options import (
    SingleUrlOption,
    make_argument,
    make_duration_option,
    make_flag,
    make_option,
)
from vera_tools.cli.tables import format_table

ResourceArgument = Annotated[
    str, make_argument("RESOURCE", "task:NAME, or a path or glob from the repository's root.")
]
FencingTokenOption = Annotated[
    int | None, make_option("--fencing-token", "N", "Only if the lease still has this token.")
]

app = create_app()
lease_app = add_group(
    app,
    "lease",
    "Claim a task or a path, so that no other agent takes it.",
    "vera lease acquire 'src/auth/**' --ttl 1h",
    "vera lease list",
)


@register_command(
    lease_app,
    "acquire",
    "vera lease acquire task:flaky-login-test",
    "vera lease acquire 'src/auth/**' --ttl 1h",
)
def acquire_lease(
    context: CommandContext,
    *,
    resource: ResourceArgument,
    ttl_ms: Annotated[
        int | None, make_duration_option("--ttl", "How long it lasts. Default: 15m.")
    ] = None,
    url: SingleUrlOption = None,
) -> None:
    """Become the only holder of a resource. Exits with 1 if it is taken."""
    leases = context.get_node().leases
    ttl = ttl_ms and ttl_ms / 1000
    _change_lease(context, "Acquired", lambda: leases.acquire(resource, ttl, url=url))


@register_command(lease_app, "renew", "vera lease renew 'src/auth/**'")
def renew_lease(
    context: CommandContext,
    *,
    resource: ResourceArgument,
    ttl_ms: Annotated[
        int | None, make_duration_option("--ttl", "How long from now. Default: as before.")
    ] = None,
    fencing_token: FencingTokenOption = None,
    url: SingleUrlOption = None,
) -> None:
    """Extend your lease before it expires. It keeps its fencing token."""
    leases = context.get_node().leases
    ttl = ttl_ms and ttl_ms / 1000
    _change_lease(
        context,
        "Renewed",
        lambda: leases.renew(resource, ttl, fencing_token=fencing_token, url=url),
    )


@register_command(
    lease_app, "release", "vera lease release 'src/auth/**'", "vera lease release task:db --force"
)
def release_lease(
    context: CommandContext,
    *,
    resource: ResourceArgument,
    force: Annotated[bool, make_flag("--force", "As an admin, end another key's lease.")] = False,
    fencing_token: FencingTokenOption = None,
    url: SingleUrlOption = None,
) -> None:
    """End a lease now."""
    leases = context.get_node().leases
    lease = leases.release(resource, fencing_token=fencing_token, force=force, url=url)
    context.print_result(lease.to_json(), [f"Released {lease.resource}"])


@register_command(lease_app, "list", "vera lease list --json")
def list_leases(context: CommandContext, *, url: SingleUrlOption = None) -> None:
    """List the current leases, oldest first."""
    node = context.get_node()
    listing = node.leases.list_leases(url)
    rows = [
        (
            node.lookup.format_key(lease.holder),
            format_timestamp(lease.expires),
            str(lease.fencing_token),
            lease.resource,
        )
        for lease in listing.leases
    ]
    lines = format_table(("HOLDER", "EXPIRES", "FENCING TOKEN", "RESOURCE"), rows)
    if not lines and not listing.error:
        lines = ["No leases."]
    result = {"leases": [lease.to_json() for lease in listing.leases]}
    context.print_result(result, lines, listing.error)


def _change_lease(context: CommandContext, verb: str, change_lease: Callable[[], Lease]) -> None:
    try:
        lease = change_lease()
    except LeaseTaken as error:
        context.print_result(error.lease.to_json(), [], error)
        return
    terms = f"until {format_timestamp(lease.expires)} (fencing token {lease.fencing_token})"
    context.print_result(lease.to_json(), [f"{verb} {lease.resource} {terms}"])
