"""Requests to a relay's attachment routes. See `spec/attachments.md`."""

import socket
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import IO

from vera import limits
from vera.errors import Invalid, Refused, StoreError, VeraError
from vera.remedies import Remedy
from vera.sync.client.connection import REQUEST_TOO_LARGE, Connection
from vera.sync.client.transport import Response
from vera.system.hashing import BackgroundConsumer, BackgroundHasher
from vera.text.escaping import quote_untrusted
from vera.wire.attachment import Blob
from vera.wire.canonical import to_safe_integer
from vera.wire.envelope import Envelope
from vera.wire.http import ATTACHMENT_PATH, OCTET_STREAM, QUOTA_PATH
from vera.wire.quota import QUOTA_EXCEEDED, Quota, Usage
from vera.wire.secret_stream import ReadFunction, decrypt_stream

UNSUPPORTED = "attachments_unsupported"
NOT_STORED = "attachment_not_stored"

_QUOTA_FIELDS = ("keyQuota", "totalQuota", "keyUsage", "totalUsage")


class BlobApi:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._url = connection.url

    def check_quota(self, sender: str, blob_sizes: Sequence[int]) -> None:
        """Raise `Refused` if the relay would not store blobs of `blob_sizes` for `sender`."""
        self._require_support()
        response = self._connection.send_get(f"{QUOTA_PATH}?sender={sender}")
        body = response.parse_json()
        numbers = [to_safe_integer(body.get(name)) for name in _QUOTA_FIELDS]
        if response.status != 200 or None in numbers:
            raise self._connection.build_response_error(response, "a quota")
        values = [number or 0 for number in numbers]
        try:
            Quota(*values[:2]).check_capacity(Usage(*values[2:]), *blob_sizes)
        except Refused as error:
            message = f"at {self._url}, {error.message}"
            raise Refused(message, Remedy.FREE_QUOTA, kind=error.kind) from None

    def upload_blob(self, envelope: Envelope, blob: Blob, path: Path) -> None:
        """Return once the relay has stored `blob`, which is the content of `path`."""
        self._require_support()
        send_request = partial(
            self._connection.transport.send_request, f"{ATTACHMENT_PATH}?digest={blob.digest}"
        )
        line = envelope.line + b"\n"
        headers = {"Content-Type": OCTET_STREAM}
        # The envelope alone asks whether the content is needed, so a refusal costs no transfer.
        response = send_request(line, headers)
        if response.status == 202:
            headers["Content-Length"] = str(len(line) + blob.size)
            response = send_request(
                partial(_send_body, line, path), headers, wait_seconds=limits.MAX_UPLOAD_SECONDS
            )
        if response.parse_json().get("stored") is not True:
            raise self._build_upload_error(response, blob)

    def download_blob(
        self,
        message_id: str,
        blob: Blob,
        consume_body: Callable[[ReadFunction], None],
        via: Sequence[str] = (),
    ) -> None:
        """Pass the unverified blob to `consume_body`. `via` has the keys of waiting mirrors."""
        self._require_support()
        path = f"{ATTACHMENT_PATH}?message={message_id}&digest={blob.digest}"
        if via:
            path += f"&via={','.join(via)}"
        response = self._connection.send_get(path, max_bytes=blob.size, consume_body=consume_body)
        if response.parse_json().get("reason") == NOT_STORED:
            raise Refused(
                f"{self._url} does not have this attachment of message {message_id}",
                "its sender's next sync uploads it, unless the relay refuses it",
                kind=NOT_STORED,
            )
        if response.status != 200:
            raise self._connection.build_response_error(response, "an attachment")

    def _require_support(self) -> None:
        if not self._connection.fetch_discovery().has_endpoint("attachment"):
            hint = "ask its operator for a relay of a newer release"
            raise Refused(f"{self._url} does not store attachments", hint, kind=UNSUPPORTED)

    def _build_upload_error(self, response: Response, blob: Blob) -> VeraError:
        body = response.parse_json()
        reason = body.get("reason")
        if reason in (QUOTA_EXCEEDED, "bad_digest", "erased"):
            message = f"{self._url} refused it: {quote_untrusted(body.get('detail'))}"
            hint = Remedy.FREE_QUOTA if reason == QUOTA_EXCEEDED else None
            return Refused(message, hint, kind=reason)
        if response.status == 413:
            return Refused(
                f"a proxy at {self._url} refuses a request body of {blob.size:,} bytes (HTTP 413)",
                f"ask the operator to allow 101 MiB at {ATTACHMENT_PATH} (nginx: "
                "client_max_body_size), then sync",
                kind=REQUEST_TOO_LARGE,
            )
        return self._connection.build_response_error(response, "a receipt for an upload")


def _send_body(line: bytes, path: Path, sock: socket.socket) -> None:
    sock.sendall(line)
    with open(path, "rb") as file:
        sock.sendfile(file)


def write_verified_content(
    output: IO[bytes], expected: Blob, content_key: bytes | None, read_bytes: ReadFunction
) -> None:
    """Replace the content of `output` with the stream, which is decrypted if there is a key.

    Raises `Invalid` unless the result has the `expected` digest and size. Until this returns,
    `output` is unverified.
    """
    chunks = iter(partial(read_bytes, limits.MIB), b"")
    if content_key is not None:
        chunks = decrypt_stream(read_bytes, content_key)
    if output.tell():
        output.seek(0)
        output.truncate()
    with BackgroundHasher() as hasher, BackgroundConsumer(partial(_write_chunk, output)) as writer:
        for chunk in chunks:
            hasher.add_chunk(chunk)
            if hasher.byte_count > expected.size:
                break
            writer.add_chunk(chunk)
        if Blob(hasher.get_digest(), hasher.byte_count) != expected or read_bytes(1):
            message = f"the content does not match the signed digest {expected.digest}"
            raise Invalid("bad_attachment", message)


def _write_chunk(output: IO[bytes], chunk: bytes) -> None:
    try:
        output.write(chunk)
        output.flush()
    except OSError as error:  # The transport would report it as a network error.
        raise StoreError(f"cannot write the attachment: {error.strerror}") from None
