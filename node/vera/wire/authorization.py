"""The short-lived signature that authenticates a request to a relay. See `spec/membership.md`."""

from dataclasses import dataclass
from hashlib import sha256

from vera import limits
from vera.errors import Invalid
from vera.wire import keys
from vera.wire.signed_documents import encode_statement, is_signed_statement, sign_statement

HEADER = "Vera-Auth"
# The scope of every read request. A write's scope comes from `build_write_scope`.
READ_SCOPE = "read"

_MAX_TIMESTAMP_DIGITS = 18


@dataclass(frozen=True)
class Authorization:
    """A `Vera-Auth` header whose signature is valid. `check_time` checks its expiry."""

    key: str
    expires: int
    url: str  # The URL that the client used to reach the relay.

    def check_time(self, now_ms: int) -> None:
        """Raise `Invalid` if the signature has expired or its lifetime exceeds the limit."""
        remaining_ms = self.expires - now_ms
        if not 0 <= remaining_ms <= limits.MAX_AUTHORIZATION_LIFETIME_MS:
            raise Invalid(
                "auth_expired",
                f"by the relay's clock the signature expires in {remaining_ms // 1000:,} s; "
                f"the allowed range is 0 to {limits.MAX_AUTHORIZATION_LIFETIME_MS // 1000:,} s",
            )


@dataclass(frozen=True)
class Delegation:
    """A member's signed statement that `read_key` may read on its behalf until `not_after`."""

    member_key: str
    read_key: str
    not_after: int
    sig: str

    def to_text(self) -> str:
        return f"{self.member_key}.{self.read_key}.{self.not_after}.{self.sig}"


@dataclass(frozen=True)
class ReadKey:
    signer: keys.Signer
    delegation: Delegation


def build_write_scope(path: str, body: bytes) -> str:
    return f"POST {path} {sha256(body).hexdigest()}"


def sign_request(
    signer: keys.Signer, relay_key: str, url: str, scope: str, relay_time_ms: int
) -> str:
    """Return the `Vera-Auth` header value that authorizes `scope` at one relay."""
    expires_at_ms = relay_time_ms + limits.DEFAULT_AUTHORIZATION_LIFETIME_MS
    statement = _encode_request_statement(relay_key, url, expires_at_ms, scope)
    signature = sign_statement(signer, statement)
    return f"{signer.key} {expires_at_ms} {signature} {url}"


def sign_delegated_read(read_key: ReadKey, relay_key: str, url: str, relay_time_ms: int) -> str:
    """Return the `Vera-Auth` header value with which `read_key` reads on a member's behalf."""
    delegation = read_key.delegation
    expires_at_ms = relay_time_ms + limits.DEFAULT_AUTHORIZATION_LIFETIME_MS
    statement = _encode_read_statement(relay_key, url, expires_at_ms, delegation.member_key)
    signature = sign_statement(read_key.signer, statement)
    return f"{delegation.to_text()} {expires_at_ms} {signature} {url}"


def verify_authorization(header: str, relay_key: str, scope: str) -> Authorization:
    """Verify `header`. For a read key, the result names the member that delegated to it."""
    credential, _, remainder = header.partition(" ")
    expiry_text, _, remainder = remainder.partition(" ")
    signature, _, url = remainder.partition(" ")
    if _is_timestamp(expiry_text):
        expires_at_ms = int(expiry_text)
        statement = _encode_request_statement(relay_key, url, expiry_text, scope)
        if is_signed_statement(credential, statement, signature):
            return Authorization(credential, expires_at_ms, url)
        delegation = verify_delegation(credential) if scope == READ_SCOPE else None
        # `check_time` enforces `expires_at_ms`, so this bound also enforces `not_after`.
        if delegation and expires_at_ms <= delegation.not_after:
            statement = _encode_read_statement(relay_key, url, expiry_text, delegation.member_key)
            if is_signed_statement(delegation.read_key, statement, signature):
                return Authorization(delegation.member_key, expires_at_ms, url)
    raise Invalid("auth_required", f"this request requires a member's signature in {HEADER}")


def sign_delegation(member: keys.Signer, read_key: str, not_after: int) -> Delegation:
    statement = _encode_delegation_statement(member.key, read_key, not_after)
    return Delegation(member.key, read_key, not_after, sign_statement(member, statement))


def verify_delegation(text: str) -> Delegation | None:
    """Parse and verify `text`. Return None if it is not a valid delegation."""
    fields = text.split(".")
    if len(fields) != 4:
        return None
    member_key, read_key, not_after, signature = fields
    if not keys.is_key(read_key) or not _is_timestamp(not_after):
        return None
    statement = _encode_delegation_statement(member_key, read_key, not_after)
    if not is_signed_statement(member_key, statement, signature):
        return None
    return Delegation(member_key, read_key, int(not_after), signature)


def _is_timestamp(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) <= _MAX_TIMESTAMP_DIGITS


def _encode_request_statement(relay_key: str, url: str, expiry: int | str, scope: str) -> bytes:
    return encode_statement("vera/request/v1", relay_key, url, expiry, scope)


def _encode_read_statement(relay_key: str, url: str, expiry: int | str, member_key: str) -> bytes:
    return encode_statement("vera/delegated-read/v1", relay_key, url, expiry, member_key)


def _encode_delegation_statement(member_key: str, read_key: str, not_after: int | str) -> bytes:
    return encode_statement("vera/read-key/v1", member_key, read_key, not_after)
