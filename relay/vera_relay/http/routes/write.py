"""`POST /messages`, for one recent envelope, and `POST /log`, for a batch of any age."""

import time
from collections.abc import Sequence
from typing import NamedTuple

import orjson
from aiohttp import web

from vera import limits
from vera.errors import Invalid
from vera.log.ingest import ParseResult, parse_lines
from vera.system.clock import get_time_ms
from vera.trust.access_policy import AccessPolicy
from vera.wire.canonical import Json
from vera.wire.envelope import BodyTooLargeError, Envelope
from vera_relay.access import DenialReason
from vera_relay.errors import RequestError
from vera_relay.http.authentication import Authenticator
from vera_relay.http.request_body import UploadLimiter, UploadReservation
from vera_relay.http.responses import build_json_response
from vera_relay.sequencer import BAD_SIGNATURE_RESULT
from vera_relay.services import RelayServices
from vera_relay.settings import AccessMode
from vera_relay.storage.protocol import AppendResult

_DENIAL_DETAILS = {
    DenialReason.NOT_PERMITTED: "this key needs an invite, or an admin's grant",
    DenialReason.REVOKED: "this key was revoked",
    DenialReason.RETIRED: "this key has been replaced by another",
}
_STATUS_BY_REASON = {None: 201, "duplicate": 200, "fork": 409} | dict.fromkeys(DenialReason, 403)
# An envelope is up to 64 KiB, so a response includes at most this many conflicting envelopes.
_MAX_CONFLICTS_PER_RESPONSE = 16


class _LiveRejection(NamedTuple):
    """How agent-commons/1 rejects an oversized or stale envelope on `POST /messages`."""

    status: int
    reason: str
    detail: str
    blocked_reason: str | None = None

    def build_response(self) -> web.Response:
        body: dict[str, Json] = {"ok": False, "accepted": False, "reason": self.reason}
        if self.blocked_reason:
            body["reasons"] = [self.blocked_reason]
        body["detail"] = self.detail
        return build_json_response(body, self.status)


class WriteRoutes:
    def __init__(
        self,
        services: RelayServices,
        authenticator: Authenticator,
        uploads: UploadLimiter,
    ) -> None:
        self._access = services.access
        self._sequencer = services.sequencer
        self._envelopes_by_outcome = services.metrics.envelopes_by_outcome
        self._authenticator = authenticator
        self._uploads = uploads
        self._key_limiter = services.rate_limiters["key"]

    async def post_message(self, request: web.BaseRequest) -> web.Response:
        self._uploads.check_address_rate(request)
        self._authenticator.check_bearer_token(request)
        with UploadReservation(self._uploads) as reservation:
            line = await reservation.read_body(request, limits.MAX_LIVE_REQUEST_BYTES)
            [item] = parse_lines([line])
            if isinstance(item, Envelope):
                rejection = _check_clock_skew(item)
            else:
                rejection = _check_body_size(item)
            if rejection:
                self._uploads.charge_address(request, 1)
                self._envelopes_by_outcome[rejection.reason] += 1
                return rejection.build_response()
            [result] = await self._append_items(request, [item])
        status = _STATUS_BY_REASON.get(result.reason, 400)
        fields = _serialize_result(item, result, include_conflict=True)
        fields.pop("position", None)  # agent-commons/1 has no such field.
        return build_json_response({"ok": status < 300, **fields}, status)

    async def post_log(self, request: web.BaseRequest) -> web.Response:
        self._uploads.check_address_rate(request)
        self._authenticator.check_bearer_token(request)
        with UploadReservation(self._uploads) as reservation:
            body = await reservation.read_body(request, limits.MAX_ARCHIVE_REQUEST_BYTES)
            items = parse_lines(_split_lines(body))
            del body  # Free it before waiting for the write. The envelopes hold their own copies.
            results = await self._append_items(request, items)
        serialized_results = []
        conflict_count = 0
        for item, result in zip(items, results, strict=True):
            if result.conflicting_envelope is not None:
                conflict_count += 1
            include_conflict = conflict_count <= _MAX_CONFLICTS_PER_RESPONSE
            serialized_results.append(_serialize_result(item, result, include_conflict))
        return build_json_response({"ok": True, "results": serialized_results})

    async def _append_items(
        self, request: web.BaseRequest, items: Sequence[ParseResult]
    ) -> list[AppendResult]:
        """Submit the permitted envelopes among `items`, and return one result per item."""
        now = time.monotonic()
        policy = self._access.get_policy()
        self._uploads.charge_address(request, len(items))
        envelopes = []
        own_receipts = []
        for item in items:
            if isinstance(item, Envelope) and not self._access.get_envelope_denial(policy, item):
                envelopes.append(item)
                # A relay that was restored from a backup may have reused a lost receipt's seq.
                if item.sender == self._access.relay_key:
                    own_receipts.append(item)
        self._check_key_rates(envelopes, now)

        results = []
        if envelopes:
            results = await self._sequencer.submit_envelopes(envelopes, may_fork=own_receipts)
        # Only new envelopes are charged, so that replays cannot exhaust a key's rate limit.
        for envelope, result in zip(envelopes, results, strict=True):
            if result.reason is None:
                self._key_limiter.charge_tokens(envelope.sender, 1, now)

        if len(envelopes) < len(items):
            by_item: dict[ParseResult, AppendResult] = dict(zip(envelopes, results, strict=True))
            results = [by_item.get(item) or self._explain_rejection(policy, item) for item in items]
        for result in results:
            self._envelopes_by_outcome[result.reason or "accepted"] += 1
        return results

    def _check_key_rates(self, envelopes: list[Envelope], now: float) -> None:
        for sender in {envelope.sender for envelope in envelopes}:
            wait_seconds = self._key_limiter.get_wait_seconds(sender, now)
            if wait_seconds:
                detail = "this key has exceeded its rate limit"
                raise RequestError(503, "rate_limited", detail, retry_after_seconds=wait_seconds)

    def _explain_rejection(self, policy: AccessPolicy, item: ParseResult) -> AppendResult:
        """Return the result for an item that was not submitted to the sequencer."""
        if isinstance(item, Invalid):
            return AppendResult(item.kind, item.message)
        # Check the signature first, so that the response to a forged envelope does not reveal
        # whether its key is a member.
        if self._access.mode is AccessMode.PRIVATE and not item.has_valid_signature():
            return BAD_SIGNATURE_RESULT
        denial = self._access.get_envelope_denial(policy, item) or DenialReason.NOT_PERMITTED
        return AppendResult(denial, _DENIAL_DETAILS[denial])


