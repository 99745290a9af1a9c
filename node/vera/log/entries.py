"""The row types of `index.sqlite`."""

import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from hashlib import blake2b
from typing import NamedTuple

# The values of `envelopes.role`. They are plain integers, which sqlite3 binds faster than an enum.
MESSAGE_ROLE = 0
RETRACTION_ROLE = 1
RECORD_ROLE = 2
OTHER_RECIPIENTS_ROLE = 3  # a private message that the index's owner neither sent nor received
TOMBSTONE_ROLE = 4

ENTRY_COLUMNS = "position, offset, length, digest, seq"
# A condition on `senders`, whose parameter is a JSON array of keys.
KEY_IN_LIST = "key IN (SELECT value FROM json_each(?))"

# A segment is a range of consecutive positions. An index on a random or widely spread key has the
# segment before that key, so an append changes only the pages of the last segment, whatever the
# size of the log. A lookup must include `IN_ANY_SEGMENT`, and costs one seek for each segment.
SEGMENT_SIZE = 65_536
# Without the cast, the expression has no type affinity, and SQLite does not use its index for `IN`.
SEGMENT = f"CAST(position / {SEGMENT_SIZE} AS INTEGER)"
IN_ANY_SEGMENT = f"{SEGMENT} IN (SELECT number FROM segments)"


class Entry(NamedTuple):
    """The location of one envelope in the log."""

    position: int  # the zero-based index of its line
    offset: int  # in bytes
    length: int  # in bytes, without the line feed
    digest: bytes
    seq: int

    @property
    def id(self) -> str:
        return self.digest[:16].hex()


@dataclass(slots=True)
class Sender:
    """A row of `senders`, with the fields in column order."""

    number: int  # the row id, to which `envelopes.sender` refers
    key: str
    envelope_count: int = 0
    message_count: int = 0  # the count of envelopes with `MESSAGE_ROLE`, which an inbox lists
    last_seq: int = 0
    last_link: str = ""
    last_position: int = -1
    last_ts: int = 0
    last_message_seq: int = 0


@lru_cache(maxsize=1024)
def hash_topic(topic: str | None) -> int | None:
    """Return what the index stores for a message's topic, which must not outlast an erasure."""
    if topic is None:
        return None
    return int.from_bytes(blake2b(topic.encode(), digest_size=8).digest(), signed=True)


def select_entries(
    connection: sqlite3.Connection, clauses: str, *parameters: object
) -> Iterator[Entry]:
    """Query `envelopes`. `clauses` is the SQL that follows the table name."""
    cursor = connection.execute(f"SELECT {ENTRY_COLUMNS} FROM envelopes {clauses}", parameters)
    return map(Entry._make, cursor)
