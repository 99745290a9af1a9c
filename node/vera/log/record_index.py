"""Queries on the records in `index.sqlite`: the envelopes whose topic starts with `vera/`."""

import json
import sqlite3
from collections.abc import Collection, Sequence
from itertools import islice

from vera.log.entries import KEY_IN_LIST, RECORD_ROLE, Entry, select_entries

_RECORDS_PER_PAGE = 500
# The unary plus prevents SQLite from choosing an index on `sender`.
_SENDER_IN_LIST = f"+sender IN (SELECT number FROM senders WHERE {KEY_IN_LIST})"
_RECORDS_OF_TOPIC = f"INDEXED BY records WHERE role = {RECORD_ROLE} AND topic = ?"


class RecordIndex:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def list_latest_records(self, topic: str, senders: Collection[str]) -> list[Entry]:
        """Return the record with the highest `seq` of each of `senders`."""
        query = f"""SELECT position, offset, length, digest, max(seq) FROM envelopes
            {_RECORDS_OF_TOPIC} AND {_SENDER_IN_LIST} GROUP BY +sender"""
        rows = self._connection.execute(query, (topic, json.dumps(list(senders))))
        return list(map(Entry._make, rows))

    def list_records(
        self, topics: Sequence[str], start_position: int, senders: Collection[str] | None = None
    ) -> list[Entry]:
        """Return the records of `topics` in log order, from `start_position` inclusive."""
        clauses = f"{_RECORDS_OF_TOPIC} AND position >= ?"
        parameters: list[object] = [start_position]
        if senders is not None:
            clauses += f" AND {_SENDER_IN_LIST}"
            parameters.append(json.dumps(list(senders)))
        entries: list[Entry] = []
        for topic in topics:
            entries.extend(select_entries(self._connection, clauses, topic, *parameters))
        return sorted(entries)

    def list_newest_records(
        self, topic: str, senders: Collection[str], unexpired_at: int | None, end_position: int
    ) -> list[Entry]:
        """Return one page of records in descending order, from `end_position` exclusive."""
        parameters: list[object] = [topic]
        if unexpired_at is None:
            clauses = _RECORDS_OF_TOPIC
        else:
            clauses = """WHERE position IN
                (SELECT place FROM expiring WHERE topic = ? AND expires >= ?)"""
            parameters.append(unexpired_at)
        clauses += " AND position < ?"
        parameters.append(end_position)
        if len(senders) > _RECORDS_PER_PAGE:
            # Testing each record's sender costs less than looking up all of `senders`.
            query = f"""SELECT position, offset, length, digest, seq,
                (SELECT key FROM senders WHERE number = sender)
                FROM envelopes {clauses} ORDER BY position DESC"""
            rows = self._connection.execute(query, parameters)
            entries = (Entry._make(row[:-1]) for row in rows if row[-1] in senders)
            return list(islice(entries, _RECORDS_PER_PAGE))
        clauses += f" AND {_SENDER_IN_LIST} ORDER BY position DESC LIMIT {_RECORDS_PER_PAGE}"
        parameters.append(json.dumps(list(senders)))
        return list(select_entries(self._connection, clauses, *parameters))

    def list_all_records(self, start_position: int) -> list[Entry]:
        clauses = f"NOT INDEXED WHERE position >= ? AND role = {RECORD_ROLE}"
        return list(select_entries(self._connection, clauses, start_position))

    def list_record_positions(self, topic_prefix: str) -> list[int]:
        query = f"""SELECT position FROM envelopes INDEXED BY records
            WHERE role = {RECORD_ROLE} AND topic BETWEEN ?1 AND ?1 || '~' ORDER BY position"""
        return [position for (position,) in self._connection.execute(query, (topic_prefix,))]
