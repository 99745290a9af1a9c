"""Requests to a native relay's routes. This module parses responses; `verifying` checks proofs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from vera import limits
from vera.errors import Invalid
from vera.sync.client.connection import REQUEST_TOO_LARGE, Connection
from vera.sync.client.protocol import PublishResult
from vera.sync.client.transport import Response
from vera.text.escaping import quote_untrusted
from vera.transparency.checkpoint import Checkpoint
from vera.transparency.merkle import HASH_BYTES
from vera.wire.canonical import Json, to_safe_integer
from vera.wire.envelope import Envelope
from vera.wire.http import CHECKPOINT_HEADER, FRONTIER_HEADER, NDJSON, PROOF_HEADER, SIZE_HEADER
from vera.wire.signed_notes import decode_base64


@dataclass(frozen=True)
class LogPage:
    """Consecutive lines of a relay's log, with the hashes that link them to a checkpoint."""

    lines: list[bytes]
    checkpoint: Checkpoint  # Its signature by the relay's key is verified.
    proof: list[bytes]  # The consistency proof from the end of the page to `checkpoint`.
    frontier: list[bytes]  # The subtree roots of the log before the page, if requested.


@dataclass(frozen=True)
class InclusionPath:
    index: int
    leaf: bytes
    hashes: list[bytes]


class RelayApi:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    def fetch_page(
        self, start: int, limit: int, *, wait_seconds: int = 0, include_frontier: bool = False
    ) -> LogPage:
        """Fetch up to `limit` lines from position `start`."""
        path = f"/log?from={start}&limit={limit}"
        if wait_seconds:
            path += f"&wait={wait_seconds}"
        if include_frontier:
            path += "&frontier=1"
        response, lines = self._fetch_lines(path, wait_seconds)
        checkpoint_header = response.headers.get(CHECKPOINT_HEADER)
        if checkpoint_header is None:
            message = f"{self.connection.url} sent a page without the {CHECKPOINT_HEADER} header"
            raise Invalid("unsigned_checkpoint", message)
        note = decode_base64(checkpoint_header).decode(errors="replace")
        return LogPage(
            lines,
            self._verify_checkpoint(note),
            proof=_parse_hash_header(response, PROOF_HEADER),
            frontier=_parse_hash_header(response, FRONTIER_HEADER),
        )

    def wait_for_size_change(self, previous_size: int | None) -> int:
        """Long-poll until the log's size differs from `previous_size`, and return the size.

        The size is unverified, and equals `previous_size` if the poll timed out. If
        `previous_size` is None, the relay responds immediately.
        """
        wait_seconds = 0 if previous_size is None else limits.MAX_LONG_POLL_SECONDS
        path = f"/log?from={previous_size or 0}&limit=0&wait={wait_seconds}"
        response, _ = self._fetch_lines(path, wait_seconds)
        return response.parse_integer_header(SIZE_HEADER) or 0

    def has_chain(self, key: str, first_seq: int) -> bool:
        """Return whether the relay serves an envelope of `key` with `first_seq` or higher."""
        _, lines = self._fetch_lines(f"/chain?sender={key}&from={first_seq}&limit=1")
        return bool(lines)

    def fetch_witnessed_checkpoints(self) -> list[Checkpoint]:
        notes = self._fetch_json("/checkpoint/witnessed").get("checkpoints")
        if not isinstance(notes, list) or len(notes) > limits.MAX_WITNESSES:
            message = (
                f"`checkpoints` from {self.connection.url} is not a list of at most "
                f"{limits.MAX_WITNESSES} witnessed checkpoints"
            )
            raise Invalid("bad_reply", message)
        return [self._verify_checkpoint(note if isinstance(note, str) else "") for note in notes]

    def fetch_consistency_proof(self, old_size: int, size: int) -> list[bytes]:
        return _parse_hash_list(self._fetch_json(f"/proof/consistency?old={old_size}&size={size}"))

    def fetch_inclusion_proof(self, position_or_id: int | str, size: int) -> InclusionPath:
        """Fetch the path from a leaf to the root of the tree with `size` leaves."""
        parameter = "index" if isinstance(position_or_id, int) else "id"
        body = self._fetch_json(f"/proof/inclusion?{parameter}={position_or_id}&size={size}")
        index = to_safe_integer(body.get("index")) or 0
        return InclusionPath(max(0, index), decode_base64(body.get("leaf")), _parse_hash_list(body))

    def upload_envelopes(self, envelopes: Sequence[Envelope]) -> Iterator[PublishResult]:
        """Yield one result for each envelope. An HTTP 413 halves the size of later requests."""
        start = 0
        while batch := _take_batch(envelopes[start:], self.connection.max_upload_bytes):
            body = b"".join(envelope.line + b"\n" for envelope in batch)
            response = self.connection.transport.send_request(
                "/log", body, {"Content-Type": NDJSON}, max_bytes=limits.MAX_PAGE_BYTES
            )
            if response.status != 413:
                yield from self._parse_results(response, batch)
            elif len(batch) > 1:
                self.connection.max_upload_bytes = len(body) // 2
                continue
            else:
                detail = f"message {batch[0].id} alone is {len(body):,} bytes, and gets HTTP 413"
                yield PublishResult(REQUEST_TOO_LARGE, detail)
            start += len(batch)

    def _parse_results(
        self, response: Response, batch: Sequence[Envelope]
    ) -> Iterator[PublishResult]:
        results = response.parse_json().get("results")
        if response.status != 200 or not isinstance(results, list) or len(results) != len(batch):
            raise self.connection.build_response_error(response, "a result for each envelope")
        for result, envelope in zip(results, batch, strict=True):
            if not isinstance(result, dict) or result.get("id") not in (envelope.id, None):
                expected = f"a result for envelope {envelope.id}"
                raise self.connection.build_response_error(response, expected)
            yield _parse_result(result)

    def _verify_checkpoint(self, note: str) -> Checkpoint:
        return Checkpoint.parse_and_verify(note, self.connection.fetch_discovery().key or "")

    def _fetch_json(self, path: str) -> dict[str, Json]:
        response = self.connection.send_get(path)
        body = response.parse_json()
        if body.get("reason") == "not_in_log":
            message = f"the log of {self.connection.url} does not contain the requested envelope"
            raise Invalid("not_included", message)
        if body.get("ok") is not True:
            raise self.connection.build_response_error(response, "the requested proof")
        return body

    def _fetch_lines(self, path: str, wait_seconds: int = 0) -> tuple[Response, list[bytes]]:
        response = self.connection.send_get(
            path, max_bytes=limits.MAX_PAGE_BYTES + limits.MIB, wait_seconds=wait_seconds
        )
        if response.status != 200 or response.headers.get_content_type() != NDJSON:
            raise self.connection.build_response_error(response, "a feed")
        lines = response.body.split(b"\n", limits.MAX_BATCH_LINES)
        trailing_bytes = lines.pop()
        if trailing_bytes:
            message = f"the page from {self.connection.url} does not end with a complete line"
            raise Invalid("altered", message)
        return response, lines


