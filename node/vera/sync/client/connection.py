"""A connection to one relay: its discovery document, and requests signed with the node's key."""

import time
from collections.abc import Callable
from functools import partial
from typing import Self

from vera import limits
from vera.directory.identity import Identity
from vera.errors import Invalid, Misconduct, Refused, VeraError
from vera.remedies import Remedy
from vera.sync.client.transport import BodyConsumer, Response, Transport
from vera.system.clock import get_time_ms
from vera.wire import authorization, discovery
from vera.wire.canonical import Json, encode_canonical, parse_json, to_safe_integer
from vera.wire.keys import Signer
from vera.wire.url import normalize_relay_url

REQUEST_TOO_LARGE = "request_too_large"
BODY_LIMIT_HINT = (
    f"ask the operator to allow request bodies of {limits.MAX_LIVE_REQUEST_BYTES:,} bytes or more "
    "(nginx: client_max_body_size), then try again; nothing is lost"
)
_WRONG_URL_HINT = "check that the URL is a relay's"


class BorrowedIdentity:
    """Signs a connection's requests with a key that is not stored, such as a recovery key."""

    is_signer_loaded = True

    def __init__(self, signer: Signer) -> None:
        self.signer = signer
        self.key = signer.key


class Connection:
    def __init__(
        self,
        url: str,
        identity: Identity | BorrowedIdentity | None = None,
        token: str | None = None,
    ) -> None:
        self.url = normalize_relay_url(url)
        self.transport = Transport(self.url, token)
        self.identity = identity
        self.opened_at = time.monotonic()
        self.max_upload_bytes = limits.MAX_BATCH_BYTES  # Each HTTP 413 lowers it.
        self._discovery: discovery.Discovery | None = None
        self._relay_clock_offset_ms = 0  # The relay's clock minus the local monotonic clock.

    def close(self) -> None:
        self.transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def fetch_discovery(self) -> discovery.Discovery:
        """Return the relay's verified discovery document. Only the first call sends a request."""
        if self._discovery is None:
            self._discovery = self._verify_discovery(self.transport.send_request(discovery.PATH))
            # Signature timestamps use the relay's clock, so local clock skew has no effect.
            issued_at = to_safe_integer(self._discovery.document.get("issuedAt"))
            self._relay_clock_offset_ms = (issued_at or get_time_ms()) - _get_monotonic_ms()
        return self._discovery

    def has_private_relay(self) -> bool:
        """Return whether only members may read. Fetches the discovery document if necessary."""
        return self.fetch_discovery().document.get("access") == "private"

    def fetch_member_discovery(self) -> discovery.Discovery:
        """Fetch the document as a member: a private relay hides its root and peers from others."""
        if not self.has_private_relay() or self.identity is None:
            return self.fetch_discovery()
        return self._verify_discovery(self.send_get(discovery.PATH))

    def send_get(
        self,
        path: str,
        *,
        signed: bool = False,
        max_bytes: int = limits.MAX_SMALL_RESPONSE_BYTES,
        wait_seconds: float = 0,
        consume_body: BodyConsumer | None = None,
    ) -> Response:
        """Send a GET, with a signature if `signed` is true or the relay is private."""
        send_get = partial(
            self.transport.send_request,
            path,
            None,
            max_bytes=max_bytes,
            wait_seconds=wait_seconds,
            consume_body=consume_body,
        )
        headers: dict[str, str] = {}
        if signed or self.has_private_relay():
            identity = self.identity
            is_locked = identity is not None and not identity.is_signer_loaded
            if isinstance(identity, Identity) and is_locked and self.fetch_discovery().key:
                return self._send_locked_get(identity, send_get)
            headers = self._build_authorization_headers(authorization.READ_SCOPE)
        return send_get(headers)

    def send_post(self, path: str, body: dict[str, Json], *, signed: bool = False) -> Response:
        content = encode_canonical(body)
        headers = {"Content-Type": "application/json"}
        if signed:
            scope = authorization.build_write_scope(path, content)
            headers |= self._build_authorization_headers(scope)
        return self.transport.send_request(path, content, headers)

    def format_membership_hint(self) -> str:
        key = self.identity.key if self.identity else "KEY"
        return Remedy.REQUEST_MEMBERSHIP.with_values(key=key, url=self.url)

    def build_response_error(self, response: Response, expected: str) -> VeraError:
        """Return the error for an unusable `response`. `expected` describes a usable one."""
        reason = response.parse_json().get("reason")
        if reason == "not_a_member" and "this key was revoked" in response.format_summary():
            message = f"{self.url} is for members only, and reports that this key was revoked"
            return Refused(message, Remedy.REPLACE_KEY, kind="not_a_member")
        if reason == "retired":
            message = f"{self.url} reports that this key has been replaced by another"
            return Refused(message, Remedy.FINISH_KEY_REPLACEMENT, kind="retired")
        if reason in ("not_a_member", "auth_required"):
            message = f"{self.url} is for members only, and this key is not a member"
            return Refused(message, self.format_membership_hint(), kind="not_a_member")
        summary = response.format_summary()
        if reason == "unauthorized":
            hint = Remedy.GIVE_TOKEN.with_values(url=self.url)
            return Refused(f"{self.url} requires a token ({summary})", hint, kind=reason)
        if response.status == 413:
            message = f"{self.url} or a proxy refuses a request of this size ({summary})"
            return Refused(message, BODY_LIMIT_HINT, kind=REQUEST_TOO_LARGE)
        if response.status in (401, 403):
            return Refused(f"{self.url} refuses this key ({summary})")
        message = f"the response from {self.url} is not {expected} ({summary})"
        return Misconduct(message, _WRONG_URL_HINT, kind="bad_reply")

    def _send_locked_get(
        self, identity: Identity, send_get: Callable[[dict[str, str]], Response]
    ) -> Response:
        """Sign with the read key. Ask for the passphrase only if that key is unusable."""
        relay_key = self.fetch_discovery().key or ""
        relay_now = self._get_relay_time_ms()
        # A key that would expire while the request is in flight counts as expired.
        required_until = relay_now + limits.DEFAULT_AUTHORIZATION_LIFETIME_MS
        read_key = identity.get_read_key(required_until)
        hint = Remedy.CREATE_READ_KEY
        if read_key is None:
            cause = f"it has no read key for {self.url} until its passphrase is given"
        elif read_key.delegation.not_after <= required_until:
            cause = f"its read key has expired by the clock of {self.url}"
        else:
            header = authorization.sign_delegated_read(read_key, relay_key, self.url, relay_now)
            response = send_get({authorization.HEADER: header})
            if response.status != 401 or response.parse_json().get("reason") != "auth_required":
                return response
            cause = f"{self.url} does not accept its read key"
            hint = Remedy.UPGRADE_RELAY
        try:
            headers = self._build_authorization_headers(authorization.READ_SCOPE)
        except Refused as error:
            if error.kind != "key_locked":
                raise
            raise Refused(f"this key is locked, and {cause}", hint, kind=error.kind) from None
        return send_get(headers)

    def _build_authorization_headers(self, scope: str) -> dict[str, str]:
        relay_key = self.fetch_discovery().key
        if self.identity is None or relay_key is None:
            return {}
        # Load the signer before reading the clock, because a passphrase prompt can block.
        signer = self.identity.signer
        relay_now = self._get_relay_time_ms()
        header = authorization.sign_request(signer, relay_key, self.url, scope, relay_now)
        return {authorization.HEADER: header}

    def _get_relay_time_ms(self) -> int:
        return _get_monotonic_ms() + self._relay_clock_offset_ms

    def _verify_discovery(self, response: Response) -> discovery.Discovery:
        try:
            if response.status != 200:
                raise Invalid(f"http_{response.status}", response.format_summary())
            return discovery.verify_discovery(parse_json(response.body))
        except Invalid as error:
            raise Misconduct(
                f"{self.url} has no valid discovery document: {error.message}",
                _WRONG_URL_HINT,
                kind="non_json" if error.kind == "bad_json" else error.kind,
            ) from None


def _get_monotonic_ms() -> int:
    return time.monotonic_ns() // 1_000_000