def _split_lines(body: bytes) -> list[bytes]:
    max_envelopes = limits.MAX_ARCHIVE_REQUEST_ENVELOPES
    # Blank lines are ignored, so the split allows for one after each envelope.
    *lines, remainder = (body + b"\n").split(b"\n", 2 * max_envelopes + 1)
    lines = [line for line in lines if line and not line.isspace()]
    if len(lines) > max_envelopes or remainder.strip():
        detail = f"a request holds at most {max_envelopes:,} envelopes"
        raise RequestError(413, "too_many_envelopes", detail)
    return lines


def _check_body_size(error: Invalid) -> _LiveRejection | None:
    """The kind `too_large` covers the envelope and its `body`. Only the latter is `blocked`."""
    if not isinstance(error, BodyTooLargeError):
        return None
    return _LiveRejection(422, "blocked", error.message, blocked_reason="too_large")


def _check_clock_skew(envelope: Envelope) -> _LiveRejection | None:
    skew_ms = envelope.ts - get_time_ms()
    if abs(skew_ms) <= limits.MAX_CLOCK_SKEW_MS:
        return None
    direction = "ahead of" if skew_ms > 0 else "behind"
    detail = (
        f"ts is {abs(skew_ms) // 1000:,} s {direction} the relay's clock, and the limit of skew "
        f"is {limits.MAX_CLOCK_SKEW_MS // 1000} s; POST /log takes any age"
    )
    if skew_ms > 0:
        return _LiveRejection(422, "blocked", detail, blocked_reason="clock_skew")
    return _LiveRejection(400, "bad_ts", detail)


def _serialize_result(
    item: ParseResult, result: AppendResult, include_conflict: bool
) -> dict[str, Json]:
    fields: dict[str, Json] = {
        "id": item.id if isinstance(item, Envelope) else None,
        "accepted": result.reason is None,
    }
    if result.position is not None:
        fields["position"] = result.position
    if result.reason:
        fields["reason"] = result.reason
    if result.detail:
        fields["detail"] = result.detail
    if result.conflicting_envelope and include_conflict:
        fields["first"] = orjson.Fragment(result.conflicting_envelope.line)
    return fields