def _take_batch(envelopes: Sequence[Envelope], max_bytes: int) -> Sequence[Envelope]:
    """Return the longest prefix that fits in `max_bytes`, but at least one envelope."""
    batch = envelopes[: limits.MAX_ARCHIVE_REQUEST_ENVELOPES]
    body_bytes = 0
    for index, envelope in enumerate(batch):
        body_bytes += len(envelope.line) + 1
        if index > 0 and body_bytes > max_bytes:
            return batch[:index]
    return batch


def _parse_hash_header(response: Response, name: str) -> list[bytes]:
    data = decode_base64(response.headers.get(name, ""))
    return [data[offset : offset + HASH_BYTES] for offset in range(0, len(data), HASH_BYTES)]


def _parse_hash_list(body: dict[str, Json]) -> list[bytes]:
    encoded_hashes = body.get("hashes")
    if not isinstance(encoded_hashes, list):
        return []
    return [decode_base64(encoded_hash) for encoded_hash in encoded_hashes]


def _parse_result(result: dict[str, Json]) -> PublishResult:
    reason = result.get("reason")
    if result.get("accepted") is True:
        reason = None
    elif not reason or not isinstance(reason, str):
        reason = "no_reason"
    detail = quote_untrusted(result.get("detail") or reason)
    return PublishResult(reason, detail, position=to_safe_integer(result.get("position")))
