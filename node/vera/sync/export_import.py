"""Transfers envelopes through a file, without a relay."""

import io
from collections.abc import Iterator
from itertools import islice
from typing import BinaryIO

from vera import limits
from vera.directory.node_directory import NodeDirectory
from vera.errors import StoreError
from vera.log import archive
from vera.log.entries import Entry
from vera.log.index import Index
from vera.log.line_reader import ProgressCallback
from vera.remedies import Remedy
from vera.sync.erasures import apply_erasures
from vera.sync.outbox import Outbox
from vera.sync.receiver import receive_lines
from vera.sync.results import ReceiveCounts
from vera.system.clock import get_time_ms
from vera.wire.tombstone import TOMBSTONE_PREFIX, Tombstone


def import_log(
    node_directory: NodeDirectory, file: BinaryIO, file_name: str, report_progress: ProgressCallback
) -> ReceiveCounts:
    """Verify and store the envelopes in `file`. `file_name` is used in error messages."""
    file_size = _get_file_size(file)
    total_counts = ReceiveCounts()
    tombstones: list[Tombstone] = []
    for lines in archive.read_archive(file, file_name):
        counts, results = receive_lines(node_directory, lines, "import")
        tombstones += [result for result in results if isinstance(result, Tombstone)]
        del results  # Otherwise two batches of envelopes are in memory at once.
        total_counts.add_counts(counts)
        if file_size:
            report_progress(file.tell(), file_size)
    if node_directory.store.has_open_erasures(include_deferred=True):
        apply_erasures(node_directory, retry_deferred=True)
    for tombstone in tombstones:
        if node_directory.store.find_tombstone(tombstone.target):
            total_counts.duplicates += 1
        else:
            total_counts.reasons["unauthorized_tombstone"] += 1
    return total_counts


def export_log(
    node_directory: NodeDirectory,
    file: BinaryIO,
    report_progress: ProgressCallback,
    *,
    bundle: bool,
) -> int:
    """Write the log to `file` as a bundle or as NDJSON, and return the number of envelopes."""
    if node_directory.store.is_damaged():
        raise StoreError(
            "the log is damaged, so an export would be incomplete",
            Remedy.REPAIR_LOG,
        )
    lines = _read_exportable_lines(node_directory, report_progress)
    if bundle:
        return archive.write_bundle(file, lines, get_time_ms())
    return archive.write_ndjson(file, lines)


def _read_exportable_lines(
    node_directory: NodeDirectory, report_progress: ProgressCallback
) -> Iterator[bytes]:
    """Yield every indexed line, except the abandoned branches of the node's own forks.

    Tombstones are omitted too, because an importer derives its own from the erasure records.
    """
    store = node_directory.store
    abandoned_digests = Outbox(node_directory).list_abandoned()
    line_count = store.query_index(lambda index: index.extent.line_count)
    position = 0

    def select_next_page(index: Index) -> list[Entry]:
        return list(islice(index.list_entries_from(position), limits.MAX_PAGE_ENVELOPES))

    with open(store.journal.path, "rb") as log_file:
        while position < line_count:
            entries = store.query_index(select_next_page)
            if not entries:
                return
            for entry in entries:
                if entry.digest not in abandoned_digests:
                    log_file.seek(entry.offset)
                    line = log_file.read(entry.length).strip()
                    if not line.startswith(TOMBSTONE_PREFIX):
                        yield line
            position = entries[-1].position + 1
            report_progress(position, line_count)


def _get_file_size(file: BinaryIO) -> int:
    """Return the size in bytes, or 0 if `file` is not seekable."""
    if not file.seekable():
        return 0
    original_offset = file.tell()
    size = file.seek(0, io.SEEK_END)
    file.seek(original_offset)
    return size
