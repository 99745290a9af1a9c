"""Appends to a node's own chain, and recovers the chain after an accidental fork."""

from collections.abc import Callable, Sequence
from itertools import takewhile

from vera.directory.node_directory import NodeDirectory
from vera.directory.pending_key_change import check_not_retiring
from vera.errors import Refused
from vera.log.entries import Entry
from vera.log.index import Index
from vera.remedies import Remedy
from vera.sync.chain_tip import EMPTY_TIP, ChainTip, find_log_tip, load_tip, save_tip, sign_chain
from vera.sync.credential_check import check_drafts
from vera.sync.idempotency import IdempotencyKey
from vera.sync.outbox import Outbox
from vera.sync.relay_registry import RelayRegistry
from vera.sync.replacements import ReplacementTable
from vera.sync.settlements import SettlementTable
from vera.text.formatting import format_count
from vera.transparency import chain
from vera.wire.envelope import ATTACHMENT_MEMBERS, Draft, Envelope
from vera.wire.keys import encode_base64url
lazy from vera.sync.recovery import select_repeatable


class ChainWriter:
    def __init__(self, node_directory: NodeDirectory) -> None:
        self._node_directory = node_directory
        self._store = node_directory.store
        self._state = node_directory.state
        self._registry = RelayRegistry(self._state, self._store)
        self._replacements = ReplacementTable(self._state)
        self._outbox = Outbox(node_directory)

    def sign_drafts(
        self,
        drafts: Sequence[Draft],
        idempotency_key: IdempotencyKey | None = None,
        before_append: Callable[[Envelope], None] | None = None,
    ) -> list[Envelope]:
        """Sign `drafts` and append them to the log, which also puts them in the outbox.

        If `idempotency_key` has been used, returns only the envelope that was signed then.
        Otherwise `before_append` receives the last envelope, to store what it depends on.
        """
        signer = self._node_directory.identity.load_signer()
        check_drafts(drafts, encode_base64url(signer.seed))
        with self._store.lock_for_writing():
            previous_envelope = idempotency_key.find_envelope() if idempotency_key else None
            if previous_envelope:
                return [previous_envelope]
            check_not_retiring(self._node_directory.identity)
            self.check_unforked()
            envelopes = sign_chain(drafts, signer, self._find_newest_tip())
            if before_append:
                before_append(envelopes[-1])
            if idempotency_key:
                idempotency_key.save_envelope(envelopes[-1])
            self._outbox.reopen_from_seq(envelopes[0].seq)
            self._store.append_envelopes(envelopes)
            save_tip(self._state, ChainTip.from_envelope(envelopes[-1]))
            return envelopes

    def register_own_envelopes(self, envelopes: Sequence[Envelope]) -> None:
        """Update the outbox and the tip for `envelopes`, signed by this key in another directory.

        Call this before appending them to the log.
        """
        self._outbox.reopen_from_seq(min(envelope.seq for envelope in envelopes))
        newest_envelope = max(envelopes, key=lambda envelope: envelope.seq)
        saved_tip = load_tip(self._state)
        if saved_tip is None or saved_tip.seq < newest_envelope.seq:
            save_tip(self._state, ChainTip.from_envelope(newest_envelope))

    def reset_chain(self) -> None:
        with self._state.begin_transaction():
            save_tip(self._state, EMPTY_TIP)
            for relay in self._registry.list_relays():
                self._registry.save_acknowledged_seq(relay.number, 0)
                SettlementTable(self._state).delete_settlements(relay.number)

    def check_unforked(self) -> None:
        """Raise `Refused` if `recover_chain` must run before this node signs or pushes."""
        if stranded := self.list_stranded():
            raise Refused(
                f"this key also signed in another directory, so its chain forks at seq "
                f"{stranded[0].seq}; {format_count(len(stranded), 'local message')} "
                "cannot be published",
                Remedy.RECOVER_FORK,
                kind="own_fork",
            )
        if self._replacements.list_pending_envelopes():
            raise Refused("a recovery was interrupted", Remedy.RECOVER_CHAIN, kind="own_fork")

    def has_forked(self) -> bool:
        own_key = self._node_directory.key
        return self._store.query_index(lambda index: bool(index.find_first_fork(own_key)))

    def list_stranded(self) -> list[Envelope]:
        """Return the envelopes that a fork makes unpublishable.

        These are the unpublished envelopes, from the first that conflicts with another envelope
        of this key.
        """
        if not self.has_forked():
            return []
        unpublished = self._list_unpublished()
        abandoned_digests = self._outbox.list_abandoned()
        for index, envelope in enumerate(unpublished):
            if self._has_conflict(envelope, abandoned_digests):
                return unpublished[index:]
        return []

    def recover_chain(self) -> list[tuple[Envelope, Envelope | None]]:
        """Sign again the envelopes that are stranded or that every relay has permanently refused.

        Returns each such envelope with its replacement, or with None if it must not be repeated.
        """
        self._node_directory.identity.load_signer()
        with self._store.lock_for_writing():
            self._append_pending_replacements()
            stranded = self.list_stranded()
            originals = self._list_refused_by_all_relays() + stranded
            if not originals:
                return []
            stranded_digests = {envelope.digest for envelope in stranded}
            excluded_digests = self._outbox.list_abandoned() | stranded_digests
            tip = find_log_tip(self._store, self._node_directory.key, excluded_digests)
            replacements = self._sign_replacements(select_repeatable(self._store, originals), tip)
            pairs = [(original, replacements.get(original)) for original in originals]
            # One transaction saves the decision together with the signed replacements, so that a
            # crash neither loses nor duplicates a message.
            with self._state.begin_transaction():
                self._replacements.add_replacements(pairs, stranded_digests)
                save_tip(self._state, tip)
            self._append_pending_replacements()
            return pairs

    def _append_pending_replacements(self) -> None:
        replacements = self._replacements.list_pending_envelopes()
        if not replacements:
            return
        if not self._node_directory.lookup.find_envelope(replacements[0].id):
            self._outbox.reopen_from_seq(replacements[0].seq)
        self._store.append_envelopes(replacements)
        with self._state.begin_transaction():
            self._replacements.clear_pending_envelopes()
            save_tip(self._state, ChainTip.from_envelope(replacements[-1]))

    def _list_unpublished(self) -> list[Envelope]:
        """Return the envelopes that are in the outbox of every relay, in `seq` order."""
        relays = self._registry.list_relays()
        if not relays:
            return []
        entries = set(self._outbox.list_waiting(relays[0]))
        for relay in relays[1:]:
            entries.intersection_update(self._outbox.list_waiting(relay))
        sorted_entries = sorted(entries, key=lambda entry: (entry.seq, entry.position))
        return list(self._store.read_envelopes(sorted_entries))

    def _list_refused_by_all_relays(self) -> list[Envelope]:
        relays = self._registry.list_relays()
        if not relays:
            return []
        refusals_by_relay = [self._outbox.list_refused(relay) for relay in relays]
        # A relay that serves only part of its history returns the same refusal for an envelope
        # that it already stores in the unserved part. Signing it again would duplicate it.
        unserved_until = max(
            (relay.joined_at for relay in relays if relay.out_of_reach), default=-1
        )
        envelopes = []
        for digest in refusals_by_relay[0]:
            if all(digest in refusals for refusals in refusals_by_relay):
                envelope = self._node_directory.lookup.find_envelope(digest.hex())
                if envelope and envelope.ts > unserved_until:
                    envelopes.append(envelope)
        return envelopes

    def _has_conflict(self, envelope: Envelope, abandoned_digests: set[bytes]) -> bool:
        seq = envelope.seq

        def select_neighbors(index: Index) -> list[Entry]:
            entries = index.list_chain(envelope.sender, seq - 1)
            return [
                entry
                for entry in takewhile(lambda entry: entry.seq <= seq + 1, entries)
                if entry.digest != envelope.digest and entry.digest not in abandoned_digests
            ]

        neighbors = list(self._store.read_envelopes(self._store.query_index(select_neighbors)))
        predecessors = [neighbor for neighbor in neighbors if neighbor.seq == seq - 1]
        siblings = [neighbor for neighbor in neighbors if neighbor.seq == seq]
        successors = [neighbor for neighbor in neighbors if neighbor.seq == seq + 1]
        return chain.find_conflict(envelope, predecessors, siblings, successors) is not None

    def _find_newest_tip(self) -> ChainTip:
        """Return the saved tip, unless the log has an envelope with a higher `seq`."""
        saved_tip = load_tip(self._state)
        log_tip = find_log_tip(self._store, self._node_directory.key, self._outbox.list_abandoned())
        if saved_tip is not None and saved_tip.seq >= log_tip.seq:
            return saved_tip
        return log_tip

    def _sign_replacements(
        self, originals: list[Envelope], tip: ChainTip
    ) -> dict[Envelope, Envelope]:
        replacements = {}
        replacement_ids: dict[str, str] = {}
        for original in originals:
            draft = _build_replacement_draft(original, replacement_ids)
            [replacement] = sign_chain([draft], self._node_directory.signer, tip)
            self._node_directory.blobs.copy_blobs(original.id, replacement.id)
            tip = ChainTip.from_envelope(replacement)
            replacement_ids[original.id] = replacement.id
            replacements[original] = replacement
        return replacements


def _build_replacement_draft(original: Envelope, replacement_ids: dict[str, str]) -> Draft:
    """Copy `original`, with its reply and retraction targets mapped through `replacement_ids`."""
    fields = original.fields
    body = fields["body"]
    if original.retracted_id in replacement_ids:
        body["retracts"] = replacement_ids[body["retracts"]]
    refs = [replacement_ids.get(ref, ref) for ref in fields["refs"]]
    members = {name: fields[name] for name in ATTACHMENT_MEMBERS if name in fields}
    return Draft(
        original.type, original.topic, body, refs, fields.get("expires"), original.to, members
    )
