"""The checks of a trail, and its report (spec/gate.md, "Trails")."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from vera_recount.argument_limits import ArgumentLimits
from vera_recount.attestation import (
    VerificationOptions,
    build_proposal_fields,
    build_result_fields,
    format_result,
    verify_attestation,
)
from vera_recount.capability import (
    Capability,
    Revocation,
    RootCapability,
    check_delegation,
    check_revocations,
    parse_delegation,
    parse_mint,
    parse_revocation,
    parse_root_capability,
)
from vera_recount.crypto import compute_digest, encode_canonical, is_signed_by
from vera_recount.errors import Reason, override_reason, require
from vera_recount.receipts import Event, Receipt, Run, list_runs, parse_receipt
from vera_recount.records import Record
from vera_recount.shapes import JsonObject, ObjectShape, has_shape, require_shape
from vera_recount.tally import Tally

TRAIL_KIND = "vera/trail"
MAX_CHAIN_LENGTH = 16

_TRAIL_SHAPE: ObjectShape = {
    "v": 1,
    "kind": TRAIL_KIND,
    "attestation": object,
    "mint": object,
    "delegations": list,
    "revocations": list,
    "receipts": list,
    "arguments": list,
    "sig": object,
}


@dataclass(frozen=True)
class CapabilityHistory:
    """The verified records that refer to one root capability."""

    root: RootCapability
    mint: Record | None
    capabilities: dict[str, Capability]  # the root and its delegations, by id
    revocations: list[Revocation]
    receipts: list[Receipt]
    disclosed_arguments: dict[str, JsonObject]  # by salted digest


@dataclass(frozen=True)
class Trail:
    """A trail that has passed every check. Its proposal may have been denied."""

    tally: Tally
    history: CapabilityHistory
    runs: list[Run]


def verify_trail(document: Any, options: VerificationOptions, gate_key: str) -> Trail:
    """Run the checks in the specification's order, and raise CheckError at the first failure."""
    require_shape(document, "the trail", _TRAIL_SHAPE)
    attestation = verify_attestation(document["attestation"], options)
    tally = attestation.tally
    sealed_bytes = encode_canonical(document, exclude=("sig",))
    require(
        is_signed_by(attestation.sealer, sealed_bytes, document["sig"]),
        f"the trail's 'sig' is not a signature of the sealer, {attestation.sealer}",
        Reason.BAD_SEAL,
    )
    with override_reason(Reason.NOT_A_CAPABILITY):
        root = parse_root_capability(attestation.action, tally.proposal, document["arguments"])
    require(
        root.gate_key == gate_key,
        f"the capability's 'gate' is {root.gate_key}; expected {gate_key}",
        Reason.WRONG_GATE,
    )
    with override_reason(Reason.BAD_RECORD):
        history = _parse_history(document, root, tally, options.council_id)
    with override_reason(Reason.BAD_OUTCOME):
        runs = list_runs(history.receipts)
    with override_reason(Reason.NOT_APPROVED):
        _check_approval(runs, history, tally, options.max_age_ms)
    with override_reason(Reason.OUT_OF_SCOPE):
        for run in runs:
            _check_run_scope(run, history)
        _check_disclosed_arguments(runs, history)
    with override_reason(Reason.OVERSPENT):
        _check_use_counts(runs, history)
    return Trail(tally, history, runs)


def _parse_history(
    document: JsonObject, root: RootCapability, tally: Tally, council_id: str
) -> CapabilityHistory:
    mint = None
    if document["mint"] is not None:
        mint = parse_mint(document["mint"], root, council_id)
    delegations = [parse_delegation(envelope, root) for envelope in document["delegations"]]
    revocations = [parse_revocation(envelope, root) for envelope in document["revocations"]]
    receipts = [parse_receipt(envelope, root) for envelope in document["receipts"]]

    records = [] if mint is None else [mint]
    records += [delegation.record for delegation in delegations]
    records += [revocation.record for revocation in revocations]
    records += [receipt.record for receipt in receipts]
    _check_uniqueness(records, root.gate_key)

    capabilities: dict[str, Capability] = {root.id: root}
    capabilities.update((delegation.id, delegation) for delegation in delegations)
    for delegation in delegations:
        check_delegation(delegation, capabilities)
    check_revocations(revocations, root, capabilities, tally.charter.member_keys)
    for receipt in receipts:
        if receipt.event is Event.STARTED:
            require(
                all(capability_id in capabilities for capability_id in receipt.call.chain_ids),
                f"the 'chain' of receipt {receipt.record.digest} has an id not in the trail",
            )

    require(
        has_shape(document["arguments"], [{"salt": str, "value": dict}]),
        "an item of 'arguments' does not consist of a string 'salt' and an object 'value'",
    )
    disclosed_arguments = {compute_digest(item): item["value"] for item in document["arguments"]}
    return CapabilityHistory(root, mint, capabilities, revocations, receipts, disclosed_arguments)


def _check_uniqueness(records: list[Record], gate_key: str) -> None:
    digests = set()
    gate_seqs = set()
    for record in records:
        require(record.digest not in digests, f"the record {record.digest} appears twice")
        digests.add(record.digest)
        if record.sender == gate_key:
            require(record.seq not in gate_seqs, f"two of the gate's records have seq {record.seq}")
            gate_seqs.add(record.seq)


