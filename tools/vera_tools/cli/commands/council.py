"""`vera council`: create, trust, show and amend councils."""

from collections.abc import Iterator
from typing import Annotated

from vera import Node, limits
from vera.council.charter import Charter, is_seat_id
from vera.council.charter_toml import format_charter_toml
from vera.gate.suspensions import frame_suspensions
from vera.governance.rendering import format_rule
from vera.governance.repository import Council
from vera.governance.service import CharterResult, parse_council_id
from vera.text.escaping import escape_untrusted
from vera.wire.canonical import Json
from vera_tools.cli.approver_key import lock_approver_key
from vera_tools.cli.context import CommandContext, describe_source
from vera_tools.cli.declaration import add_group, create_app, register_command
from vera_tools.cli.options import (
    CouncilOption,
    OfflineOption,
    ProposalLifetimeOption,
    PushOption,
    TitleOption,
    make_argument,
    make_flag,
    make_option,
)
from vera_tools.cli.recovery_option import CodeFileOption, read_recovery_signer
from vera_tools.cli.seat_commands import add_seat_commands, print_lockout_warnings
from vera_tools.cli.sync_output import print_published_result, refresh_node
from vera_tools.cli.tables import format_table

_CHARTER_JSON_FIELDS = ("name", "epoch", "parent", "members", "proposers", "rules")

CharterFileOption = Annotated[str, make_option("--file", "FILE", "The charter, in TOML.")]

app = create_app()
council_app = add_group(
    app,
    "council",
    "Create, trust, show and amend councils.",
    "vera council create --file ops.toml",
    "vera council trust ID",
    "vera council show",
    "vera council add --agent bo --domain human",
    "vera council amend --council ops --file next.toml",
)


@register_command(council_app, "create", "vera council create --file ops.toml")
def create_council(
    context: CommandContext, *, charter_file: CharterFileOption, push: PushOption = True
) -> None:
    """Publish a charter, and trust it on this node.

    \b
    name = "ops"
    [members]
    ana = { key = "KEY", domain = "human" }
    ci = { key = "KEY", domain = "infra" }
    bo = { key = "KEY", domain = "human" }
    [rules.deploy]
    threshold = "2/3"  # or "bft"; or a count: approvals = 2
    required_domains = ["human", "infra"]
    [rules.amend]
    threshold = "2/3"  # any two can replace the third's key
    """
    node = context.get_node()
    charter_toml, source = context.read_text(charter_file), describe_source(charter_file)
    if node.councils.parse_charter(charter_toml, source).has_human_seat(node.key):
        lock_approver_key(context, node.identity)
    creation = node.councils.create(charter_toml, source, push=push)
    print_lockout_warnings(context, creation.charter)
    result = {
        "council": creation.council,
        **_serialize_charter(node, creation.charter),
        "cannot_post": _report_members_unable_to_post(context, creation),
    }
    print_published_result(
        context,
        creation.posted,
        result,
        f"Created {escape_untrusted(creation.charter.name)}",
        *_format_charter(node, creation.charter),
        f"\nEach other member runs:\n  vera council trust {creation.council}",
    )


@register_command(council_app, "trust", "vera council trust ID", "vera council trust ID --remove")
def trust_council(
    context: CommandContext,
    *,
    council_id: Annotated[str, make_argument("ID", "The council's id, from its creator.")],
    remove: Annotated[bool, make_flag("--remove", "Stop trusting it.")] = False,
    offline: OfflineOption = False,
) -> None:
    """Accept a council's decisions on this node."""
    node = context.get_node()
    if remove:
        _remove_trust(context, council_id)
        return
    council_id = parse_council_id(council_id)
    if sync_error := refresh_node(context, offline=offline).pull_error:
        context.output.print_warning(sync_error.message, sync_error.hint)
    council = node.councils.repository.find_council(council_id)
    if council and council.charter.has_human_seat(node.key):
        lock_approver_key(context, node.identity)
    node.councils.trust(council_id)
    lines = [f"Trusting {council_id}"]
    if council is None:
        context.output.print_warning(
            "no charter with that id is here yet", "check the id; then sync, or import"
        )
    else:
        lines += _format_council(node, council)
    result = {"council": council_id, "trusted": True, "known": council is not None}
    context.print_result(result, lines)


