"""`StandingCandidates`: the ids that may be a council's standing capabilities.

Most unexpired proposals and mints are for other things. Each is read once, not by every listing.
"""

import threading
from collections.abc import Iterable

from vera.capability import records as capability_records
from vera.council import records as council_records
from vera.log.index import EMPTY_EXTENT
from vera.log.store import Store
from vera.wire.canonical import to_safe_integer
from vera.wire.envelope import Envelope, parse_records


class StandingCandidates:
    def __init__(self, store: Store, council_id: str) -> None:
        self._store = store
        self._mint_topic = capability_records.get_mint_topic(council_id)
        self._topics = [council_records.get_proposal_topic(council_id, "", ""), self._mint_topic]
        self._lock = threading.Lock()
        self._senders: set[str] | None = None
        self._extent = EMPTY_EXTENT
        self._updated_at = 0
        # The latest expiry of each id's records, by topic and in log order.
        self._expiries: dict[str, dict[str, int]] = {}

    def list_ids(self, senders: set[str], now: int) -> list[str]:
        """Return the ids of unexpired mints and then of public proposals, each newest first."""
        with self._lock:
            self._read_new_records(senders, now)
            ids: list[str] = []
            for topic in reversed(self._topics):
                unexpired = {key: end for key, end in self._expiries[topic].items() if end >= now}
                self._expiries[topic] = unexpired
                ids += reversed(unexpired)
            return list(dict.fromkeys(ids))

    def discard_id(self, candidate_id: str) -> None:
        """Omit an id that is known not to be a standing capability."""
        with self._lock:
            for expiries in self._expiries.values():
                expiries.pop(candidate_id, None)

    def _read_new_records(self, senders: set[str], now: int) -> None:
        store = self._store
        extent = store.extent
        is_current = (
            senders == self._senders
            and now >= self._updated_at
            and store.has_prefix(*self._extent.prefix)
        )
        self._senders = None  # After an exception, the next listing reads every record again.
        for topic in self._topics:
            envelopes: Iterable[Envelope]
            if is_current:
                envelopes = store.read_topic_records([topic], self._extent.line_count, senders)
            else:
                self._expiries[topic] = {}
                envelopes = reversed(list(store.read_newest_records([topic], senders, now)))
            expiries = self._expiries[topic]
            for envelope in envelopes:
                expires = to_safe_integer(envelope.fields.get("expires")) or 0
                for candidate_id in self._parse_ids(envelope):
                    expiries[candidate_id] = max(expires, expiries.pop(candidate_id, 0))
        self._senders, self._extent, self._updated_at = senders, extent, now

    def _parse_ids(self, envelope: Envelope) -> Iterable[str]:
        if envelope.topic == self._mint_topic:
            return parse_records([envelope], capability_records.parse_mint)
        proposals = parse_records([envelope], council_records.parse_proposal)
        return [proposal.digest for proposal in proposals if not proposal.sealed]
