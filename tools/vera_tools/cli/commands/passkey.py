"""`vera passkey`: enroll a passkey, and add the viewer whose key serves a team's console."""

import sys
from typing import Annotated

from vera import Node, limits
from vera.council.charter import HUMAN_DOMAIN
from vera.council.charter_toml import read_name
from vera.council.passkey_registration import verify_registration
from vera.council.passkeys import Passkey
from vera.council.tally import YES
from vera.errors import InputError, Refused
from vera.governance.repository import Council
from vera.governance.service import CharterResult
from vera.system.clock import get_time_ms
from vera.text.escaping import escape_untrusted, quote_untrusted
from vera.wire.canonical import Json
from vera.wire.config_reader import ConfigValue
from vera_tools.cli.context import CommandContext
from vera_tools.cli.declaration import add_group, create_app, register_command
from vera_tools.cli.options import CouncilOption, make_argument, make_option
from vera_tools.cli.origins import parse_origin
from vera_tools.cli.passkey_prompts import confirm_code, register_local_passkey, show_qr_code
from vera_tools.cli.sync_output import print_published_result, refresh_node
lazy from vera_tools.console.enrollment import SeatDescription, build_enrollment_link
lazy from vera_tools.console.enrollment_client import collect_registration
lazy from vera_tools.console.invitations import Invitation, generate_token, hash_token
lazy from vera_tools.console.localhost import list_pinned_ports, select_console_port

app = create_app()
passkey_app = add_group(
    app,
    "passkey",
    "Vote with a fingerprint reader or a phone.",
    "vera passkey enroll",
    "vera passkey enroll --origin https://approve.example --name bo",
    "vera passkey add-viewer KEY",
)


@register_command(
    passkey_app,
    "enroll",
    "vera passkey enroll",
    "vera passkey enroll --origin https://approve.example --name bo",
)
def enroll_passkey(
    context: CommandContext,
    *,
    council_query: CouncilOption = None,
    origin: Annotated[
        str | None,
        make_option("--origin", "URL", "A team's console. Default: this machine's browser."),
    ] = None,
    name: Annotated[
        str | None,
        make_option("--name", "NAME", "The member, who may be a new one. Default: your seat."),
    ] = None,
    domain: Annotated[
        str | None, make_option("--domain", "DOMAIN", "A new member's domain. Default: human.")
    ] = None,
    port: Annotated[
        int | None,
        make_option(
            "--port",
            "PORT",
            "The port on localhost, which the passkey pins. Default: 8789, or the next free one.",
            min=0,
            max=65535,
        ),
    ] = None,
) -> None:
    """Register a passkey in a browser, and propose the amendment that adds it.

    With --origin it shows a QR code for a phone. A seat that has a passkey cannot vote by its key.
    """
    if origin is not None:
        origin = parse_origin(origin)
        if port is not None:
            raise InputError("--port cannot be used with --origin", kind="usage")
    node = context.get_node()
    if error := refresh_node(context, offline=False).pull_error:
        raise error
    council = node.councils.find_council(council_query)
    seat = _select_seat(node, council, name, domain)
    if origin is None and seat.name != council.charter.names[node.key]:
        hint = "add --origin with the address of your team's console"
        raise InputError("a passkey on localhost is for your own seat", hint, kind="usage")
    node.identity.load_signer()

    if origin is not None:
        passkey = _register_remote_passkey(context, council, seat, origin)
    else:
        port = select_console_port(list_pinned_ports(node)) if port is None else port
        passkey = register_local_passkey(context, seat, port)
    if sys.stdin.isatty():
        confirm_code(context, passkey)
    amendment = node.councils.passkeys.propose_passkey(council.id, passkey, seat.name, seat.domain)
    fields = {"name": seat.name, "origin": passkey.origin, "code": passkey.fingerprint}
    code_line = f"Before approving, compare its fingerprint with the owner's: {passkey.fingerprint}"
    has_passed = _finish_amendment(context, council, amendment, fields, code_line)
    if has_passed and origin is not None:
        context.output.print_notice(f"The passkey now signs in and votes at {origin}/")
    elif has_passed:
        _offer_unlock(context)
        context.output.print_notice(f"To vote, run `{context.format_command('console')}`.")


