"""Finds when a gate acted on a decision, and which ballots it counted at that time."""

from collections.abc import Iterator
from dataclasses import dataclass

from vera.capability import records as capability_records
from vera.capability.enforcer import ReceiptEvent
from vera.capability.receipts import Receipt, get_receipt_topic, parse_receipt
from vera.council.decision import Decision
from vera.council.records import Proposal
from vera.governance.repository import CouncilRepository
from vera.log.store import Store
from vera.wire.envelope import Envelope, parse_records


def find_root_revokers(store: Store, root_id: str) -> set[str]:
    """Return every key that has signed a revocation of `root_id`, whether authorized or not."""
    expected_revocation = capability_records.Revocation(root_id, root_id)
    envelopes = store.read_topic_records([capability_records.get_revocation_topic(root_id)], 0)
    return {
        envelope.sender
        for envelope in envelopes
        if expected_revocation in parse_records([envelope], capability_records.parse_revocation)
    }


@dataclass(frozen=True)
class ExecutionHistory:
    """The mint and the receipts that the key `gate` signed for `proposal`."""

    store: Store
    proposal: Proposal
    gate: str

    def find_mint(self, unexpired_at: int | None = None) -> Envelope | None:
        topic = capability_records.get_mint_topic(self.proposal.council)
        encoded_digest = self.proposal.digest.encode()
        for envelope in self.store.read_newest_records([topic], [self.gate], unexpired_at):
            if encoded_digest not in envelope.line:
                continue  # A substring test is much cheaper than parsing.
            if self.proposal.digest in parse_records([envelope], capability_records.parse_mint):
                return envelope
        return None

    def read_receipts(self, start: int = 0, end: int | None = None) -> Iterator[Receipt]:
        """Yield the receipts at log positions from `start` up to `end`."""
        root_digest = self.proposal.digest
        envelopes = self.store.read_topic_records(
            [get_receipt_topic(root_digest)], start, [self.gate], end
        )
        for receipt in parse_records(envelopes, parse_receipt):
            if receipt.chain[-1:] == [root_digest]:
                yield receipt

    def find_first_run(self) -> Receipt | None:
        """Return the first `started` receipt that no `not_run` receipt cancels."""
        started_receipts: dict[str | None, Receipt] = {}
        for receipt in self.read_receipts():
            if receipt.event == ReceiptEvent.STARTED:
                started_receipts[receipt.digest] = receipt
            elif receipt.event == ReceiptEvent.NOT_RUN:
                started_receipts.pop(receipt.use, None)
            elif receipt.event in (ReceiptEvent.SUCCEEDED, ReceiptEvent.FAILED):
                first_digest = next(iter(started_receipts), "")
                if receipt.use == first_digest:
                    break  # avoids reading every receipt of a standing capability
        return next(iter(started_receipts.values()), None)

    def recount_at_execution(self, repository: CouncilRepository, latest: Decision) -> Decision:
        """Return the decision as the gate counted it for its mint or its first run.

        Returns `latest` if the gate has done neither, or if those ballots do not approve.
        """
        first_run = self.find_first_run()
        mint = None if self.proposal.sealed else self.find_mint()
        if mint is not None:
            record_digest = mint.digest.hex()
            ballot_digests = mint.fields["body"].get("ballots")
        elif first_run is not None:
            record_digest = first_run.digest
            ballot_digests = first_run.ballots
        else:
            return latest
        if ballot_digests is None:
            position = self.store.find_position(record_digest)
            decision = repository.count_ballots(latest.charter, self.proposal, before=position)
        else:
            decision = repository.count_ballots(
                latest.charter, self.proposal, only_digests=set(ballot_digests)
            )
        if not decision.approved:
            return latest
        decision.executed_at = first_run.ts if first_run else None
        decision.superseding_count = latest
        return decision
