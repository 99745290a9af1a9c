"""Authenticates requests by their bearer token or their signed authorization header."""

import hmac
import socket
from functools import lru_cache
from urllib.parse import urlsplit

from aiohttp import web

from vera.errors import Invalid
from vera.system.clock import get_time_ms
from vera.wire import authorization
from vera.wire.url import is_loopback
from vera_relay.access import AccessControl
from vera_relay.errors import RequestError
from vera_relay.settings import AccessMode, RelaySettings

# A reader may use one signature for many requests.
_verify_authorization_cached = lru_cache(maxsize=4096)(authorization.verify_authorization)


class Authenticator:
    """Each public method raises `RequestError` if the request is not authorized."""

    def __init__(self, settings: RelaySettings, access: AccessControl) -> None:
        self._settings = settings
        self._access = access
        self._host_name = socket.gethostname().lower()

    def check_bearer_token(self, request: web.BaseRequest) -> None:
        if self._settings.token is None:
            return
        header = request.headers.get("Authorization", "").encode(errors="replace")
        if not hmac.compare_digest(header, f"Bearer {self._settings.token}".encode()):
            raise RequestError(401, "unauthorized", "this relay requires a valid bearer token")

    def authorize_reader(self, request: web.BaseRequest) -> str | None:
        """Return the key of the member that signed `request`, or None if reads are public."""
        if self._access.mode is not AccessMode.PRIVATE:
            return None
        key = self.identify_reader(request)
        self._access.require_member(key)
        return key

    def reauthorize_reader(self, request: web.BaseRequest, reader_key: str | None) -> None:
        """Check again after a long poll, during which membership or access mode may change."""
        if reader_key is None:
            self.authorize_reader(request)
        else:
            self._access.require_member(reader_key)

    def identify_reader(self, request: web.BaseRequest) -> str:
        """Return the key that signed the read `request`, whether or not it is a member."""
        return self._verify_signature(request, authorization.READ_SCOPE)

    def authorize_operator(self, request: web.BaseRequest, scope: str) -> None:
        self._access.require_operator(self._verify_signature(request, scope))

    def _verify_signature(self, request: web.BaseRequest, scope: str) -> str:
        """Return the key that signed `request` for `scope`."""
        header = request.headers.get(authorization.HEADER, "")
        try:
            credentials = _verify_authorization_cached(header, self._access.relay_key, scope)
            credentials.check_time(get_time_ms())
        except Invalid as error:
            raise RequestError(401, error.kind, error.message) from None
        # Another server could serve this relay's discovery document and replay what it receives.
        if not self._is_own_url(credentials.url, request):
            detail = "the signed URL is not an address of this relay; see its --public-url"
            raise RequestError(401, "auth_other_address", detail)
        return credentials.key

    def _is_own_url(self, url: str, request: web.BaseRequest) -> bool:
        if url == self._settings.public_url:
            return True
        try:
            host = urlsplit(url).hostname or ""
        except ValueError:
            return False
        socket_address = request.get_extra_info("sockname")
        bound_host = socket_address[0] if socket_address else None
        return is_loopback(host) or host in (self._settings.host, bound_host, self._host_name)