@register_command(passkey_app, "add-viewer", "vera passkey add-viewer KEY")
def add_viewer(
    context: CommandContext,
    *,
    key: Annotated[str, make_argument("KEY", "The console's full key, or its name.")],
    council_query: CouncilOption = None,
) -> None:
    """Propose that a key can read private actions, as a team's console must. It gets no vote."""
    councils = context.get_node().councils
    amendment = councils.passkeys.propose_viewer(council_query, key)
    council = councils.find_council(councils.get_decision(amendment.posted.digest).proposal.council)
    _finish_amendment(context, council, amendment, {"viewers": amendment.charter.viewers})


def _select_seat(
    node: Node, council: Council, name: str | None, domain: str | None
) -> SeatDescription:
    """Raise now for what would fail only after the person has created the passkey."""
    charter = council.charter
    if node.key not in charter.electorate:
        message = f"this key is not a member of the council {quote_untrusted(council.name)}"
        raise Refused(message, "ask a member to enroll you", kind="not_a_member")
    if council.is_frozen:
        raise Refused("the council is frozen", "see `vera council show`", kind="council_frozen")
    name = charter.names[node.key] if name is None else read_name(ConfigValue(name, "--name"))
    seat = next((seat for seat, seat_name in charter.names.items() if seat_name == name), None)
    if seat is None:
        domain = read_name(ConfigValue(HUMAN_DOMAIN if domain is None else domain, "--domain"))
        return SeatDescription(council.name, name, domain)
    if domain not in (None, charter.electorate[seat]):
        raise InputError(
            f"the member {quote_untrusted(name)} is in the domain "
            f"{quote_untrusted(charter.electorate[seat])}, not {quote_untrusted(domain)}",
            "omit --domain, or give another --name",
        )
    if len(charter.passkeys.get(seat, ())) >= limits.MAX_SEAT_PASSKEYS:
        raise InputError(
            f"the member {quote_untrusted(name)} has {limits.MAX_SEAT_PASSKEYS} passkeys",
            "remove one with `vera council amend`",
        )
    return SeatDescription(
        council.name, name, charter.electorate[seat], charter.passkeys.get(seat, ())
    )


def _register_remote_passkey(
    context: CommandContext, council: Council, seat: SeatDescription, origin: str
) -> Passkey:
    node = context.get_node()
    token = generate_token()
    invitation = Invitation(
        issuer=node.key,
        council=council.id,
        name=seat.name,
        domain=seat.domain,
        origin=origin,
        token_digest=hash_token(token),
        expires=get_time_ms() + limits.MAX_ENROLLMENT_MS,
    )
    link = build_enrollment_link(origin, token)
    registration = collect_registration(
        invitation, node.identity.signer, lambda: show_qr_code(context, link)
    )
    return verify_registration(registration, invitation.challenge, origin)


def _finish_amendment(
    context: CommandContext,
    council: Council,
    amendment: CharterResult,
    fields: dict[str, Json],
    *pending_lines: str,
) -> bool:
    """Offer this key's vote at a terminal, print the result, and return whether it has passed."""
    node = context.get_node()
    digest = amendment.posted.digest
    for warning in amendment.warnings:
        context.output.print_warning(warning)
    posted = amendment.posted
    can_vote = council.charter.can_vote_with_key(node.key)
    if can_vote and sys.stdin.isatty() and context.confirm_action("Vote yes on the amendment?"):
        posted = node.vote(digest, YES)
    has_passed = node.councils.find_council(council.id).charter.digest == amendment.charter.digest
    if has_passed:
        lines = [f"The charter of {escape_untrusted(council.name)} is amended."]
    else:
        command = context.format_command(f"vote {digest[:16]} yes")
        lines = [f"Members approve it in `vera console`, or with `{command}`.", *pending_lines]
    result = {"proposal": digest, **fields, "passed": has_passed, "warnings": amendment.warnings}
    print_published_result(context, posted, result, f"Amendment {digest[:16]}", *lines)
    return has_passed


def _offer_unlock(context: CommandContext) -> None:
    node = context.get_node()
    if any(
        council.charter.can_vote_with_key(node.key) for council in node.councils.list_councils()
    ):
        return
    if node.identity.is_locked and sys.stdin.isatty():
        context.output.print_notice(
            "Your key no longer votes, so the console can run without its passphrase. Any program "
            "of this user could then sign under the earlier charter, which can freeze the council."
        )
        if context.confirm_action("Remove its passphrase?"):
            node.identity.unlock_key()
