"""A member's signed request for a lease, and the record in which a relay grants it."""

import os
from dataclasses import asdict, dataclass, field, fields, replace
from enum import StrEnum
from functools import lru_cache

from vera import limits
from vera.errors import InputError, Invalid
from vera.leases.resources import check_resource
from vera.wire import keys
from vera.wire.canonical import MAX_SAFE_INTEGER, Json
from vera.wire.envelope import ID_PATTERN, Draft, Envelope
from vera.wire.signed_documents import encode_statement, is_signed_statement, sign_statement
from vera.wire.validators import has_exact_fields, raise_ill_formed

LEASE_TOPIC = "vera/lease"
LEASES_PATH = "/leases"


class Action(StrEnum):
    ACQUIRE = "acquire"
    RENEW = "renew"
    RELEASE = "release"
    FORCE_RELEASE = "force-release"


@dataclass(frozen=True)
class Lease:
    resource: str = field(repr=False)  # untrusted text, on one printable line
    holder: str
    expires: int  # in milliseconds since 1970, by the relay's clock
    fencing_token: int

    def to_json(self) -> dict[str, Json]:
        return asdict(self)


def generate_nonce() -> str:
    return os.urandom(16).hex()


@dataclass(frozen=True)
class LeaseRequest:
    relay: str  # the key of the relay that decides
    key: str
    action: str
    resource: str
    ttl: int | None  # in milliseconds
    fencing_token: int | None
    deadline: int  # By the relay's clock. After it, the request has no effect.
    nonce: str = field(default_factory=generate_nonce)
    sig: str = ""

    def sign_with(self, signer: keys.Signer) -> LeaseRequest:
        return replace(self, sig=sign_statement(signer, self.encode_statement()))

    def encode_statement(self) -> bytes:
        return encode_statement(
            "vera/lease-request/v1",
            *(self.relay, self.key, self.action, self.resource),
            *(self.ttl or 0, self.fencing_token or 0, self.deadline, self.nonce),
        )

    def to_json(self) -> dict[str, Json]:
        return dict(vars(self))


@dataclass(frozen=True)
class LeaseRecord:
    envelope: Envelope
    request: LeaseRequest
    lease: Lease  # After a release, its `expires` is the record's time.
    serial: int
    previous: str | None  # the id of the relay's previous lease record
    held: list[str] | None  # In a snapshot, the id of the last record of each unexpired lease.


_REQUEST_FIELDS = {item.name for item in fields(LeaseRequest)}
_RECORD_FIELDS = {"request", "resource", "fencing_token", "until", "serial", "previous", "held"}
# A request is verified when it is sent or received, and again in its record.
_is_signed_cached = lru_cache(maxsize=64)(is_signed_statement)


def verify_request(value: Json) -> LeaseRequest:
    """Parse `value` and verify its signature. Raises `Invalid`."""
    if not has_exact_fields(value, _REQUEST_FIELDS):
        raise_ill_formed("the lease request")
    request = LeaseRequest(**value)
    is_valid = (
        keys.is_key(request.relay)
        and keys.is_key(request.key)
        and type(request.sig) is str
        and request.action in list(Action)
        and _is_resource(request.resource)
        and (request.ttl is None or _is_positive_integer(request.ttl))
        and limits.MIN_LEASE_MS <= (request.ttl or limits.MIN_LEASE_MS) <= limits.MAX_LEASE_MS
        and (request.fencing_token is None or _is_positive_integer(request.fencing_token))
        and _is_positive_integer(request.deadline)
        and _is_id(request.nonce)
    )
    if not is_valid:
        raise_ill_formed("the lease request")
    if not _is_signed_cached(request.key, request.encode_statement(), request.sig):
        raise Invalid("bad_sig", "`sig` is not a signature of the lease request by `key`")
    return request


def build_record_draft(
    request: LeaseRequest, lease: Lease, serial: int, previous: str | None, held: list[str] | None
) -> Draft:
    body = {
        "request": request.to_json(),
        "resource": lease.resource,
        "fencing_token": lease.fencing_token,
        "until": lease.expires,
        "serial": serial,
        "previous": previous,
        "held": held,
    }
    return Draft("announce", LEASE_TOPIC, body, expires=get_record_expiry(serial))


def get_record_expiry(serial: int) -> int:
    """Return a time by which each lease up to `serial` has expired. Logs index this field."""
    return serial + limits.MAX_LEASE_MS


def parse_record(envelope: Envelope) -> LeaseRecord:
    """Raises `Invalid`. The caller has verified the signature of `envelope`."""
    envelope_fields = envelope.fields
    body = envelope_fields["body"]
    if envelope.topic != LEASE_TOPIC or not has_exact_fields(body, _RECORD_FIELDS):
        raise_ill_formed("the lease record")
    request = verify_request(body["request"])
    held = body["held"]
    is_valid = (
        request.relay == envelope.sender
        and _is_resource(body["resource"])
        and all(_is_positive_integer(body[name]) for name in ("fencing_token", "until", "serial"))
        and envelope_fields.get("expires") == get_record_expiry(body["serial"])
        and (body["previous"] is None or _is_id(body["previous"]))
        and (held is None or (type(held) is list and all(map(_is_id, held))))
    )
    if not is_valid:
        raise_ill_formed("the lease record")
    lease = Lease(body["resource"], request.key, body["until"], body["fencing_token"])
    return LeaseRecord(envelope, request, lease, body["serial"], body["previous"], held)


def is_lease_record(envelope: Envelope) -> bool:
    try:
        return envelope.topic == LEASE_TOPIC and bool(parse_record(envelope))
    except Invalid:
        return False


def _is_resource(value: Json) -> bool:
    if type(value) is not str:
        return False
    try:
        check_resource(value)
    except InputError:
        return False
    return True


def _is_positive_integer(value: Json) -> bool:
    return type(value) is int and 0 < value <= MAX_SAFE_INTEGER


def _is_id(value: Json) -> bool:
    return type(value) is str and ID_PATTERN.fullmatch(value) is not None
