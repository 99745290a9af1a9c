"""Seals a decision into one signed file, and verifies such a file. See `spec/attestation.md`."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from vera import limits
from vera.council import passkey_ballots, records
from vera.council.charter import Charter, parse_charter
from vera.council.decision import Decision
from vera.errors import Invalid
from vera.text.escaping import quote_untrusted
from vera.text.formatting import format_timestamp
from vera.transparency import merkle
from vera.transparency.checkpoint import Checkpoint, Quorum
from vera.transparency.proofs import InclusionProof
from vera.wire import keys
from vera.wire.canonical import Json, encode_canonical, parse_json, to_safe_integer
from vera.wire.signed_documents import is_signed_statement, sign_statement
from vera.wire.signed_notes import decode_base64, encode_base64
from vera.wire.validators import compute_digest, has_exact_fields, is_timestamp, raise_ill_formed

FORMAT = 1
KIND = "vera/attestation"

_ATTESTATION_FIELDS = {
    "v",
    "kind",
    "council",
    "charter",
    "amendments",
    "proposal",
    "action",
    "ballots",
    "result",
    "inclusion",
    "sealer",
    "sealed_at",
    "sig",
}
_AMENDMENT_FIELDS = {"proposal", "action", "ballots"}


ANY_ACTION = sentinel("ANY_ACTION")  # not None, because None is a valid action


@dataclass(frozen=True)
class VerificationPolicy:
    """What the verifier requires. None of it may come from the file that is verified."""

    council: str
    rule: str | None = None
    action: Json = ANY_ACTION
    min_epoch: int = 0
    max_age: int = limits.MAX_BALLOT_AGE_MS
    relay: str | None = None
    quorum: Quorum | None = None


@dataclass(slots=True)
class Verification:
    """The verifier's result. It is true only for a valid, approved and unexpired attestation."""

    reason: str
    detail: str
    decision: Decision | None = field(default=None, repr=False)
    expired: bool = False

    def __bool__(self) -> bool:
        return self.approved and not self.expired

    @property
    def valid(self) -> bool:
        return self.decision is not None

    @property
    def approved(self) -> bool:
        return self.decision is not None and self.decision.approved

    @property
    def final(self) -> bool:
        """Whether so many members have voted no that the proposal cannot pass."""
        return self.decision is not None and not self.decision.count.can_pass()

    def to_json(self) -> dict[str, Json]:
        report: dict[str, Json] = {}
        if self.decision is not None:
            report = self.decision.result | {
                "proposal": self.decision.proposal.digest,
                "rule": self.decision.proposal.rule,
                "epoch": self.decision.charter.epoch,
            }
            if self.decision.executed_at is not None:
                report["executed_at"] = self.decision.executed_at
        return report | {
            "valid": self.valid,
            "approved": self.approved,
            "expired": self.expired,
            "final": self.final,
            "reason": str(self.reason),
            "detail": self.detail,
        }


def can_seal(key: str, charter: Charter, proposal: records.Proposal, action: Json) -> bool:
    """Return whether `key` may seal `proposal`. Only a public `action` affects the result."""
    if charter.is_listed(key):
        return True
    if not charter.has_wildcard:
        return False
    match action:
        case {"value": {"gate": gate_key}} if gate_key == key and not proposal.sealed:
            return True
    return key == proposal.proposer


def list_decisive_lines(decision: Decision) -> list[bytes]:
    """Return the log lines of the proposal and of the ballots that decide it."""
    ballot_lines = [ballot.line for ballot in decision.count.decisive_ballots]
    return [decision.proposal.line, *ballot_lines]


def seal_attestation(
    first_charter: Charter,
    amendments: Sequence[tuple[Decision, Json]],
    decision: Decision,
    action: Json,
    sealer: keys.Signer,
    now: int,
    proofs: Sequence[InclusionProof] = (),
) -> dict[str, Json]:
    """Build and sign an attestation.

    Each of `amendments` is paired with its action. `proofs` is empty, or has one proof for each
    of `list_decisive_lines(decision)`.
    """
    lines = [proof.line for proof in proofs] if proofs else list_decisive_lines(decision)
    document = {
        "v": FORMAT,
        "kind": KIND,
        "council": first_charter.digest,
        "result": decision.result,
        **_embed_records(lines, action),
        "charter": first_charter.document,
        "amendments": [
            _embed_records(list_decisive_lines(amendment), amendment_action)
            for amendment, amendment_action in amendments
        ],
        "inclusion": _serialize_proofs(proofs) if proofs else None,
        "sealer": sealer.key,
        "sealed_at": now,
    }
    return document | {"sig": sign_statement(sealer, _encode_signed_fields(document))}


