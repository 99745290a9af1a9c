"""Uploads the blobs of a node's own messages to one relay, each before its envelope.

A failed upload never blocks other messages. If it was interrupted, its message stays in the outbox.
If it was refused, its message is published without it. Either way, a file in `retry-N` has the
failure, and every sync reports it until the upload succeeds or the message is retracted.
"""

import json
import os
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from vera import limits
from vera.directory.node_directory import NodeDirectory
from vera.errors import Misconduct, Refused, StoreError, Unreachable, VeraError
from vera.sync.client.connection import Connection
from vera.sync.relay_registry import Relay
from vera.system import files
from vera.system.clock import get_time_ms
from vera.wire.attachment import list_blobs
from vera.wire.envelope import ID_PATTERN, Envelope
lazy from vera.sync.client.blobs import BlobApi

# The same upload would be refused again.
_PERMANENT_KINDS = ("bad_digest", "erased", "blob_missing")


class _Failure(NamedTuple):
    kind: str
    message: str
    hint: str | None
    retry_at: int

    def build_error(self) -> VeraError:
        error_class = Unreachable if self.kind == Unreachable.kind else Refused
        return error_class(self.message, self.hint, kind=self.kind)


class BlobUploader:
    """With `is_urgent`, it ignores retry delays and waits for another process's upload."""

    def __init__(
        self, node_directory: NodeDirectory, relay: Relay, connection: Connection, is_urgent: bool
    ) -> None:
        self.errors: dict[str, VeraError] = {}  # By message id.
        self._node_directory = node_directory
        self._blob_files = node_directory.blobs
        self._relay = relay
        self._connection = connection
        self._is_urgent = is_urgent
        self._attempted_ids: set[str] = set()

    def upload_blobs(self, envelope: Envelope) -> bool:
        """Upload the blobs of `envelope`, if any. Return whether it may now be published."""
        if not list_blobs(envelope):
            return True
        self._attempted_ids.add(envelope.id)
        retry_path = _get_retry_directory(self._node_directory, self._relay) / envelope.id
        if self._is_retracted(envelope):
            retry_path.unlink(missing_ok=True)
            return True
        failure = _read_failure(retry_path)
        if failure and not self._is_urgent and _is_delayed(failure):
            self.errors[envelope.id] = failure.build_error()
        else:
            with ExitStack() as stack:
                if not self._acquire_upload_lock(stack):
                    return False  # The process that holds the lock publishes the message.
                self._attempt_upload(envelope, retry_path, has_failed=failure is not None)
        return not isinstance(self.errors.get(envelope.id), Unreachable)

    def retry_uploads(self) -> None:
        """Upload the blobs that the relay still lacks, although it may have their messages."""
        if not self._blob_files.directory.exists():
            return
        self._blob_files.discard_abandoned_staging()
        retry_directory = _get_retry_directory(self._node_directory, self._relay)
        for path in sorted(retry_directory.glob("*")):
            if ID_PATTERN.fullmatch(path.name) and path.name not in self._attempted_ids:
                envelope = self._node_directory.lookup.find_envelope(path.name)
                if envelope and list_blobs(envelope):
                    self.upload_blobs(envelope)
                else:
                    path.unlink(missing_ok=True)  # The message was erased.

    def _attempt_upload(self, envelope: Envelope, retry_path: Path, *, has_failed: bool) -> None:
        try:
            self._send_blobs(envelope)
        except (Unreachable, Refused, Misconduct) as error:
            is_interrupted = isinstance(error, Unreachable)
            # The first interruption is retried at once, since the usual cause is a restart.
            delay_ms = 0 if is_interrupted and not has_failed else limits.MIN_UPLOAD_RETRY_MS
            message = f"an attachment of message {envelope.id} is not uploaded: {error.message}"
            failure = _Failure(error.kind, message, error.hint, get_time_ms() + delay_ms)
            self.errors[envelope.id] = failure.build_error()
            if self._relay.native and error.kind not in _PERMANENT_KINDS:
                files.make_directory(retry_path.parent)
                files.replace_file(retry_path, json.dumps(failure).encode())
                return
        retry_path.unlink(missing_ok=True)

    def _send_blobs(self, envelope: Envelope) -> None:
        for blob in list_blobs(envelope):
            path = self._blob_files.get_path(envelope.id, blob.digest)
            if not path.is_file() or os.path.getsize(path) != blob.size:
                hint = "post it again, or sync in the directory that posted it"
                raise Refused(f"{path} is missing or truncated", hint, kind="blob_missing")
            BlobApi(self._connection).upload_blob(envelope, blob, path)

    def _acquire_upload_lock(self, stack: ExitStack) -> bool:
        files.make_directory(self._blob_files.directory)
        path = self._blob_files.directory / f"upload-{self._relay.number}.lock"
        timeout_seconds = limits.MAX_LOCK_WAIT_SECONDS if self._is_urgent else 0
        with suppress(StoreError):
            stack.enter_context(files.acquire_file_lock(path, timeout_seconds))
            return True
        return False

    def _is_retracted(self, envelope: Envelope) -> bool:
        """Return whether its sender has retracted `envelope`."""
        store = self._node_directory.store
        retractions = store.query_index(lambda index: index.list_retractions(envelope.id))
        return any(key == envelope.sender for key, _, _ in retractions)


def schedule_all_uploads(node_directory: NodeDirectory, relay: Relay) -> None:
    """Make the next sync offer every stored blob to `relay`, which may have lost some."""
    retry_directory = _get_retry_directory(node_directory, relay)
    for message_id in node_directory.blobs.list_message_ids():
        files.make_directory(retry_directory)
        (retry_directory / message_id).touch()


def _get_retry_directory(node_directory: NodeDirectory, relay: Relay) -> Path:
    return node_directory.blobs.directory / f"retry-{relay.number}"


def _read_failure(path: Path) -> _Failure | None:
    try:
        return _Failure(*json.loads(path.read_bytes()))
    except FileNotFoundError, ValueError, TypeError:
        return None


def _is_delayed(failure: _Failure) -> bool:
    # The upper bound applies if the clock was set back.
    return 0 < failure.retry_at - get_time_ms() <= limits.MIN_UPLOAD_RETRY_MS
