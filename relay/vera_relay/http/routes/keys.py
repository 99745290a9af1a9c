"""`POST /key`, which checks a key record and carries it into the log, and `GET /key`."""

from aiohttp import web

from vera.errors import Invalid
from vera.trust.key_records import KEY_TOPIC, KeyRecord, verify_key_record
from vera.wire.canonical import Json
from vera.wire.envelope import Draft
from vera_relay.errors import RequestError
from vera_relay.http.authentication import Authenticator
from vera_relay.http.chain_requests import run_chain_request
from vera_relay.http.request_body import UploadLimiter, parse_json_object
from vera_relay.http.responses import build_json_response
from vera_relay.key_checks import has_key_record
from vera_relay.services import RelayServices

_MAX_APPEND_ATTEMPTS = 50


class KeyRoutes:
    def __init__(
        self, services: RelayServices, authenticator: Authenticator, uploads: UploadLimiter
    ) -> None:
        self._access = services.access
        self._chain = services.chain
        self._authenticator = authenticator
        self._uploads = uploads

    async def get_recovery_state(self, request: web.BaseRequest) -> web.Response:
        """Respond whether the key that signed `request` is a member's recovery key."""
        recovery_key = self._authenticator.identify_reader(request)
        key = self._access.get_policy().get_recoverable_key(recovery_key)
        if key is None or not self._access.is_admitted(key):
            raise RequestError(403, "unknown_recovery_key", "no member has this recovery key")
        return build_json_response({"ok": True})

    async def post_key_record(self, request: web.BaseRequest) -> web.Response:
        self._authenticator.check_bearer_token(request)
        document = parse_json_object(await self._uploads.read_control_body(request))
        try:
            record = verify_key_record(document)
        except Invalid as error:
            raise RequestError(400, error.kind, error.message) from None
        return await run_chain_request(
            self._chain, lambda: self._append_record(record, document), _MAX_APPEND_ATTEMPTS
        )

    async def _append_record(self, record: KeyRecord, document: Json) -> web.Response:
        if has_key_record(self._access.trust_cache, record):
            return build_json_response({"ok": True, "reason": "duplicate"})
        if refusal_reason := self._access.find_key_record_refusal(record):
            raise RequestError(403, "key_record_refused", refusal_reason)
        await self._chain.append_draft(Draft("announce", KEY_TOPIC, document))
        return build_json_response({"ok": True}, 201)
