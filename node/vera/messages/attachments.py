"""`AttachmentService`: finds an attachment by its digest, fetches it and verifies it."""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

from vera import limits
from vera.directory.node_directory import NodeDirectory
from vera.directory.paths import check_output_path
from vera.errors import InputError, Invalid, Misconduct, Refused, Unreachable, VeraError
from vera.messages.message import DecryptionFailure, Message
from vera.messages.service import MessageService
from vera.remedies import Remedy
from vera.sync.client.blobs import BlobApi, write_verified_content
from vera.sync.service import SyncService
from vera.system import files
from vera.text.escaping import quote_untrusted
from vera.wire.attachment import LINE_MARKER, Attachment, Blob
from vera.wire.envelope import parse_envelope
from vera.wire.secret_stream import ReadFunction
from vera.wire.validators import is_digest


class OpenAttachment(NamedTuple):
    message: Message
    attachment: Attachment
    file: IO[bytes]  # The verified content, in a temporary file that the caller closes.


class AttachmentService:
    """Each method takes an attachment's full `digest`.

    It must belong to a message that is neither held nor withdrawn. `message_id` names that
    message; without it, the log is searched from the newest message.
    """

    def __init__(
        self, node_directory: NodeDirectory, sync_service: SyncService, messages: MessageService
    ) -> None:
        self._node_directory = node_directory
        self._sync_service = sync_service
        self._messages = messages

    def save_file(
        self, digest: str, path: str | os.PathLike[str], *, message_id: str | None = None
    ) -> Attachment:
        """Write the content to `path`, which is replaced only once the content is verified."""
        digest = parse_digest(digest)
        check_output_path(Path(path))
        output_path = Path(path).resolve()
        if (output_path.exists() and not output_path.is_file()) or not output_path.parent.is_dir():
            raise InputError(
                f"cannot write {path}: it is not a regular file, or its directory does not exist"
            )
        # The content can be fetched again, so it is not worth a sync to disk.
        with files.open_atomic_writer(output_path, durable=False) as output:
            _, attachment = self._fetch_content(digest, message_id, output)
        return attachment

    def open_file(self, digest: str, *, message_id: str | None = None) -> OpenAttachment:
        digest = parse_digest(digest)
        with ExitStack() as stack:
            file = stack.enter_context(tempfile.TemporaryFile(dir=self._node_directory.path))
            message, attachment = self._fetch_content(digest, message_id, file)
            file.seek(0)
            stack.pop_all()
        return OpenAttachment(message, attachment, file)

    def read_bytes(self, digest: str, *, message_id: str | None = None) -> bytes:
        """Return the content, which unlike with the other methods is all in memory."""
        with self.open_file(digest, message_id=message_id).file as file:
            return file.read()

    def _fetch_content(
        self, digest: str, message_id: str | None, output: IO[bytes]
    ) -> tuple[Message, Attachment]:
        """Write the verified content to `output`.

        Any poster can name a digest without supplying its content, so every match is tried.
        """
        errors: list[VeraError] = []
        for match, attachment in self._find_attachments(digest, message_id):
            expected = Blob(attachment.digest, attachment.size)
            write_content = partial(
                write_verified_content, output, expected, attachment.content_key
            )
            if self._copy_blob(match.id, attachment.blob, write_content, errors):
                return match, attachment
        if errors:
            raise min(errors, key=lambda error: not error.is_alarm)
        raise InputError(
            f"no message that this node shows has the attachment {digest}",
            "its message may be held, withdrawn, erased or private to others",
            kind="unknown_attachment",
        )

    def _copy_blob(
        self,
        message_id: str,
        blob: Blob,
        write_content: Callable[[ReadFunction], None],
        errors: list[VeraError],
    ) -> bool:
        """Try this node's own copy, then each relay. Add each relay's failure to `errors`."""
        own_path = self._node_directory.blobs.get_path(message_id, blob.digest)
        with suppress(FileNotFoundError, Invalid), open(own_path, "rb") as file:
            write_content(file.read)
            return True
        relays = self._sync_service.relays.list_relays()
        if not relays:
            errors.append(InputError("this directory has joined no relay", Remedy.JOIN_RELAY))
        for relay in relays:
            try:
                with self._sync_service.open_connection(relay.url) as connection:
                    BlobApi(connection).download_blob(message_id, blob, write_content)
            except Invalid as error:
                errors.append(Invalid(error.kind, f"from {relay.url}, {error.message}"))
            except (Unreachable, Refused, Misconduct) as error:
                errors.append(error)
            else:
                return True
        return False

    def _find_attachments(
        self, digest: str, message_id: str | None
    ) -> Iterator[tuple[Message, Attachment]]:
        """Yield the matches. Sync, and then ask for a passphrase, only if those so far failed."""
        locked_ids: list[str] = []
        if message_id is not None:
            envelope = self._messages.find_envelope(message_id, may_pull=True)
            yield from self._select_matches(digest, [envelope.id], locked_ids)
        else:
            has_match = False
            for match in self._select_matches(digest, self._scan_log(digest), locked_ids):
                has_match = True
                yield match
            if not has_match:
                if error := self._sync_service.sync_relays(push=False).pull_error:
                    raise error
                yield from self._select_matches(digest, self._scan_log(digest), locked_ids)
        if locked_ids:
            self._node_directory.identity.load_signer()
            yield from self._select_matches(digest, dict.fromkeys(locked_ids), [])

    def _select_matches(
        self, digest: str, message_ids: Iterable[str], locked_ids: list[str]
    ) -> Iterator[tuple[Message, Attachment]]:
        """Yield the visible matches, and add the messages that need the key to `locked_ids`."""
        for message_id in message_ids:
            try:
                message = self._messages.read_message(message_id)
            except InputError, Refused:
                continue
            if message.unopened is DecryptionFailure.LOCKED:
                locked_ids.append(message_id)
            yield from ((message, item) for item in message.attachments if item.digest == digest)

    def _scan_log(self, digest: str) -> Iterator[str]:
        """Yield the ids of the messages that may have the attachment, newest first.

        An index would have to store the digests of private attachments, and to forget erased ones.
        """
        for line in _find_lines_backwards(self._node_directory.store.journal.path, LINE_MARKER):
            if digest.encode() in line or b'"sealed_attachments"' in line:
                with suppress(Invalid):
                    yield parse_envelope(line).id


def parse_digest(text: str) -> str:
    digest = text.strip().lower()
    if not is_digest(digest):
        message = f"{quote_untrusted(text)} is not an attachment's digest"
        raise InputError(message, "give all 64 hex digits, as its message shows them")
    return digest


def _find_lines_backwards(path: Path, marker: bytes) -> Iterator[bytes]:
    """Yield the lines of `path` that contain `marker`, from the last to the first."""
    with suppress(FileNotFoundError), open(path, "rb", buffering=0) as file:
        end = file.seek(0, os.SEEK_END)
        while end > 0:
            start = file.seek(max(0, end - limits.MIB))
            block = file.read(end - start)
            # The next block has the line that starts before this one. A line is at most 64 KiB.
            skipped_bytes = block.find(b"\n", 0, len(block) - 1) + 1 if start else 0
            if block.find(marker, skipped_bytes) >= 0:
                lines = block[skipped_bytes:].split(b"\n")
                yield from (line for line in reversed(lines) if marker in line)
            end = start + skipped_bytes
