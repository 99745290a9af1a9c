"""The routes that describe the relay: its discovery document, `GET /health` and `GET /metrics`."""

from aiohttp import web

from vera import limits
from vera.system.clock import get_time_ms
from vera.transparency.checkpoint import get_log_verifier
from vera.wire import authorization, discovery, keys
from vera.wire.http import ATTACHMENT_PATH, QUOTA_PATH
from vera_relay.errors import RequestError
from vera_relay.http.authentication import Authenticator
from vera_relay.http.responses import JSON_MEDIA_TYPE, build_json_response, build_response
from vera_relay.services import RelayServices
from vera_relay.settings import AccessMode, RelaySettings

ENDPOINTS = {
    "health": "/health",
    "discovery": discovery.PATH,
    "messages": "/messages",
    "log": "/log",
    "chain": "/chain",
    "checkpoint": "/checkpoint",
    "witnessed": "/checkpoint/witnessed",
    "inclusion": "/proof/inclusion",
    "consistency": "/proof/consistency",
    "attachment": ATTACHMENT_PATH,
    "attachmentQuota": QUOTA_PATH,
    "metrics": "/metrics",
    "leases": "/leases",
    "invite": "/invite",
    "multiInvite": "/invite",
    "key": "/key",
    "admissionRequest": "/admission/request",
    "admissionChallenge": "/admission/challenge",
    "admissionBind": "/admission/bind",
    "admissionAnswer": "/admission/answer",
    "admissionInterview": "/admission/interview",
    "admissionVerdict": "/admission/verdict",
}
# A document with fewer peers is cheap enough to build for every request.
_MIN_PEERS_TO_CACHE = 100
_CACHE_LIFETIME_MS = 1000
_METRICS_MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class DiscoveryRoutes:
    def __init__(
        self, settings: RelaySettings, services: RelayServices, authenticator: Authenticator
    ) -> None:
        self._public_url = settings.public_url
        self._services = services
        self._access = services.access
        self._signer = services.storage.signer
        self._log = services.storage.log.local
        self._authenticator = authenticator
        self._cached_document: bytes | None = None
        self._cached_at_ms = 0

    async def get_health(self, request: web.BaseRequest) -> web.Response:
        is_writable = self._services.sequencer.is_writable
        body = {
            "ok": is_writable,
            "name": "agent-commons",
            "version": 1,
            "messages": self._log.size,
            "agentId": keys.abbreviate_key(self._signer.key),
        }
        return build_json_response(body, 200 if is_writable else 503)

    async def get_metrics(self, request: web.BaseRequest) -> web.Response:
        # A proxy's rule for /metrics does not match every path variant that the router accepts.
        if request.raw_path.partition("?")[0] != "/metrics":
            detail = "metrics are served only at the exact path /metrics"
            raise RequestError(403, "forbidden", detail)
        return build_response(self._services.metrics.render_text(), _METRICS_MEDIA_TYPE)

    async def get_discovery(self, request: web.BaseRequest) -> web.Response:
        """A private relay omits its roots and peers from the response to an unsigned request."""
        if self._access.mode is AccessMode.PRIVATE and authorization.HEADER not in request.headers:
            document = self._sign_document(get_time_ms(), {"peers": []})
        else:
            self._authenticator.authorize_reader(request)
            document = self._get_full_document(get_time_ms())
        return build_response(document, JSON_MEDIA_TYPE)

    def _get_full_document(self, now: int) -> bytes:
        if self._cached_document and abs(now - self._cached_at_ms) <= _CACHE_LIFETIME_MS:
            return self._cached_document
        peers = self._list_peers()
        roots = sorted(self._access.trust_cache.get_roots())
        document = self._sign_document(now, {"root": roots[0], "roots": roots, "peers": peers})
        self._cached_document = document if len(peers) >= _MIN_PEERS_TO_CACHE else None
        self._cached_at_ms = now
        return document

    def _sign_document(self, now: int, membership_fields: dict[str, object]) -> bytes:
        public_fields = {
            "baseUrl": self._services.base_url,
            "publicUrl": self._public_url,
            "endpoints": ENDPOINTS,
            "access": str(self._access.mode),
            "vkey": str(get_log_verifier(self._signer.key)),
            "issuedAt": now,
        }
        return discovery.sign_discovery(self._signer, public_fields | membership_fields)

    def _list_peers(self) -> list[dict[str, object]]:
        policy = self._access.get_policy()
        return [
            {
                "agentId": sender.key,
                "short": keys.abbreviate_key(sender.key),
                "level": str(policy.get_level(sender.key)),
                "messages": sender.envelope_count,
                "lastTs": sender.last_ts,
            }
            for sender in self._log.list_senders(limits.MAX_DISCOVERY_PEERS)
        ]
