"""A gate's receipts, and the runs that they record (spec/gate.md, "Receipts")."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from vera_recount.capability import BALLOTS_MEMBER_SHAPE, RootCapability
from vera_recount.errors import CheckError, require
from vera_recount.records import Record, format_topic, verify_record
from vera_recount.shapes import DIGEST, KEY, NONCE, ObjectShape


class Event(StrEnum):
    CHECKED = "checked"
    DENIED = "denied"
    STARTED = "started"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    NOT_RUN = "not_run"


@dataclass(frozen=True)
class Call:
    """The members that must be equal in a `started` receipt and in its outcome."""

    caller: str | None
    tool: str
    bundle: str
    arguments_digest: str
    chain_ids: list[str]  # from the presented capability to the root


@dataclass(frozen=True)
class Receipt:
    record: Record
    event: Event
    call: Call
    started_digest: str | None  # for an outcome, the digest of its `started` receipt


@dataclass(frozen=True)
class Run:
    """A call that started, and that no `not_run` receipt cancels."""

    started_record: Record
    call: Call
    outcome: Event | None  # None if no receipt records the outcome


_OUTCOME_EVENTS = (Event.SUCCEEDED, Event.FAILED, Event.NOT_RUN)
_BODY_SHAPE: ObjectShape = {
    "event": tuple(event.value for event in Event),
    "reason": str,
    "caller": (None, KEY),
    "tool": str,
    "bundle": DIGEST,
    "arguments": DIGEST,
    "chain": [DIGEST],
    "use": (None, DIGEST),
}
_STARTED_OPTIONAL_SHAPE = BALLOTS_MEMBER_SHAPE | {"nonce": NONCE}


def parse_receipt(envelope: Any, root: RootCapability) -> Receipt:
    record = verify_record(
        envelope,
        "a receipt",
        body_shape=_BODY_SHAPE,
        optional_body_shape=_STARTED_OPTIONAL_SHAPE,
        header_shape={"from": root.gate_key, "topic": format_topic("receipt", root.id)},
    )
    body = record.body
    event = Event(body["event"])
    description = f"the '{event}' receipt {record.digest}"
    chain_ids = body["chain"]
    require(
        chain_ids and chain_ids[-1] == root.id,
        f"the 'chain' of {description} does not end with the root, {root.id}",
    )
    if event in _OUTCOME_EVENTS:
        require(body["use"] is not None, f"the 'use' of {description} must be a digest")
    else:
        require(body["use"] is None, f"the 'use' of {description} must be null")
    if event is not Event.STARTED:
        for name in _STARTED_OPTIONAL_SHAPE:
            require(name not in body, f"{description} has '{name}', which only 'started' allows")
    call = Call(
        caller=body["caller"],
        tool=body["tool"],
        bundle=body["bundle"],
        arguments_digest=body["arguments"],
        chain_ids=chain_ids,
    )
    return Receipt(record, event, call, started_digest=body["use"])


def list_runs(receipts: Sequence[Receipt]) -> list[Run]:
    """Match each outcome with its `started` receipt, and return the runs in order of `seq`."""
    started_receipts = {
        receipt.record.digest: receipt for receipt in receipts if receipt.event is Event.STARTED
    }
    outcomes: dict[str, Event] = {}
    for receipt in receipts:
        digest = receipt.started_digest
        if digest is None:
            continue
        if digest not in started_receipts:
            raise CheckError(f"an outcome's 'use', {digest}, is not a 'started' receipt")
        require(
            receipt.call == started_receipts[digest].call,
            f"an outcome describes a different call than its 'started' receipt, {digest}",
        )
        require(digest not in outcomes, f"the 'started' receipt {digest} has two outcomes")
        outcomes[digest] = receipt.event

    runs = []
    for digest, receipt in started_receipts.items():
        outcome = outcomes.get(digest)
        if outcome is not Event.NOT_RUN:
            runs.append(Run(receipt.record, receipt.call, outcome))
    return sorted(runs, key=lambda run: run.started_record.seq)
