"""`PasskeyBallotCache`: reads and verifies each stored passkey ballot once.

Any key that may post can add invalid ballots and copies, so a count reads only the new records.
If a proposal has many, a file also lets later processes skip them.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from vera.council import passkey_ballots
from vera.council.charter import Charter
from vera.council.records import Proposal
from vera.council.tally import Ballot
from vera.errors import Invalid
from vera.log.entries import Entry
from vera.log.index import Extent
from vera.log.store import Store
from vera.system import files
from vera.wire.envelope import parse_records

_MAX_CACHED_PROPOSALS = 20_000
_MIN_RECORDS_TO_SAVE = 32  # fewer records are verified again by each process
_FILE_FORMAT = 1


class _VerifiedBallots(NamedTuple):
    extent: Extent
    # The position and the content of each ballot's first valid copy, by the ballot's digest.
    ballots: dict[str, tuple[int, Ballot]]
    unsaved_count: int  # the invalid records and copies that the file does not cover


class PasskeyBallotCache:
    def __init__(self, store: Store) -> None:
        self._store = store
        # Keyed by the proposal's digest, which commits to the charter. Threads share the entries,
        # so an entry is replaced and never modified.
        self._entries: dict[str, _VerifiedBallots] = {}

    def list_ballots(
        self, charter: Charter, proposal: Proposal, before: int | None
    ) -> list[Ballot]:
        """Return the valid passkey ballots; with `before`, those at a lower position."""
        return [
            ballot
            for position, ballot in self._read_ballots(charter, proposal).values()
            if before is None or position < before
        ]

    def _read_ballots(self, charter: Charter, proposal: Proposal) -> dict[str, tuple[int, Ballot]]:
        store = self._store
        extent = store.extent
        cached = self._entries.get(proposal.digest)
        if cached and store.has_prefix(*cached.extent.prefix):
            start_position, ballots = cached.extent.line_count, dict(cached.ballots)
            unsaved_count = cached.unsaved_count
        else:
            start_position, ballots, unsaved_count = 0, {}, 0
        topic = passkey_ballots.get_passkey_ballot_topic(proposal.digest)
        entries = store.query_index(
            lambda index: index.records.list_records([topic], start_position)
        )
        if not entries:
            return ballots
        if start_position == 0 and len(entries) >= _MIN_RECORDS_TO_SAVE:
            unchecked_entries = self._drop_rejected_entries(proposal, entries)
        else:
            unchecked_entries = entries
        unsaved_count += len(unchecked_entries)
        for entry in unchecked_entries:
            envelopes = store.read_records([entry])
            for record in parse_records(envelopes, passkey_ballots.parse_passkey_ballot):
                if record.statement.digest in ballots:
                    continue
                with suppress(Invalid):
                    ballot = passkey_ballots.verify_passkey_ballot(record, charter, proposal)
                    ballots[ballot.digest] = entry.position, ballot
                    unsaved_count -= 1
        if unsaved_count >= _MIN_RECORDS_TO_SAVE:
            self._save_positions(proposal, extent, [position for position, _ in ballots.values()])
            unsaved_count = 0
        if len(self._entries) >= _MAX_CACHED_PROPOSALS:
            self._entries.clear()
        self._entries[proposal.digest] = _VerifiedBallots(extent, ballots, unsaved_count)
        return ballots

    def _get_path(self, proposal: Proposal) -> Path:
        return self._store.directory / "passkey-ballots" / f"{proposal.digest}.json"

    def _save_positions(self, proposal: Proposal, extent: Extent, positions: list[int]) -> None:
        content = {"v": _FILE_FORMAT, "extent": extent.prefix, "positions": positions}
        path = self._get_path(proposal)
        with suppress(OSError):  # the count is the same without the file
            path.parent.mkdir(mode=0o700, exist_ok=True)
            files.replace_file(path, json.dumps(content).encode())

    def _drop_rejected_entries(self, proposal: Proposal, entries: list[Entry]) -> list[Entry]:
        """Apply the saved file, unless it is unreadable or describes another log."""
        with suppress(OSError, ValueError, TypeError, LookupError):
            content = json.loads(self._get_path(proposal).read_bytes())
            content_id, line_count, end_offset = content["extent"]
            positions = set(content["positions"])
            is_current = self._store.has_prefix(content_id, line_count, end_offset)
            if content["v"] == _FILE_FORMAT and is_current:
                return [
                    entry
                    for entry in entries
                    if entry.position >= line_count or entry.position in positions
                ]
        return entries
