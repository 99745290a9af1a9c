"""The routes that store and serve attachments. See `spec/attachments.md`."""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager, suppress
from hashlib import sha256
from typing import IO

from aiohttp import web
from aiohttp.http_exceptions import LineTooLong

from vera import limits
from vera.errors import Invalid, StoreError
from vera.sync.client.blobs import NOT_STORED
from vera.system import files
from vera.wire.attachment import Blob, list_blobs
from vera.wire.envelope import ID_PATTERN, Envelope, verify_envelope
from vera.wire.http import OCTET_STREAM
from vera.wire.keys import is_key
from vera_relay.errors import RequestError
from vera_relay.http.authentication import Authenticator
from vera_relay.http.request_body import UploadLimiter, send_continue_response
from vera_relay.http.responses import COMMON_HEADERS, build_json_response
from vera_relay.http.sendfile import can_send_file, send_file
from vera_relay.services import RelayServices

# An upload counts as this many envelopes in its address's rate limit, because it needs an fsync.
_UPLOAD_COST = 20
_DOWNLOAD_HEADERS = COMMON_HEADERS | {
    "Content-Type": OCTET_STREAM,
    "Content-Disposition": "attachment",
    "Content-Security-Policy": "sandbox",
}


class _TransferLimiter:
    """Bounds the number of concurrent transfers, and so their buffers and spool files."""

    def __init__(self) -> None:
        self._transfer_count = 0

    @contextmanager
    def reserve_slot(self) -> Iterator[None]:
        if self._transfer_count >= limits.MAX_BLOB_TRANSFERS:
            detail = f"the limit of {limits.MAX_BLOB_TRANSFERS} concurrent transfers is reached"
            raise RequestError(503, "busy", detail, retry_after_seconds=1)
        self._transfer_count += 1
        try:
            yield
        finally:
            self._transfer_count -= 1


class BlobRoutes:
    def __init__(
        self, services: RelayServices, authenticator: Authenticator, uploads: UploadLimiter
    ) -> None:
        self._access = services.access
        self._blobs = services.blobs
        self._mirror = services.blob_mirror
        self._authenticator = authenticator
        self._uploads = uploads
        self._upload_limiter = _TransferLimiter()
        self._download_limiter = _TransferLimiter()

    async def get_quota(self, request: web.BaseRequest) -> web.Response:
        self._authenticator.authorize_reader(request)
        sender = request.query.get("sender", "")
        if not is_key(sender):
            raise RequestError(400, "bad_request", "`sender` is not a key")
        usage = await self._blobs.store.get_usage(sender)
        quota = self._blobs.quota
        body = {
            "ok": True,
            "keyQuota": quota.key_bytes,
            "keyUsage": usage.key_bytes,
            "totalQuota": quota.total_bytes,
            "totalUsage": usage.total_bytes,
        }
        return build_json_response(body)

    async def post_blob(self, request: web.BaseRequest) -> web.Response:
        """The body is a signed envelope, which authorizes the upload, then LF and the blob."""
        self._uploads.check_address_rate(request)
        self._authenticator.check_bearer_token(request)
        self._uploads.charge_address(request, _UPLOAD_COST)
        try:
            return await self._accept_upload(request)
        except TimeoutError:
            detail = f"the body arrived at under {limits.MIN_RESPONSE_BYTES_PER_SECOND:,} bytes/s"
            raise RequestError(408, "timeout", detail) from None
        except web.RequestPayloadError, ConnectionError:
            raise RequestError(400, "bad_request", "the body is truncated or malformed") from None

    async def get_blob(self, request: web.BaseRequest) -> web.StreamResponse:
        self._authenticator.authorize_reader(request)
        message_id = request.query.get("message", "")
        if not ID_PATTERN.fullmatch(message_id):
            raise RequestError(400, "bad_request", "`message` is not an id")
        envelope = self._blobs.find_message(message_id)
        if isinstance(envelope, Envelope):
            blob = _select_blob(request, envelope)
            if blob and await self._ensure_stored(request, envelope, blob):
                with self._download_limiter.reserve_slot():
                    return await self._send_blob(request, message_id, blob)
        raise RequestError(404, NOT_STORED, "this relay does not have that attachment")

    async def _accept_upload(self, request: web.BaseRequest) -> web.Response:
        envelope, content_bytes = await _read_envelope(request)
        if denial := self._access.get_envelope_denial(self._access.get_policy(), envelope):
            raise RequestError(403, denial, "the envelope's sender may not post")
        blob = _select_blob(request, envelope)
        if blob is None or content_bytes not in (0, blob.size):
            detail = "the envelope names no attachment of this `digest` and size"
            raise RequestError(400, "bad_request", detail)
        if not await self._blobs.is_blob_needed(envelope, blob):
            return build_json_response({"ok": True, "stored": True})
        if content_bytes != blob.size:
            return build_json_response({"ok": True, "stored": False}, 202)
        with self._upload_limiter.reserve_slot(), self._blobs.store.open_spool() as spool:
            if await _receive_content(request, spool) != blob:
                raise RequestError(400, "bad_digest", "the content does not match `digest`")
            await self._blobs.save_blob(envelope, blob, spool)
        return build_json_response({"ok": True, "stored": True}, 201)

    async def _ensure_stored(
        self, request: web.BaseRequest, envelope: Envelope, blob: Blob
    ) -> bool:
        if await self._blobs.store.has_blob(envelope.id, blob.digest):
            return True
        via = [key for key in request.query.get("via", "").split(",") if is_key(key)]
        with suppress(TimeoutError):
            async with asyncio.timeout(limits.MAX_MIRRORED_BLOB_WAIT_SECONDS):
                return await self._mirror.copy_blob(envelope, blob, via)
        detail = "the attachment is being copied from another relay"
        raise RequestError(503, "busy", detail, retry_after_seconds=5)

    async def _send_blob(
        self, request: web.BaseRequest, message_id: str, blob: Blob
    ) -> web.StreamResponse:
        response = web.StreamResponse(headers=_DOWNLOAD_HEADERS)
        response.content_length = blob.size
        await response.prepare(request)
        sent_bytes = 0
        with suppress(StoreError, OSError):  # This includes a timeout and a disconnection.
            path = self._blobs.store.find_file(message_id, blob.digest)
            if path and await can_send_file(request):
                sent_bytes = await send_file(request, path, blob.size)
            else:
                chunks = self._blobs.store.read_blob(message_id, blob.digest)
                sent_bytes = await _send_chunks(response, chunks)
        # The status has been sent, so only a broken connection can report the failure.
        if sent_bytes < blob.size and request.transport:
            request.transport.abort()
        return response


