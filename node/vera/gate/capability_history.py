"""Reads the mint, delegations, revocations and receipts of one root capability from the log."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from vera import limits
from vera.capability import records as capability_records
from vera.capability.enforcer import ReceiptEvent
from vera.capability.model import Capability
from vera.capability.receipts import Receipt
from vera.council.records import Proposal
from vera.errors import Invalid
from vera.governance.executions import ExecutionHistory
from vera.log.entries import Entry
from vera.log.index import EMPTY_EXTENT, Extent
from vera.log.store import Store
from vera.wire.canonical import Json
from vera.wire.envelope import Envelope, parse_records


class DelegatedCapability(NamedTuple):
    capability: Capability
    parent_id: str
    envelope: Envelope


class _UseCache(NamedTuple):
    """The uses recorded by the receipts in the log prefix `extent`."""

    extent: Extent
    chains_by_receipt: dict[str, list[str]]  # The `started` receipts with no outcome, in log order.
    use_counts: Counter[str]


def _create_use_cache() -> _UseCache:
    return _UseCache(EMPTY_EXTENT, {}, Counter())


@dataclass
class CapabilityHistory:
    store: Store
    proposal: Proposal
    action: Json
    root: Capability
    members: frozenset[str]  # The council's members under the proposal's charter.
    salted_limits: Json = None  # Of a time-limited approval, whose action has only their digest.
    _use_cache: _UseCache = field(default_factory=_create_use_cache)
    _mint_entry: Entry | None = None

    @property
    def is_call(self) -> bool:
        """Whether the root is for a single call, as opposed to a standing capability."""
        return bool(self.action["value"]["kind"] == capability_records.CALL_ACTION_KIND)

    @property
    def is_delegable(self) -> bool:
        """A delegation is public, so it would disclose the arguments of a private call."""
        return not self.is_call and self.salted_limits is None

    @property
    def executions(self) -> ExecutionHistory:
        return ExecutionHistory(self.store, self.proposal, self.root.audience)

    def find_mint(self, unexpired_at: int | None = None) -> Envelope | None:
        # The cached location is read again, because a repair or a recovery can remove the mint.
        if self._mint_entry is not None:
            mint = next(self.store.read_records([self._mint_entry]), None)
            if mint is not None and mint.fields["expires"] >= (unexpired_at or 0):
                return mint
        mint = self.executions.find_mint(unexpired_at)
        if mint is not None:
            digest = mint.digest.hex()
            self._mint_entry = self.store.query_index(
                lambda index: next(index.find_by_id(digest), None)
            )
        return mint

    def get_chain(self, capability_id: str) -> list[Capability]:
        """Return the capabilities from `capability_id` to the root.

        The result is empty if a link is missing or the chain is too long.
        """
        chain: list[Capability] = []
        while capability_id != self.root.id:
            delegated = self._find_delegation(capability_id)
            if delegated is None or len(chain) + 1 >= limits.MAX_CHAIN_LINKS:
                return []
            chain.append(delegated.capability)
            capability_id = delegated.parent_id
        return [*chain, self.root]

    def list_capabilities(self) -> list[Capability]:
        """Return the root, followed by the capabilities that were delegated from it."""
        return [self.root, *(delegated.capability for delegated in self.list_delegations())]

    def list_delegations(self) -> Iterator[DelegatedCapability]:
        """Yield each delegation that its parent's holder signed, in breadth-first order.

        Records from keys that hold no capability are never read.
        """
        if not self.is_delegable:
            return
        topic = capability_records.get_delegation_topic(self.root.id)
        parent_holders = {self.root.id: self.root.holder}
        for _ in range(limits.MAX_CHAIN_LINKS - 1):
            child_holders = {}
            for envelope in self.store.read_topic_records([topic], 0, set(parent_holders.values())):
                delegated = self._parse_delegation(envelope)
                if delegated and parent_holders.get(delegated.parent_id) == envelope.sender:
                    child_holders[delegated.capability.id] = delegated.capability.holder
                    yield delegated
            if not child_holders:
                return
            parent_holders = child_holders

    def get_authorized_revokers(self, chain: list[Capability]) -> set[str]:
        """Return the keys that may revoke the first capability of `chain`."""
        return {self.root.audience, *self.members, *(capability.holder for capability in chain)}

    def list_revocations(self, chain: list[Capability]) -> Iterator[tuple[str, Envelope]]:
        """Yield the revoked id and the envelope of each authorized revocation within `chain`."""
        indexes_by_id = {capability.id: index for index, capability in enumerate(chain)}
        topic = capability_records.get_revocation_topic(self.root.id)
        senders = self.get_authorized_revokers(chain)
        for envelope in self.store.read_topic_records([topic], 0, senders):
            for revocation in parse_records([envelope], capability_records.parse_revocation):
                index = indexes_by_id.get(revocation.capability_id)
                if revocation.root_id != self.root.id or index is None:
                    continue
                if envelope.sender in self.get_authorized_revokers(chain[index:]):
                    yield revocation.capability_id, envelope

    def read_receipts(self, start: int = 0, end: int | None = None) -> Iterator[Receipt]:
        return self.executions.read_receipts(start, end)

    def is_unused(self) -> bool:
        return not self.count_uses()[self.root.id]

    def count_uses(self, before_receipt: str | None = None) -> Counter[str]:
        """Count the uses of each capability, excluding `before_receipt` and later open ones."""
        with self.store.lock_for_reading():
            cache = self._update_use_cache()
            use_counts = cache.use_counts.copy()
            if before_receipt in cache.chains_by_receipt:
                for receipt_digest, chain in reversed(cache.chains_by_receipt.items()):
                    use_counts.subtract(chain)
                    if receipt_digest == before_receipt:
                        break
            return use_counts

    def _update_use_cache(self) -> _UseCache:
        """Add the receipts since the last update. The caller must hold the store's lock."""
        cache = self._use_cache
        extent = self.store.extent
        cached = cache.extent
        if cached != EMPTY_EXTENT and not self.store.has_prefix(
            cached.content_id, cached.line_count, cached.end_offset
        ):
            cache = _create_use_cache()  # The log was rewritten.
        # Reading all receipts first leaves the cache unchanged if a read fails.
        for receipt in list(self.read_receipts(cache.extent.line_count, extent.line_count)):
            if receipt.event == ReceiptEvent.STARTED:
                cache.chains_by_receipt[receipt.digest] = receipt.chain
                cache.use_counts.update(receipt.chain)
            elif receipt.event == ReceiptEvent.NOT_RUN:
                cache.use_counts.subtract(cache.chains_by_receipt.pop(receipt.use or "", ()))
            elif receipt.use is not None:
                cache.chains_by_receipt.pop(receipt.use, None)  # The use is final.
        self._use_cache = _UseCache(extent, cache.chains_by_receipt, cache.use_counts)
        return self._use_cache

    def _find_delegation(self, capability_id: str) -> DelegatedCapability | None:
        entry = self.store.query_index(lambda index: next(index.find_by_id(capability_id), None))
        envelope = self.store.read_envelope(entry) if entry else None
        return self._parse_delegation(envelope) if envelope else None

    def _parse_delegation(self, envelope: Envelope) -> DelegatedCapability | None:
        """Return None unless `envelope` is a well-formed delegation under this root."""
        try:
            delegation = capability_records.parse_delegation(envelope, envelope.fields)
            if delegation.root_id != self.root.id or not self.is_delegable:
                return None
            capability = capability_records.derive_capability(self.root, delegation)
        except Invalid:
            return None
        if capability is None:
            return None
        return DelegatedCapability(capability, delegation.parent_id, envelope)
