"""The end of a key's chain: finds it, signs after it, and stores that of the node's own key.

The `tip` table is outside the log, so that a log that lost its last lines cannot cause a fork.
"""

from collections.abc import Container, Sequence
from typing import NamedTuple, Self

from vera.directory.state import StateDatabase
from vera.log.index import Index
from vera.log.store import Store
from vera.system.clock import get_time_ms
from vera.wire.envelope import Draft, Envelope, sign_draft
from vera.wire.keys import Signer


class ChainTip(NamedTuple):
    seq: int  # 0 for an empty chain.
    link: str | None  # The `prev` field of the next envelope.

    @classmethod
    def from_envelope(cls, envelope: Envelope) -> Self:
        return cls(envelope.seq, envelope.link)


EMPTY_TIP = ChainTip(0, None)


def find_log_tip(store: Store, key: str, excluded_digests: Container[bytes] = ()) -> ChainTip:
    def select_tip(index: Index) -> ChainTip:
        for entry in index.list_chain(key, 1, newest_first=True):
            if entry.digest not in excluded_digests:
                item = store.read_item(entry)
                return ChainTip(entry.seq, item.link if item else None)
        return EMPTY_TIP

    return store.query_index(select_tip)


def sign_chain(drafts: Sequence[Draft], signer: Signer, tip: ChainTip) -> list[Envelope]:
    """Sign `drafts` as consecutive envelopes after `tip`."""
    envelopes = []
    for draft in drafts:
        envelope = sign_draft(draft, signer, tip.seq + 1, tip.link, get_time_ms())
        envelopes.append(envelope)
        tip = ChainTip.from_envelope(envelope)
    return envelopes


def load_tip(state: StateDatabase) -> ChainTip | None:
    rows = state.fetch_rows("SELECT seq, link FROM tip")
    return ChainTip(*rows[0]) if rows else None


def save_tip(state: StateDatabase, tip: ChainTip) -> None:
    with state.begin_transaction() as database:
        database.execute("REPLACE INTO tip VALUES (1, ?, ?)", (tip.seq, tip.link))
