"""Decides whether a retired key signed an envelope before its retirement.

Dates cannot show that. An envelope counts only if the chain leads from it to the accepted tip.
"""

from itertools import groupby

from vera.log.index import Index
from vera.log.store import Store
from vera.trust.access_policy import AccessPolicy
from vera.trust.key_records import AcceptedTip
from vera.wire.envelope import Envelope


class AcceptedHistory:
    """The result for a forked chain is cached, so use an instance for one query only."""

    def __init__(self, store: Store, policy: AccessPolicy) -> None:
        self._store = store
        self._policy = policy
        self._links_by_key: dict[str, set[str]] = {}

    def get_author(self, envelope: Envelope) -> str | None:
        """Return the current key of the party that stands behind `envelope`, if any does."""
        sender = envelope.sender
        if not self._policy.is_retired(sender):
            return sender
        tip = self._policy.successions.tips.get(sender)
        if tip is None or envelope.seq > tip.seq:
            return None
        is_accepted = self._store.query_index(
            lambda index: self._leads_to_tip(index, envelope, tip)
        )
        return self._policy.get_current_key(sender) if is_accepted else None

    def _leads_to_tip(self, index: Index, envelope: Envelope, tip: AcceptedTip) -> bool:
        sender = index.get_sender(tip.key)
        is_tip_last = sender is not None and sender.last_link == tip.link
        if is_tip_last and self._store.has_linear_chain(tip.key):
            return True
        if tip.key not in self._links_by_key:
            self._links_by_key[tip.key] = self._collect_links(index, tip)
        return envelope.link in self._links_by_key[tip.key]

    def _collect_links(self, index: Index, tip: AcceptedTip) -> set[str]:
        """Follow `prev` from `tip`. A tombstone has none, so its predecessor must be unique."""
        links: set[str] = set()
        expected_link: str | None = tip.link
        entries = index.list_chain(tip.key, 1, newest_first=True)
        expected_seq = tip.seq
        for seq, seq_entries in groupby(entries, key=lambda entry: entry.seq):
            if seq > tip.seq:
                continue
            items = filter(None, map(self._store.read_item, seq_entries))
            matches = [item for item in items if expected_link in (None, item.link)]
            if seq != expected_seq or len({item.link for item in matches}) != 1:
                break
            links.add(matches[0].link)
            expected_link, expected_seq = matches[0].prev, seq - 1
        return links | {expected_link} if expected_link else links
