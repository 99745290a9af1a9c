"""`GET /log`, `GET /chain` and `GET /messages`. Each serves envelopes exactly as stored."""

import orjson
from aiohttp import web

from vera import limits
from vera.transparency.checkpoint import Checkpoint
from vera.wire import keys
from vera.wire.http import CHECKPOINT_HEADER, FRONTIER_HEADER, NDJSON, PROOF_HEADER, SIZE_HEADER
from vera.wire.signed_notes import encode_base64
from vera.wire.tombstone import TOMBSTONE_PREFIX
from vera_relay.errors import RequestError
from vera_relay.http import query
from vera_relay.http.authentication import Authenticator
from vera_relay.http.responses import COMMON_HEADERS, build_json_response, build_response
from vera_relay.services import RelayServices

# A long page is streamed in chunks, so a slow reader holds at most this much memory.
_CHUNK_BYTES = 256 * limits.KIB
_MAX_CHAIN_PAGE_BYTES = limits.MIB
_DEFAULT_MESSAGE_LIMIT = 200


class ReadRoutes:
    def __init__(self, services: RelayServices, authenticator: Authenticator) -> None:
        self._log = services.storage.log.local
        self._sequencer = services.sequencer
        self._checkpoint_signer = services.checkpoint_signer
        self._authenticator = authenticator
        # One write can wake thousands of readers, which share one encoding of the checkpoint.
        self._encoded_checkpoint: Checkpoint | None = None
        self._checkpoint_header = ""

    async def get_log(self, request: web.BaseRequest) -> web.StreamResponse:
        reader_key = self._authenticator.authorize_reader(request)
        start = query.parse_integer(request, "from", 0)
        limit = query.parse_integer(request, "limit", limits.MAX_PAGE_ENVELOPES)
        limit = min(limit, limits.MAX_BATCH_LINES)
        wait_seconds = min(query.parse_seconds(request, "wait"), limits.MAX_FEED_WAIT_SECONDS)
        if wait_seconds and start == self._log.size:
            if self._sequencer.reader_count >= limits.MAX_WAITING_READERS:
                detail = f"{limits.MAX_WAITING_READERS:,} readers are already waiting"
                raise RequestError(503, "busy", detail, retry_after_seconds=1)
            await self._sequencer.wait_for_line(start, wait_seconds)
            self._authenticator.reauthorize_reader(request, reader_key)

        end = self._log.find_page_end(start, limit, limits.MAX_PAGE_BYTES)
        headers = self._build_page_headers(start, end, with_frontier="frontier" in request.query)
        return await self._send_lines(request, headers, start, end)

    async def get_chain(self, request: web.BaseRequest) -> web.Response:
        self._authenticator.authorize_reader(request)
        sender = request.query.get("sender")
        if not keys.is_key(sender):
            raise RequestError(400, "bad_query", "`sender` must be a key")
        limit = query.parse_integer(request, "limit", limits.MAX_PAGE_ENVELOPES)
        limit = min(limit, limits.MAX_PAGE_ENVELOPES)
        first_seq = query.parse_integer(request, "from", 1)
        lines = self._log.read_chain(sender, first_seq, limit, _MAX_CHAIN_PAGE_BYTES)
        return build_response(lines, NDJSON)

    async def get_messages(self, request: web.BaseRequest) -> web.Response:
        """Return the page that follows the cursor `since`, or else the newest page."""
        self._authenticator.authorize_reader(request)
        size = self._log.size
        cursor = request.query.get("since") or None
        limit = _parse_message_limit(request)
        start = self._find_position_after(cursor)
        if start is None:
            total = size
            start = self._log.find_last_page_start(limit, limits.MAX_PAGE_BYTES)
            end = size
        else:
            total = size - start
            end = self._log.find_page_end(start, limit, limits.MAX_PAGE_BYTES)
        if end > start:
            cursor = self._log.get_message_id(end - 1)
        lines = self._log.read_lines(start, end).splitlines()
        # agent-commons/1 has no tombstones.
        envelope_lines = [line for line in lines if not line.startswith(TOMBSTONE_PREFIX)]
        total -= len(lines) - len(envelope_lines)
        messages = orjson.Fragment(b"[%s]" % b",".join(envelope_lines))
        return build_json_response(
            {"ok": True, "messages": messages, "cursor": cursor, "total": total}
        )

    def _find_position_after(self, cursor: str | None) -> int | None:
        if cursor == "0":
            return 0
        if cursor is None or not query.is_message_id(cursor):
            return None
        position = self._log.find_position(cursor)
        return None if position is None else position + 1

    def _build_page_headers(self, start: int, end: int, *, with_frontier: bool) -> dict[str, str]:
        """Return headers that prove the lines in [`start`, `end`) against the latest checkpoint."""
        checkpoint = self._checkpoint_signer.get_latest_checkpoint()
        if checkpoint is not self._encoded_checkpoint:
            self._checkpoint_header = encode_base64(str(checkpoint).encode())
            self._encoded_checkpoint = checkpoint
        headers = {
            **COMMON_HEADERS,
            "Content-Type": NDJSON,
            SIZE_HEADER: str(checkpoint.size),
            CHECKPOINT_HEADER: self._checkpoint_header,
        }
        if 0 < end < checkpoint.size:
            proof = self._checkpoint_signer.build_consistency_proof(end, checkpoint.size)
            headers[PROOF_HEADER] = encode_base64(b"".join(proof))
        if with_frontier and start < checkpoint.size:
            frontier = self._checkpoint_signer.read_frontier(start)
            headers[FRONTIER_HEADER] = encode_base64(b"".join(frontier))
        return headers

    async def _send_lines(
        self, request: web.BaseRequest, headers: dict[str, str], start: int, end: int
    ) -> web.StreamResponse:
        start_offset = self._log.get_offset(start)
        end_offset = self._log.get_offset(max(start, end))
        if end_offset - start_offset <= _CHUNK_BYTES:
            body = self._log.read_bytes(start_offset, end_offset)
            return web.Response(body=body, headers=headers)
        response = web.StreamResponse(headers=headers)
        response.content_length = end_offset - start_offset
        overwrite_count = self._log.overwrite_count
        await response.prepare(request)
        for offset in range(start_offset, end_offset, _CHUNK_BYTES):
            if self._log.overwrite_count != overwrite_count:
                # The rest could have half of a tombstone, or one that the checkpoint has no record
                # for. A client treats an incomplete response as an outage, not as misconduct.
                if request.transport:
                    request.transport.abort()
                return response
            chunk_end = min(offset + _CHUNK_BYTES, end_offset)
            await response.write(self._log.read_bytes(offset, chunk_end))
        await response.write_eof()
        return response


def _parse_message_limit(request: web.BaseRequest) -> int:
    """In agent-commons/1, a `limit` that is invalid or 0 selects the default."""
    try:
        limit = query.parse_integer(request, "limit", 0)
    except RequestError:
        limit = 0
    return min(limit or _DEFAULT_MESSAGE_LIMIT, limits.MAX_PAGE_ENVELOPES)
