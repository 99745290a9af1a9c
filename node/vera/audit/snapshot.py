"""A local snapshot of a relay: its log in `log.jsonl`, and its checkpoints in `copy.json`."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from vera import limits
from vera.directory.identity import Identity
from vera.errors import InputError, Invalid, Misconduct
from vera.log.line_reader import ProgressCallback
from vera.log.report import Problem
from vera.remedies import Remedy
from vera.sync.client.api import RelayApi
from vera.sync.client.connection import Connection
from vera.sync.client.legacy import LegacyClient
from vera.system import files
from vera.transparency.checkpoint import Checkpoint
from vera.wire import keys
from vera.wire.canonical import encode_indented
from vera.wire.tombstone import TOMBSTONE_PREFIX

FORMAT_VERSION = 1
_LOG_NAME = "log.jsonl"
_METADATA_NAME = "copy.json"


@dataclass
class Snapshot:
    directory: Path
    source: str  # the relay's URL, or the path of a saved snapshot
    is_live: bool  # downloaded by this audit, so an honest relay has signed no larger checkpoint
    key: str | None = None
    roots: frozenset[str] = frozenset()  # the relay's claim
    checkpoint: Checkpoint | None = None
    witnessed_checkpoints: list[Checkpoint] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)  # from the download or the load

    @property
    def log_path(self) -> Path:
        return self.directory / _LOG_NAME

    def move_files(self, destination_directory: Path) -> None:
        for name in (_LOG_NAME, _METADATA_NAME):
            (self.directory / name).replace(destination_directory / name)
        files.sync_directory(destination_directory)


def download_snapshot(
    url: str,
    directory: Path,
    progress: ProgressCallback,
    get_member_identity: Callable[[str], Identity] | None,
) -> Snapshot:
    """Download the relay at `url` into `directory`.

    Only checkpoint signatures are verified here. Lines are stored as served, so that the audit can
    report an invalid line by its number.
    """
    files.make_directory(directory)
    with Connection(url) as connection, files.open_atomic_writer(directory / _LOG_NAME) as log_file:
        snapshot = Snapshot(directory, connection.url, is_live=True)
        try:
            snapshot.key = connection.fetch_discovery().key
            if connection.has_private_relay() and get_member_identity:
                connection.identity = get_member_identity(connection.url)
            if connection.fetch_discovery().has_endpoint("log"):
                snapshot.roots = connection.fetch_member_discovery().roots
                _download_log(RelayApi(connection), snapshot, log_file, progress)
            else:
                _download_legacy_messages(LegacyClient(connection), snapshot, log_file)
        except Misconduct as error:
            snapshot.problems.append(Problem(error.kind, error.message))
    _write_metadata(snapshot)
    return snapshot


def has_snapshot(directory: Path) -> bool:
    return (directory / _METADATA_NAME).exists()


def load_snapshot(directory: Path) -> Snapshot:
    """Load a saved snapshot. Raises `InputError` if its files are missing or malformed."""
    snapshot = Snapshot(directory, str(directory), is_live=False)
    metadata_path = directory / _METADATA_NAME
    try:
        metadata = json.loads(metadata_path.read_bytes())
        files.require_format(metadata_path, metadata["v"], FORMAT_VERSION)
        snapshot.log_path.stat()  # raises if the log is missing
        if metadata["checkpoint"] is None:
            message = "the snapshot has no checkpoint, so its completeness cannot be verified"
            raise Invalid("unsigned_checkpoint", message)
        snapshot.checkpoint = Checkpoint.parse_self_signed(metadata["checkpoint"])
        snapshot.key = snapshot.checkpoint.relay
        snapshot.roots = frozenset(filter(keys.is_key, metadata.get("roots", ())))
        snapshot.witnessed_checkpoints = [
            Checkpoint.parse_and_verify(note, snapshot.key) for note in metadata["witnessed"]
        ]
    except Invalid as error:
        snapshot.problems.append(Problem(error.kind, error.message))
    except OSError, ValueError, TypeError, LookupError, AttributeError, RecursionError:
        raise InputError(
            f"{directory} is not a saved copy of a relay", Remedy.SAVE_SNAPSHOT
        ) from None
    return snapshot


def _write_metadata(snapshot: Snapshot) -> None:
    metadata = {
        "v": FORMAT_VERSION,
        "url": snapshot.source,
        "roots": sorted(snapshot.roots),
        "checkpoint": str(snapshot.checkpoint) if snapshot.checkpoint else None,
        "witnessed": [str(checkpoint) for checkpoint in snapshot.witnessed_checkpoints],
    }
    files.replace_file(snapshot.directory / _METADATA_NAME, encode_indented(metadata))


def _download_log(
    api: RelayApi, snapshot: Snapshot, log_file: BinaryIO, progress: ProgressCallback
) -> None:
    # The witnessed checkpoints are fetched first, so that the downloaded log covers all of them.
    snapshot.witnessed_checkpoints = api.fetch_witnessed_checkpoints()
    snapshot.checkpoint = api.fetch_page(0, 0).checkpoint
    log_size = snapshot.checkpoint.size
    position = 0
    while position < log_size:
        page_size = min(limits.MAX_BATCH_LINES, log_size - position)
        page = api.fetch_page(position, page_size)
        lines = page.lines
        if page.checkpoint.size > log_size and any(map(_is_tombstone, lines)):
            # The line may have been erased during the download, by a record beyond `log_size`.
            snapshot.checkpoint = page.checkpoint
            log_size = page.checkpoint.size
        if not lines:
            message = f"its checkpoint has {log_size:,} lines, but it serves only {position:,}"
            raise Invalid("withheld", message)
        log_file.write(b"\n".join([*lines, b""]))
        position += len(lines)
        progress(position, log_size)


def _is_tombstone(line: bytes) -> bool:
    return line.startswith(TOMBSTONE_PREFIX)


def _download_legacy_messages(client: LegacyClient, snapshot: Snapshot, log_file: BinaryIO) -> None:
    for page in client.fetch_pages(None):
        # An indented envelope must become one line. A tab is equivalent whitespace in JSON.
        log_file.writelines(text.replace(b"\n", b"\t") + b"\n" for text in page.lines)
        if page.out_of_reach:
            snapshot.problems.append(Problem("out_of_reach", page.out_of_reach))