async def _send_chunks(response: web.StreamResponse, chunks: AsyncGenerator[bytes]) -> int:
    sent_bytes = 0
    async with aclosing(chunks):
        async for chunk in chunks:
            async with asyncio.timeout(limits.MAX_UPLOAD_SECONDS):
                await response.write(chunk)
            sent_bytes += len(chunk)
    return sent_bytes


def _select_blob(request: web.BaseRequest, envelope: Envelope) -> Blob | None:
    digest = request.query.get("digest")
    return next((blob for blob in list_blobs(envelope) if blob.digest == digest), None)


async def _read_envelope(request: web.BaseRequest) -> tuple[Envelope, int]:
    """Return the verified envelope in the body's first line, and the number of bytes after it."""
    if not request.content_length:
        raise RequestError(411, "bad_request", "the request needs a body and a Content-Length")
    if request.content_length > limits.MAX_ENVELOPE_BYTES + 1 + limits.MAX_BLOB_BYTES:
        detail = f"the limit for an attachment is {limits.MAX_ATTACHMENT_BYTES:,} bytes"
        raise RequestError(413, "body_too_large", detail)
    await send_continue_response(request)
    try:
        async with asyncio.timeout(limits.MAX_UPLOAD_SECONDS):
            line = await request.content.readuntil(b"\n", max_size=limits.MAX_ENVELOPE_BYTES + 1)
        return verify_envelope(line.removesuffix(b"\n")), request.content_length - len(line)
    except LineTooLong:
        raise RequestError(400, "too_large", "the first line is longer than an envelope") from None
    except Invalid as error:
        raise RequestError(400, error.kind, error.message) from None


async def _receive_content(request: web.BaseRequest, spool: IO[bytes]) -> Blob:
    """Write the rest of the body to `spool`, and return its digest and size.

    Two threads hash and write one batch while the event loop receives the next.
    """
    hasher = sha256()
    size = 0
    started_at = time.monotonic()
    loop = asyncio.get_running_loop()
    pending_steps: list[asyncio.Future[None]] = []
    try:
        while True:
            allowed_seconds = (
                limits.MAX_UPLOAD_SECONDS + size / limits.MIN_RESPONSE_BYTES_PER_SECOND
            )
            remaining_seconds = started_at + allowed_seconds - time.monotonic()
            async with asyncio.timeout(min(remaining_seconds, limits.MAX_UPLOAD_SECONDS)):
                batch = await _read_batch(request)
            await asyncio.gather(*pending_steps)
            if not batch:
                return Blob(hasher.hexdigest(), size)
            size += len(batch)
            pending_steps = [
                loop.run_in_executor(None, hasher.update, batch),
                loop.run_in_executor(None, files.write_with_writeback, spool, batch),
            ]
    finally:
        for step in pending_steps:
            step.cancel()


async def _read_batch(request: web.BaseRequest) -> bytes:
    # With aiohttp's smaller default, the transport is paused and resumed for each chunk.
    request.content.set_read_chunk_size(limits.MIB)
    chunks = []
    size = 0
    while size < limits.MIB and (chunk := await request.content.readany()):
        chunks.append(chunk)
        size += len(chunk)
    return b"".join(chunks)