def _check_approval(
    runs: list[Run], history: CapabilityHistory, tally: Tally, max_age_ms: int
) -> None:
    """Require a fresh approval at the mint of a standing capability, or at each run of a call."""
    if history.root.is_single_call:
        for run in runs:
            _require_fresh_approval(run.started_record, tally, max_age_ms)
    elif history.mint is None:
        require(not runs, "the standing capability has a run, but 'mint' is null")
    else:
        require(
            all(run.started_record.seq > history.mint.seq for run in runs),
            f"a run's 'seq' is below that of the mint, {history.mint.seq}",
        )
        _require_fresh_approval(history.mint, tally, max_age_ms)
        if history.root.is_time_limited:
            result = tally.recount_with_proposer(history.root.gate_key)
            require(
                result.is_approved,
                "the time-limited approval does not pass with the gate as its proposer "
                f"({result.reason})",
            )


def _require_fresh_approval(gate_record: Record, tally: Tally, max_age_ms: int) -> None:
    require(
        tally.result.is_approved,
        f"the gate acted on a proposal that is not approved ({tally.result.reason})",
    )
    staleness_reason = tally.get_staleness_reason(gate_record.timestamp, max_age_ms)
    require(
        staleness_reason is None,
        f"the approval was not fresh ({staleness_reason}) "
        f"when the gate acted on it at {gate_record.timestamp}",
    )


def _check_run_scope(run: Run, history: CapabilityHistory) -> None:
    call = run.call
    root = history.root
    description = f"the run {run.started_record.digest}"
    chain = [history.capabilities[capability_id] for capability_id in call.chain_ids]
    require(
        len(chain) <= MAX_CHAIN_LENGTH,
        f"the 'chain' of {description} has {len(chain)} links; the limit is {MAX_CHAIN_LENGTH}",
    )
    # `parse_receipt` has checked that the last link is the root.
    require(
        all(child.parent_id == parent.id for child, parent in pairwise(chain)),
        f"the 'chain' of {description} has a link that is not followed by its parent",
    )
    holder = chain[0].holder
    require(call.caller == holder, f"the 'caller' of {description} is not the holder, {holder}")
    require(call.tool == root.tool, f"the 'tool' of {description} is not the capability's")
    require(call.bundle == root.bundle, f"the 'bundle' of {description} is not {root.bundle}")
    started_at = run.started_record.timestamp
    expires_at = min(capability.expires_at for capability in chain)
    require(
        started_at < expires_at,
        f"{description} started at {started_at}, but its capability expired at {expires_at}",
    )
    if root.is_single_call:
        require(
            call.arguments_digest == root.call_arguments_digest,
            f"the 'arguments' of {description} are not those of the approved call",
        )


def _check_disclosed_arguments(runs: list[Run], history: CapabilityHistory) -> None:
    """Check disclosed arguments against the limits of each capability in their runs' chains."""
    if history.root.is_single_call:
        return
    limits_by_id = {
        capability.id: ArgumentLimits(capability.limit_entries)
        for capability in history.capabilities.values()
    }
    capability_ids_by_arguments = defaultdict(set)
    for run in runs:
        capability_ids_by_arguments[run.call.arguments_digest].update(run.call.chain_ids)
    for arguments_digest, arguments in history.disclosed_arguments.items():
        value_digests = {name: compute_digest(value) for name, value in arguments.items()}
        for capability_id in sorted(capability_ids_by_arguments[arguments_digest]):
            require(
                limits_by_id[capability_id].is_satisfied_by(arguments, value_digests),
                f"the arguments {arguments_digest} violate the limits of {capability_id}",
            )


def _check_use_counts(runs: list[Run], history: CapabilityHistory) -> None:
    run_counts: Counter[str] = Counter()
    for run in runs:
        run_counts.update(run.call.chain_ids)
    for capability_id, run_count in run_counts.items():
        max_uses = history.capabilities[capability_id].max_uses
        require(
            run_count <= max_uses,
            f"the capability {capability_id} has {run_count} runs, but allows {max_uses}",
        )


def build_trail_report(trail: Trail) -> JsonObject:
    history = trail.history
    return {
        "valid": True,
        "reason": "ok",
        "detail": f"{format_result(trail.tally)}.",
        "proposed": {
            **build_proposal_fields(trail.tally),
            "proposer": trail.tally.proposal.proposer,
            "gate": history.root.gate_key,
            "holder": history.root.holder,
            "tool": history.root.tool,
        },
        **build_result_fields(trail.tally),
        "executed": [_build_run_fields(run, history) for run in trail.runs],
        "revocations": [_build_revocation_fields(revocation) for revocation in history.revocations],
        "denials": sum(receipt.event is Event.DENIED for receipt in history.receipts),
    }


def _build_run_fields(run: Run, history: CapabilityHistory) -> JsonObject:
    has_disclosed_arguments = run.call.arguments_digest in history.disclosed_arguments
    return {
        "receipt": run.started_record.digest,
        "at": run.started_record.timestamp,
        "caller": run.call.caller,
        "outcome": "unknown" if run.outcome is None else run.outcome.value,
        "arguments_checked": history.root.is_single_call or has_disclosed_arguments,
    }


def _build_revocation_fields(revocation: Revocation) -> JsonObject:
    return {
        "capability": revocation.capability_id,
        "by": revocation.record.sender,
        "at": revocation.record.timestamp,
    }
