"""The command that recounts an attestation offline."""

from collections.abc import Iterator
from typing import Annotated

from vera import limits
from vera.council.attestation import (
    ANY_ACTION,
    Verification,
    VerificationPolicy,
    verify_attestation,
)
from vera.errors import InputError, Refused, VeraError
from vera.meok import MeokVerification, parse_issuer_key, verify_meok
from vera.system import files
from vera.system.clock import get_time_ms
from vera.text.escaping import escape_untrusted, quote_untrusted
from vera.text.formatting import format_timestamp
from vera.transparency.checkpoint import Quorum
from vera.wire import keys
from vera.wire.strict_json import parse_strict_json
from vera.wire.validators import is_digest
from vera_tools.cli.context import CommandContext, describe_source
from vera_tools.cli.declaration import create_app, register_command
from vera_tools.cli.options import (
    QuorumOption,
    WitnessesOption,
    make_argument,
    make_duration_option,
    make_option,
)
from vera_tools.cli.parameter_types import parse_timestamp_ms

app = create_app()


@register_command(
    app,
    "verify-attestation",
    "vera verify-attestation deploy.json --council ID --rule deploy --action-file action.json",
    "vera verify-attestation old.json --council ID --at 2027-01-04T12:00:00Z",
    "vera verify-attestation meok.json --issuer KEY",
)
def verify_attestation_file(
    context: CommandContext,
    *,
    file_name: Annotated[str, make_argument("FILE", "The attestation; - for stdin.")],
    council: Annotated[
        str | None,
        make_option("--council", "ID", "The council's id, from a source that you trust."),
    ] = None,
    rule: Annotated[
        str | None,
        make_option("--rule", "NAME", "The required rule. Needed if the charter has several."),
    ] = None,
    action_file: Annotated[
        str | None, make_option("--action-file", "FILE", "The required action, as JSON.")
    ] = None,
    min_epoch: Annotated[
        int, make_option("--min-epoch", "N", "Refuse an older charter.", min=0)
    ] = 0,
    max_age_ms: Annotated[
        int, make_duration_option("--max-age", "The maximum age of the ballots. Default: 24h.")
    ] = limits.DAY_MS,
    reference_time_ms: Annotated[
        int | None,
        make_option("--at", "TIME", "Verify as of this time.", parser=parse_timestamp_ms),
    ] = None,
    relay_key: Annotated[
        str | None,
        make_option("--relay", "KEY", "Require proof that this relay logged the ballots."),
    ] = None,
    witnesses: WitnessesOption = (),
    quorum: QuorumOption = None,
    issuer: Annotated[
        str | None,
        make_option("--issuer", "KEY", "For a MEOK attestation: its issuer's public key."),
    ] = None,
) -> None:
    """Recount an attestation offline. Exit with 0 only if it is valid, approved and fresh."""
    context.output.failure_fields = {"valid": False, "approved": False, "expired": False}
    if (council is None) == (issuer is None):
        hint = "add --council ID, or for a MEOK attestation --issuer KEY"
        raise InputError("anyone can make a council, so this needs one pin", hint, kind="no_pin")
    if issuer and (rule or action_file or min_epoch or relay_key or witnesses):
        raise InputError("a MEOK attestation has no rule, action, epoch or proofs to require")
    if relay_key is not None and not keys.is_key(relay_key):
        raise InputError(f"--relay takes a relay's full key, not {quote_untrusted(relay_key)}")
    policy = VerificationPolicy(
        council="" if council is None else _resolve_council_id(context, council),
        rule=rule,
        action=ANY_ACTION if action_file is None else context.read_json(action_file),
        min_epoch=min_epoch,
        max_age=max_age_ms,
        relay=relay_key,
        quorum=Quorum.from_keys(witnesses, quorum),
    )
    verification = _verify_file(context, file_name, policy, issuer, reference_time_ms)
    lines = _format_verification(verification)
    context.print_result(verification.to_json(), lines, _create_error(verification))


def _verify_file(
    context: CommandContext,
    file_name: str,
    policy: VerificationPolicy,
    issuer: str | None,
    reference_time_ms: int | None,
) -> Verification | MeokVerification:
    # A file that cannot be opened is a usage error, but one that cannot be parsed fails the check.
    file, source = context.open_input(file_name), describe_source(file_name)
    try:
        document = parse_strict_json(files.read_user_file(file, source), source)
    except InputError as error:
        return Verification("malformed", error.message)
    time_ms = get_time_ms() if reference_time_ms is None else reference_time_ms
    if issuer is not None:
        return verify_meok(document, [parse_issuer_key(issuer)], time_ms, policy.max_age)
    if reference_time_ms is None and _is_trusted_council(context, policy.council):
        return context.get_node().attestations.verify_document(document, policy)
    return verify_attestation(document, policy, time_ms)


def _has_trust_file(context: CommandContext) -> bool:
    """Check for `trust.json` without opening or creating a node, since verification needs none."""
    return (context.resolve_directory() / "trust.json").exists()


def _is_trusted_council(context: CommandContext, council_id: str) -> bool:
    return _has_trust_file(context) and council_id in context.get_node().councils.list_trusted_ids()


def _resolve_council_id(context: CommandContext, council: str) -> str:
    council_id = council.strip().lower()
    if is_digest(council_id):
        return council_id
    if council_id and _has_trust_file(context):
        return context.get_node().councils.find_council(council).id
    raise InputError("--council takes a council's full id, of 64 hex digits", kind="no_pin")


def _create_error(verification: Verification | MeokVerification) -> VeraError | None:
    if verification:
        return None
    error_class = InputError if verification.reason == "rule_required" else Refused
    return error_class(f"{verification.reason}: {verification.detail}", kind=verification.reason)


def _format_verification(verification: Verification | MeokVerification) -> Iterator[str]:
    if isinstance(verification, MeokVerification):
        if verification:
            yield f"VOUCHED FOR BY ITS ISSUER ONLY: {verification.detail}"
        else:
            yield "NOT VALID"
        return
    decision = verification.decision
    if decision is None:
        yield "NOT VALID"
        return
    proposal, charter = decision.proposal, decision.charter
    yield (
        f"{_format_outcome(verification)}: "
        f"{decision.count.tally.approvals:,} of {len(charter.electorate):,} approve "
        f"{proposal.digest[:16]} under the rule {escape_untrusted(proposal.rule)}, "
        f"in epoch {charter.epoch}"
    )
    if decision.executed_at is not None:
        yield f"A gate executed it at {format_timestamp(decision.executed_at)}."
    yield f'Its title, which is untrusted: "{escape_untrusted(proposal.title)}"'


def _format_outcome(verification: Verification) -> str:
    if verification.approved:
        return "APPROVED BUT NOT FRESH" if verification.expired else "APPROVED"
    return "DENIED, finally," if verification.final else "NOT APPROVED"
