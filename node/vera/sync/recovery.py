"""Decides which unpublished envelopes a recovery may sign again."""

from collections.abc import Sequence

from vera.capability.enforcer import OUTCOMES, ReceiptEvent
from vera.capability.receipts import parse_receipt
from vera.log.store import Store
from vera.wire.envelope import Envelope, parse_records

_RECEIPT_TOPIC_PREFIX = "vera/receipt/"
# Signing these records again would change their timestamps, and could contradict what the key
# signed elsewhere.
_UNREPEATABLE_TOPIC_PREFIXES = ("vera/ballot/", "vera/mint/")


def select_repeatable(store: Store, unpublished: Sequence[Envelope]) -> list[Envelope]:
    """Return `unpublished` without its ballots, mints and receipts.

    A receipt is kept if it is the outcome of a run that has a published start but no published
    outcome.
    """
    unpublished_digests = {envelope.digest.hex() for envelope in unpublished}
    repeatable = []
    for envelope in unpublished:
        topic = envelope.topic or ""
        if topic.startswith(_RECEIPT_TOPIC_PREFIX):
            if _is_missing_outcome(store, envelope, unpublished_digests):
                repeatable.append(envelope)
        elif not topic.startswith(_UNREPEATABLE_TOPIC_PREFIXES):
            repeatable.append(envelope)
    return repeatable


def _is_missing_outcome(store: Store, envelope: Envelope, unpublished_digests: set[str]) -> bool:
    """Return whether `envelope` is the only outcome of a run whose start is published."""
    receipt = next(parse_records([envelope], parse_receipt), None)
    if receipt is None or receipt.event not in OUTCOMES:
        return False
    topic_envelopes = store.read_topic_records([envelope.topic or ""], 0, [envelope.sender])
    topic_receipts = parse_records(topic_envelopes, parse_receipt)
    published = [other for other in topic_receipts if other.digest not in unpublished_digests]
    has_start = any(
        other.event == ReceiptEvent.STARTED and other.digest == receipt.use for other in published
    )
    has_outcome = any(other.use == receipt.use for other in published)
    return has_start and not has_outcome