def verify_attestation(document: Json, policy: VerificationPolicy, now: int) -> Verification:
    try:
        decision = recount_attestation(document, policy.council)
        _check_inclusion(document, policy)
        _check_subject(document, decision, policy)
        sealed_at = int(document["sealed_at"])
        _check_seal_time(sealed_at, now)
    except Invalid as error:
        return Verification(error.kind, error.message)

    reason = decision.reason
    staleness_reason = decision.get_staleness_reason(now, policy.max_age)
    is_expired = staleness_reason is not None
    if decision.approved:
        reason = staleness_reason or reason
    elif sealed_at < now - policy.max_age:
        is_expired = True
    return Verification(reason, decision.explain_reason(reason), decision, is_expired)


def recount_attestation(document: Json, council_id: str) -> Decision:
    """Recount `document` with every check that needs only `council_id`, or raise `Invalid`.

    The checks run in the specification's order, and the error's kind names the failed step.
    """
    failure_kind = "malformed"
    try:
        # 1. The form and the seal.
        _check_form(document)
        signed_bytes = _encode_signed_fields(document)
        failure_kind = "bad_seal"
        sealer = document["sealer"]
        if not is_signed_statement(sealer, signed_bytes, document["sig"]):
            raise Invalid(failure_kind, "the attestation has been changed since it was sealed")

        # 2. The first charter, and each amendment under the charter before it.
        failure_kind = "bad_charter"
        charter = _parse_first_charter(document, council_id)
        failure_kind = "bad_amendment"
        for amendment in document["amendments"]:
            charter = _apply_amendment(amendment, council_id, charter)

        # 3. The decision.
        failure_kind = "bad_proposal"
        proposal = _verify_proposal(document["proposal"], council_id, charter)
        failure_kind = "unknown_sealer"
        if not can_seal(sealer, charter, proposal, document["action"]):
            raise Invalid(failure_kind, f"the charter does not list the sealer, {sealer}")
        failure_kind = "bad_ballot"
        decision = _count_embedded_ballots(charter, proposal, document["ballots"])
        failure_kind = "bad_action"
        if proposal.is_amendment:
            records.parse_successor(document["action"], proposal, charter)
        elif document["action"] is not None or not proposal.sealed:
            records.parse_action_value(document["action"], proposal)

        # 4. The result that the sealer states.
        failure_kind = "result_mismatch"
        if encode_canonical(document["result"]) != encode_canonical(decision.result):
            raise Invalid(failure_kind, "the stated `result` differs from the count of `ballots`")
    except Invalid as error:
        kind = error.kind if error.kind == "wrong_council" else failure_kind
        raise Invalid(kind, error.message) from None
    return decision


def _embed_records(lines: Sequence[bytes], action: Json) -> dict[str, Json]:
    proposal, *ballots = map(parse_json, lines)
    return {"action": action, "proposal": proposal, "ballots": ballots}


def _serialize_proofs(proofs: Sequence[InclusionProof]) -> dict[str, Json]:
    paths = [
        {"index": proof.index, "hashes": list(map(encode_base64, proof.hashes))} for proof in proofs
    ]
    return {"checkpoint": str(proofs[0].checkpoint), "proofs": paths}


def _encode_signed_fields(document: dict[str, Json]) -> bytes:
    # The signature excludes `action`, so a private action can be disclosed or withheld later.
    signed_fields = dict(document)
    del signed_fields["action"]
    signed_fields.pop("sig", None)
    return encode_canonical(signed_fields)


def _check_form(document: Json) -> None:
    if not (
        has_exact_fields(document, _ATTESTATION_FIELDS)
        and to_safe_integer(document["v"]) == FORMAT
        and document["kind"] == KIND
        and keys.is_key(document["sealer"])
        and is_timestamp(document["sealed_at"])
        and type(document["amendments"]) is list
        and type(document["ballots"]) is list
    ):
        raise Invalid("malformed", f"the document is not an attestation of format version {FORMAT}")


def _parse_first_charter(document: dict[str, Json], council_id: str) -> Charter:
    if document["council"] != council_id or compute_digest(document["charter"]) != council_id:
        raise Invalid("wrong_council", "the attestation is not from the council with that id")
    charter = parse_charter(document["charter"], council_id)
    if charter.epoch != 0:
        raise_ill_formed("the first charter")
    return charter


def _apply_amendment(amendment: Json, council_id: str, charter: Charter) -> Charter:
    if not has_exact_fields(amendment, _AMENDMENT_FIELDS) or type(amendment["ballots"]) is not list:
        raise_ill_formed("an amendment")
    proposal = _verify_proposal(amendment["proposal"], council_id, charter)
    decision = _count_embedded_ballots(charter, proposal, amendment["ballots"])
    if not (proposal.is_amendment and decision.approved):
        raise Invalid("bad_amendment", f"no amendment passed in epoch {charter.epoch}")
    return records.parse_successor(amendment["action"], proposal, charter)