def _remove_trust(context: CommandContext, council_id: str) -> None:
    councils = context.get_node().councils
    # An id can be trusted before its charter is synced, when `find_council` cannot resolve it.
    if council_id not in councils.list_trusted_ids():
        council_id = councils.find_council(council_id).id
    councils.remove_trust(council_id)
    result = {"council": council_id, "trusted": False}
    context.print_result(result, [f"No longer trusting {council_id}"])


@register_command(
    council_app, "show", "vera council show", "vera council show ops --toml > next.toml"
)
def show_councils(
    context: CommandContext,
    *,
    council_argument: Annotated[str | None, make_argument("ID", "The same as --council.")] = None,
    council_option: CouncilOption = None,
    as_toml: Annotated[
        bool, make_flag("--toml", "Print the charter as a file to edit for `amend`.")
    ] = False,
    offline: OfflineOption = False,
) -> None:
    """Show the trusted councils, or one, with their current charters."""
    sync_error = refresh_node(context, offline=offline).pull_error
    node = context.get_node()
    id_or_name = council_argument or council_option
    if as_toml:
        lines = list(format_charter_toml(node.councils.find_council(id_or_name).charter))
        context.print_result({"toml": "\n".join(lines)}, lines, sync_error)
        return
    if id_or_name:
        councils = [node.councils.find_council(id_or_name)]
    else:
        councils = node.councils.list_councils()

    lines = []
    for council in councils:
        lines += _format_council(node, council)
        print_lockout_warnings(context, council.charter)
    missing_ids = []
    for council_id in node.councils.list_trusted_ids():
        if node.councils.repository.find_council(council_id) is None:
            missing_ids.append(council_id)
            lines.append(f"{council_id} is trusted, and its charter has not arrived.")
    if not lines:
        lines = ["No council is trusted here. See `vera council create` and `vera council trust`."]

    entries = [_serialize_council(node, council) for council in councils]
    result: dict[str, Json] = {"councils": entries, "awaited": missing_ids}
    if len(entries) == 1:
        result = entries[0] | result
    context.print_result(result, lines, sync_error)


@register_command(council_app, "amend", "vera council amend --council ops --file next.toml")
def amend_charter(
    context: CommandContext,
    *,
    council: CouncilOption = None,
    charter_file: CharterFileOption,
    title: TitleOption = None,
    lifetime_ms: ProposalLifetimeOption = limits.DEFAULT_PROPOSAL_LIFETIME_MS,
    code_file: CodeFileOption = None,
    push: PushOption = True,
) -> None:
    """Propose a new charter, to change members, keys or rules. The council votes on it."""
    amendment = context.get_node().councils.propose_amendment(
        council,
        context.read_text(charter_file),
        describe_source(charter_file),
        title=title,
        lifetime_ms=lifetime_ms,
        push=push,
        recovery_signer=read_recovery_signer(context, code_file, push=push),
    )
    print_lockout_warnings(context, amendment.charter)
    digest = amendment.posted.digest
    result = {
        "proposal": digest,
        **_serialize_charter(context.get_node(), amendment.charter),
        "cannot_post": _report_members_unable_to_post(context, amendment),
    }
    print_published_result(
        context,
        amendment.posted,
        result,
        f"Proposed {digest}",
        f"Members vote with `vera vote {digest[:16]} yes`. Those ballots are irrevocable.",
    )


add_seat_commands(council_app)


