"""`GET` and `POST /leases`. The relay signs each change into its log. See `spec/leases.md`."""

import asyncio
import time
from collections.abc import Callable
from functools import partial

import orjson
from aiohttp import web

from vera import limits
from vera.directory.identity import Identity
from vera.errors import Invalid, Refused, VeraError
from vera.leases.arbitration import LeaseTaken, decide_request
from vera.leases.records import LEASES_PATH, LeaseRequest, verify_request
from vera.leases.table import LeaseTable
from vera.sync.client.connection import Connection
from vera.sync.client.transport import Response
from vera.wire.envelope import Envelope
from vera_relay.errors import RequestError
from vera_relay.http.authentication import Authenticator
from vera_relay.http.chain_requests import run_chain_request
from vera_relay.http.request_body import UploadLimiter, UploadReservation, parse_json_object
from vera_relay.http.responses import build_json_response
from vera_relay.services import RelayServices
from vera_relay.settings import OWN_LEASES, RelaySettings

_MAX_ATTEMPTS = 50
_MAX_FORWARDING_HOPS = 3
# A node's estimate of the relay's clock can be ahead, so a deadline may be this far away.
_MAX_DEADLINE_MS = 2 * limits.LEASE_REQUEST_MS
_CONFIGURATION_HINT = "its operator must name one relay with --lease-relay"


class LeaseRoutes:
    def __init__(
        self,
        settings: RelaySettings,
        services: RelayServices,
        authenticator: Authenticator,
        uploads: UploadLimiter,
    ) -> None:
        self._directory = settings.directory
        # A mirror does not decide, because its source could grant the same resource.
        self._arbiter_urls = [settings.lease_relay] if settings.lease_relay else settings.mirrors
        if settings.lease_relay == OWN_LEASES:
            self._arbiter_urls = []
        self._services = services
        self._signer = services.storage.signer
        self._table = LeaseTable(services.storage.log.local, self._signer.key, _MAX_DEADLINE_MS)
        self._authenticator = authenticator
        self._uploads = uploads
        self._key_limiter = services.rate_limiters["lease"]

    async def get_state(self, request: web.BaseRequest) -> web.Response:
        self._authenticator.authorize_reader(request)
        if self._arbiter_urls:
            return await self._forward_request(request, Connection.send_get)
        self._table.read_new_records()
        last_record = self._table.last_record
        last_id = last_record.envelope.id if last_record else None
        state = {
            "ok": True,
            "relay": self._signer.key,
            "now": self._services.storage.get_time_ms(),
            "last": last_id,
        }
        return build_json_response(state)

    async def post_request(self, request: web.BaseRequest) -> web.Response:
        self._uploads.check_address_rate(request)
        self._authenticator.check_bearer_token(request)
        self._uploads.charge_address(request, 1)
        with UploadReservation(self._uploads) as reservation:
            content = await reservation.read_body(request, limits.MAX_LEASE_REQUEST_BYTES)
        body = parse_json_object(content)
        try:
            lease_request = verify_request(body)
        except Invalid as error:
            raise RequestError(400, error.kind, error.message) from None
        self._check_sender(lease_request.key)
        if self._arbiter_urls:
            return await self._forward_request(
                request, lambda connection, path: connection.send_post(path, body)
            )
        if wait_seconds := self._key_limiter.get_wait_seconds(lease_request.key, time.monotonic()):
            detail = "this key has exceeded its rate limit"
            raise RequestError(503, "rate_limited", detail, retry_after_seconds=wait_seconds)
        decide_and_append = partial(self._build_decision_response, lease_request)
        return await run_chain_request(self._services.chain, decide_and_append, _MAX_ATTEMPTS)

    async def _build_decision_response(self, request: LeaseRequest) -> web.Response:
        try:
            envelope = await self._grant_request(request)
        except Refused as error:
            body = {"ok": False, "reason": error.kind, "detail": error.message}
            if isinstance(error, LeaseTaken):
                envelope = self._table.get_record(error.lease).envelope
                body["record"] = orjson.Fragment(envelope.line)
            return build_json_response(body, 409)
        return build_json_response({"ok": True, "record": orjson.Fragment(envelope.line)})

    async def _grant_request(self, request: LeaseRequest) -> Envelope:
        """Decide and append. The record's `seq` makes the append a compare-and-swap.

        If another process on the same database has signed first, the append raises `busy`, and the
        request is decided again on the longer log.
        """
        if request.relay != self._signer.key:
            raise Refused("the request is for another relay", kind="other_relay")
        self._table.read_new_records()
        now = self._services.storage.get_time_ms()
        _check_deadline(request, now)
        if record := self._table.find_granted_request(request):
            return record.envelope  # A repeated request changes nothing.
        self._check_sender(request.key)
        lease = decide_request(request, self._table, self._services.access.get_policy(), now)
        draft = self._table.build_draft(request, lease, now)
        envelope = await self._services.chain.append_draft(draft, now)
        self._key_limiter.charge_tokens(request.key, 1, time.monotonic())
        return envelope

    def _check_sender(self, key: str) -> None:
        access = self._services.access
        if denial := access.get_sender_denial(access.get_policy(), key):
            raise RequestError(409, denial, "this key may not post")

    async def _forward_request(
        self, request: web.BaseRequest, send_request: Callable[[Connection, str], Response]
    ) -> web.Response:
        hops = request.query.get("hops", "0")
        if len(self._arbiter_urls) > 1 or hops not in map(str, range(_MAX_FORWARDING_HOPS)):
            detail = f"no single relay decides leases; {_CONFIGURATION_HINT}"
            raise RequestError(409, "no_lease_relay", detail)

        def forward_request() -> web.Response:
            with Connection(self._arbiter_urls[0], Identity(self._directory)) as connection:
                if not connection.fetch_discovery().has_endpoint("leases"):
                    detail = f"the mirrored relay has no leases; {_CONFIGURATION_HINT}"
                    raise RequestError(409, "no_lease_relay", detail)
                response = send_request(connection, f"{LEASES_PATH}?hops={int(hops) + 1}")
                return build_json_response(response.parse_json(), response.status)

        try:
            return await asyncio.to_thread(forward_request)
        except VeraError as error:
            detail = f"the relay that decides leases is unavailable ({error.kind})"
            raise RequestError(503, "unavailable", detail) from None


def _check_deadline(request: LeaseRequest, now: int) -> None:
    if not 0 <= request.deadline - now <= _MAX_DEADLINE_MS:
        raise Refused("the request's deadline is not current", kind="request_expired")