def _verify_proposal(fields: Json, council_id: str, charter: Charter) -> records.Proposal:
    proposal = records.parse_proposal(records.verify_record(fields), fields)
    if not proposal.is_valid_under(council_id, charter):
        raise Invalid(
            "bad_proposal",
            f"the charter of epoch {charter.epoch} does not have the proposal's proposer or rule",
        )
    return proposal


def _count_embedded_ballots(
    charter: Charter, proposal: records.Proposal, embedded_ballots: list[Json]
) -> Decision:
    ballots = []
    for fields in embedded_ballots:
        envelope = records.verify_record(fields)
        if not passkey_ballots.has_passkey_ballot_topic(envelope):
            ballots.append(records.parse_ballot(envelope, fields))
            continue
        record = passkey_ballots.parse_passkey_ballot(envelope, fields)
        with suppress(Invalid):  # the count drops a well-formed ballot that does not verify
            ballot = passkey_ballots.verify_passkey_ballot(record, charter, proposal)
            ballots.append((proposal.digest, ballot))
    return Decision.from_ballots(charter, proposal, ballots)


def _check_inclusion(document: dict[str, Json], policy: VerificationPolicy) -> None:
    quorum = policy.quorum
    if document["inclusion"] is None:
        if policy.relay or quorum:
            raise Invalid("not_logged", "the attestation has no proof that a relay logged it")
        return
    embedded_records = [document["proposal"], *document["ballots"]]
    try:
        checkpoint = _verify_proofs(document["inclusion"], embedded_records)
        witness_status = quorum.get_witness_status([checkpoint]) if quorum else None
    except Invalid as error:
        raise Invalid("bad_inclusion", error.message) from None
    if policy.relay not in (None, checkpoint.relay):
        raise Invalid("not_logged", f"the proofs are from another relay, {checkpoint.relay}")
    if quorum and not witness_status:
        raise Invalid("not_witnessed", f"the checkpoint is not cosigned by {quorum}")


def _verify_proofs(inclusion: Json, embedded_records: list[Json]) -> Checkpoint:
    """Return the checkpoint under which `inclusion` proves each of `embedded_records`."""
    if not (
        has_exact_fields(inclusion, {"checkpoint", "proofs"})
        and type(inclusion["checkpoint"]) is str
        and type(inclusion["proofs"]) is list
        and len(inclusion["proofs"]) == len(embedded_records)
    ):
        raise_ill_formed("`inclusion`")
    checkpoint = Checkpoint.parse_self_signed(inclusion["checkpoint"])
    for fields, proof in zip(embedded_records, inclusion["proofs"], strict=True):
        if not has_exact_fields(proof, {"index", "hashes"}) or type(proof["hashes"]) is not list:
            raise_ill_formed("a proof")
        index = to_safe_integer(proof["index"])
        hashes = list(map(decode_base64, proof["hashes"]))
        if index is None or not merkle.is_included(
            encode_canonical(fields), index, checkpoint.size, hashes, checkpoint.root
        ):
            raise Invalid("bad_inclusion", "a proof does not lead to the checkpoint's root")
    return checkpoint


def _check_subject(
    document: dict[str, Json], decision: Decision, policy: VerificationPolicy
) -> None:
    charter = decision.charter
    if charter.epoch < policy.min_epoch:
        raise Invalid("old_epoch", f"it is from epoch {charter.epoch}, before {policy.min_epoch}")

    expected_rule = policy.rule
    if expected_rule is None:
        if len(charter.rules) > 1:
            raise Invalid(
                "rule_required",
                f"the charter has {len(charter.rules)} rules; name the required one",
            )
        [expected_rule] = charter.rules
    if decision.proposal.rule != expected_rule:
        rule_name = quote_untrusted(decision.proposal.rule)
        raise Invalid("wrong_rule", f"it was decided under the rule {rule_name}")

    if policy.action is ANY_ACTION:
        return
    if document["action"] is None:
        raise Invalid("action_undisclosed", "the action is private, and was not disclosed")
    if encode_canonical(document["action"]["value"]) != encode_canonical(policy.action):
        raise Invalid("wrong_action", "the attested action differs from the expected action")


def _check_seal_time(sealed_at: int, now: int) -> None:
    if sealed_at > now + limits.MAX_CLOCK_SKEW_MS:
        skew_seconds = (sealed_at - now) // 1000
        raise Invalid(
            "future_date",
            f"it is dated {format_timestamp(sealed_at)}, {skew_seconds:,} s ahead of this clock",
        )