def _report_members_unable_to_post(
    context: CommandContext, charter_result: CharterResult
) -> list[str]:
    """Warn of the members whose ballots a relay would refuse, and return their escaped names."""
    member_names = charter_result.charter.names
    names = [escape_untrusted(member_names[key]) for key in charter_result.cannot_post]
    if names:
        context.output.print_warning(
            f"these members cannot post yet, so their ballots would not arrive: {', '.join(names)}",
            "an admin lets each in, with `vera invite` or `vera grant`",
        )
    return names


def _serialize_charter(node: Node, charter: Charter) -> dict[str, Json]:
    fields = {name: charter.document[name] for name in _CHARTER_JSON_FIELDS}
    critical_credentials = node.councils.find_critical_credentials(charter)
    return {
        "charter": charter.digest,
        **fields,
        "viewers": charter.viewers,
        "critical_keys": [credential.to_json() for credential in critical_credentials],
        "warnings": node.councils.list_warnings(charter),
    }


def _serialize_council(node: Node, council: Council) -> dict[str, Json]:
    suspensions = node.suspensions.list_suspensions(council.id)
    return {
        "council": council.id,
        "frozen": council.is_frozen,
        "suspended": bool(suspensions),
        "suspensions": [suspension.to_json() for suspension in suspensions],
        "revoked_seats": _list_revoked_seats(node, council.charter),
        **_serialize_charter(node, council.charter),
    }


def _list_revoked_seats(node: Node, charter: Charter) -> list[str]:
    policy = node.trust.get_policy()
    return [escape_untrusted(name) for key, name in charter.names.items() if policy.is_revoked(key)]


def _format_council(node: Node, council: Council) -> Iterator[str]:
    yield f"{escape_untrusted(council.name)}, epoch {council.charter.epoch}: {council.id}"
    if council.is_frozen:
        yield "FROZEN: conflicting amendments passed, or one whose charter has not arrived."
    if suspensions := node.suspensions.list_suspensions(council.id):
        yield "SUSPENDED: no guarded call runs. See `vera resume --help`."
        yield frame_suspensions(suspensions)
    yield from _format_charter(node, council.charter)
    if revoked_seats := _list_revoked_seats(node, council.charter):
        yield f"REVOKED: {', '.join(revoked_seats)}. A gate does not count these members' ballots."
        yield "Use `vera council replace`, `vera council remove` or `vera council amend`."


def _format_charter(node: Node, charter: Charter) -> Iterator[str]:
    def create_member_row(name: str, domain: str, key: str) -> tuple[str, ...]:
        marker = "you" if key == node.key else ""
        return escape_untrusted(name), escape_untrusted(domain), key, marker

    member_rows = [
        create_member_row(charter.names[seat], domain, "-" if is_seat_id(seat) else seat)
        for seat, domain in charter.electorate.items()
    ]
    member_rows += [create_member_row("-", "(views)", key) for key in charter.viewers]
    member_rows += [create_member_row("-", "(proposes)", key) for key in charter.proposers]
    if charter.has_wildcard:
        member_rows.append(create_member_row("-", "(proposes)", "any admitted key"))
    rule_rows = [
        (escape_untrusted(name), escape_untrusted(format_rule(rule, len(charter.electorate))))
        for name, rule in charter.rules.items()
    ]
    lines = format_table(("MEMBER", "DOMAIN", "KEY", ""), member_rows)
    passkey_rows = [
        (escape_untrusted(charter.names[seat]), passkey.origin, passkey.fingerprint)
        for seat, passkeys in charter.passkeys.items()
        for passkey in passkeys
    ]
    lines += format_table(("VOTES BY PASSKEY", "AT", "FINGERPRINT"), passkey_rows)
    recovery_rows = [
        (escape_untrusted(charter.names[seat]), key) for seat, key in charter.recovery_keys.items()
    ]
    lines += format_table(("RECOVERABLE", "RECOVERY KEY"), recovery_rows)
    lines += format_table(("RULE", "TAKES"), rule_rows)
    for line in lines:
        yield f"  {line}"
