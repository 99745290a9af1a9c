"""`search.sqlite`: the full-text index of the messages. It is a cache, built from the newest down.

The tokens of a private message are stored as keyed hashes, so that no file holds its plaintext.
The table `words` is the index, `unopened` lists the private messages that were skipped while the
key was locked, and `erased` lists the messages that were removed from the index.
"""

import math
import re
import sqlite3
import time
import unicodedata
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from hashlib import blake2b

from vera import limits
from vera.directory.node_directory import NodeDirectory
from vera.errors import InputError
from vera.log.message_index import SenderKeyAndEntry
from vera.log.store import is_corruption
from vera.messages import search_coverage
from vera.messages.message import decrypt_body
from vera.messages.search_coverage import SearchCoverage
from vera.system import files, sqlite
from vera.wire.canonical import Json
from vera.wire.envelope import Envelope

_SCHEMA_VERSION = 3
_SCHEMA = f"""
CREATE VIRTUAL TABLE IF NOT EXISTS words USING fts5(
    public, private, content='', columnsize=0, tokenize='ascii');
CREATE TABLE IF NOT EXISTS unopened (position INTEGER PRIMARY KEY);
INSERT INTO words (words, rank) VALUES ('secure-delete', 1);
CREATE TABLE IF NOT EXISTS erased (position INTEGER PRIMARY KEY);
{search_coverage.SCHEMA}
"""
_BATCH_LINES = 1_000

# Scripts without spaces (Thai, Lao, kana and CJK) have one token for each character. A term in
# such a script then matches as a phrase.
_UNSPACED_CHARACTERS = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff"
_TOKEN_PATTERN = re.compile(rf"[{_UNSPACED_CHARACTERS}]|[^\W_{_UNSPACED_CHARACTERS}]+")
_ACCENT_PATTERN = re.compile("[\u0300-\u036f]")
_TERM_PATTERN = re.compile(r'"[^"]*"|\S+')


class SearchIndex:
    def __init__(self, node_directory: NodeDirectory) -> None:
        self._identity = node_directory.identity
        self._store = node_directory.store
        self._path = node_directory.path / "search.sqlite"
        self.unsearched_end = 0

    def exists(self) -> bool:
        return self._path.exists()

    def update_index(self, timeout_seconds: float) -> bool:
        """Return whether all messages are now indexed. The timeout applies between batches."""
        deadline = time.monotonic() + timeout_seconds
        end = self._store.extent.line_count
        while end > 0:
            end, has_indexed = self._cover_lines_before(end)
            if has_indexed and time.monotonic() > deadline:
                break
        return end == 0

    def find_matches(
        self, search_text: str, end: int, timeout_seconds: float | None
    ) -> Generator[int]:
        """Return the positions before `end` of the messages that have every term, newest first.

        Iteration indexes lines as it reaches them. If it stops at the timeout, `unsearched_end` is
        where it stopped. A `timeout_seconds` of None selects a default. An invalid `search_text`
        raises `InputError` now.
        """
        expression = self._build_match_expression(search_text)
        if timeout_seconds is None:
            timeout_seconds = self._select_timeout(end)
        return self._generate_matches(expression, end, time.monotonic() + timeout_seconds)

    def delete_message(self, envelope: Envelope, position: int) -> None:
        """Remove every trace of a message's words. The caller must hold `search.lock`."""
        if not self._path.exists():
            return
        try:
            with self._open_database() as database:
                is_deleted = self._delete_words(database, envelope, position)
                sqlite.truncate_write_ahead_log(database)
        except sqlite3.DatabaseError:
            is_deleted = False
        if not is_deleted:
            sqlite.delete_database(self._path)  # The next search rebuilds it.

    def _delete_words(
        self, database: sqlite3.Connection, envelope: Envelope, position: int
    ) -> bool:
        """Return False if the words cannot be deleted without deleting the whole index."""
        coverage = SearchCoverage(database)
        if not coverage.is_valid(self._store, self._identity.key):
            return False
        query = """SELECT 1 FROM erased WHERE position = ?1
            UNION ALL SELECT 1 FROM unopened WHERE position = ?1"""
        is_skipped = database.execute(query, (position,)).fetchone() is not None
        is_listed = self._store.query_index(lambda index: index.messages.get_message(position))
        if is_skipped or not is_listed or not coverage.has_position(position):
            return True
        if envelope.to and not self._identity.is_signer_loaded:
            return False
        columns = self._build_columns(envelope)
        database.execute("BEGIN IMMEDIATE")
        with database:
            statement = (
                "INSERT INTO words (words, rowid, public, private) VALUES ('delete', ?, ?, ?)"
            )
            database.execute(statement, (position, *columns))
            # Deleting a row twice would corrupt an index that stores no content.
            database.execute("INSERT INTO erased VALUES (?)", (position,))
        return True

    def _select_timeout(self, end: int) -> float:
        with self._open_database() as database:
            coverage = SearchCoverage(database)
            is_valid = coverage.is_valid(self._store, self._identity.key)
            uncovered_count = coverage.count_uncovered(end) if is_valid else end
        if uncovered_count <= limits.MAX_LINES_INDEXED_BY_SEARCH:
            return math.inf
        return limits.DEFAULT_SEARCH_INDEXING_SECONDS

    def _generate_matches(self, expression: str, end: int, deadline: float) -> Generator[int]:
        query = """SELECT rowid FROM words WHERE words MATCH ? AND rowid >= ? AND rowid < ?
            ORDER BY rowid DESC"""
        line_count = end
        is_late = False
        while end > 0 and not is_late:
            start, has_indexed = self._cover_lines_before(end)
            is_late = has_indexed and time.monotonic() > deadline
            with self._open_database() as database:
                for (position,) in database.execute(query, (expression, start, end)):
                    yield position
            end = start
            if has_indexed:
                self._store.progress(line_count - end, line_count)
        self.unsearched_end = end

    def _build_match_expression(self, search_text: str) -> str:
        if len(search_text) > limits.MAX_QUERY_CHARS:
            raise InputError(
                f"a search query has at most {limits.MAX_QUERY_CHARS} characters, "
                f"not {len(search_text):,}"
            )
        clauses = []
        for term in _TERM_PATTERN.findall(search_text):
            if tokens := _split_tokens(term):
                public_phrase = " ".join(tokens)
                private_phrase = self._hash_tokens(tokens)
                clauses.append(f'(public: "{public_phrase}" OR private: "{private_phrase}")')
        if not clauses:
            raise InputError("the search query contains no word")
        return " AND ".join(clauses)

    def _cover_lines_before(self, end: int) -> tuple[int, bool]:
        """Return the start of the indexed lines that end at `end`, and whether that took work."""
        lock_path = self._path.with_suffix(".lock")
        with files.acquire_file_lock(lock_path), self._open_database() as database, database:
            database.execute("BEGIN IMMEDIATE")
            coverage = SearchCoverage(database)
            extent = self._store.extent
            if not coverage.is_valid(self._store, self._identity.key):
                database.execute("INSERT INTO words (words) VALUES ('delete-all')")
                database.execute("DELETE FROM unopened")
                database.execute("DELETE FROM erased")
                coverage.clear_ranges()
            if deferred_positions := self._list_deferred_positions(database):
                self._index_deferred_messages(database, deferred_positions)
                return end, True
            range_start, range_end = coverage.find_range(end)
            if range_end >= end:
                return range_start, False
            start = max(range_end, end - _BATCH_LINES)
            self._index_messages(
                database,
                self._store.query_index(
                    lambda index: index.messages.list_position_range(start, end)
                ),
            )
            coverage.add_range(start, end, extent, self._identity.key)
            return (range_start if start == range_end else start), True

    def _index_deferred_messages(self, database: sqlite3.Connection, positions: list[int]) -> None:
        for position in positions:
            database.execute("DELETE FROM unopened WHERE position = ?", (position,))
        rows = self._store.query_index(
            lambda index: list(map(index.messages.get_message, positions))
        )
        self._index_messages(database, filter(None, rows))

    def _index_messages(
        self, database: sqlite3.Connection, rows: Iterable[SenderKeyAndEntry]
    ) -> None:
        for _sender, entry in rows:
            if envelope := self._store.read_envelope(entry):
                self._index_message(database, entry.position, envelope)

    def _list_deferred_positions(self, database: sqlite3.Connection) -> list[int]:
        """Return a batch of the skipped private messages, if they can be decrypted now."""
        if not self._identity.is_signer_loaded:
            return []
        rows = database.execute("SELECT position FROM unopened LIMIT ?", (_BATCH_LINES,))
        return [position for (position,) in rows]

    def _index_message(
        self, database: sqlite3.Connection, position: int, envelope: Envelope
    ) -> None:
        if envelope.to and not self._identity.is_signer_loaded:
            database.execute("INSERT INTO unopened VALUES (?)", (position,))
            return
        statement = "INSERT INTO words (rowid, public, private) VALUES (?, ?, ?)"
        database.execute(statement, (position, *self._build_columns(envelope)))

    def _build_columns(self, envelope: Envelope) -> tuple[str, str]:
        """Return the values of `public` and `private`. A deletion must repeat them exactly."""
        reader = self._identity.get_reader((envelope.sender, *(envelope.to or ())))
        body, _ = decrypt_body(envelope, reader)
        text = " ".join(_extract_strings([envelope.topic, body]))
        public_text = ""
        private_text = ""
        if envelope.to:
            private_text = self._hash_tokens(_split_tokens(text))
        elif text.isascii():
            public_text = text  # SQLite's tokenizer gives the same tokens for ASCII.
        else:
            public_text = " ".join(_split_tokens(text))
        return public_text, private_text

    def _hash_tokens(self, tokens: list[str]) -> str:
        """Return the keyed hashes of `tokens` as a phrase, which is empty if the key is locked."""
        if not self._identity.is_signer_loaded:
            return ""
        compute_hash = partial(
            blake2b, key=self._identity.signer.seed, person=b"vera/search/v1", digest_size=8
        )
        return " ".join(compute_hash(token.encode()).hexdigest() for token in tokens)

    @contextmanager
    def _open_database(self) -> Iterator[sqlite3.Connection]:
        try:
            database = sqlite.open_cache(self._path, _SCHEMA, _SCHEMA_VERSION)
        except sqlite3.DatabaseError as error:
            if not is_corruption(error):
                raise
            sqlite.delete_database(self._path)
            database = sqlite.open_cache(self._path, _SCHEMA, _SCHEMA_VERSION)
        try:
            with closing(database):
                database.execute("PRAGMA secure_delete = ON")  # Freed space is overwritten.
                yield database
        except sqlite3.DatabaseError as error:
            if is_corruption(error):
                sqlite.delete_database(self._path)  # The next search rebuilds it.
            raise


def _split_tokens(text: str) -> list[str]:
    """Return the words of `text`, case-folded and without accents."""
    folded_text = unicodedata.normalize("NFKD", text).casefold()
    return _TOKEN_PATTERN.findall(_ACCENT_PATTERN.sub("", folded_text))


def _extract_strings(value: Json) -> Iterator[str]:
    """Yield the keys and scalars in `value`, except the key of a plain `{"text": ...}` object."""
    if isinstance(value, dict):
        value = [value["text"]] if value.keys() == {"text"} else [*value.keys(), *value.values()]
    if isinstance(value, list):
        for item in value:
            yield from _extract_strings(item)
    elif value is not None:
        yield str(value)
