"""The erasure record, and who may sign one. See `spec/erasure.md`."""

from dataclasses import dataclass
from enum import IntEnum

from vera.trust.access_policy import AccessPolicy
from vera.trust.levels import Level
from vera.wire import keys
from vera.wire.canonical import to_safe_integer
from vera.wire.envelope import Draft, Envelope
from vera.wire.tombstone import Target, Tombstone
from vera.wire.validators import has_exact_fields, is_digest

ERASURE_TOPIC = "vera/erasure"

_BODY_FIELDS = frozenset(("digest", "from", "leaf", "link", "seq"))


class Authority(IntEnum):
    """The right of a record's signer to erase its target, from the weakest to the strongest."""

    NONE = 0
    # The signer claims to be the author, but is not a member. A relay could have made that key.
    UNKNOWN_AUTHOR = 1
    MEMBER = 2  # An admin, or an author who is a member.


@dataclass(frozen=True)
class Erasure:
    """An erasure record. `target` and `leaf` are its signer's claims."""

    envelope: Envelope
    position: int  # Of `envelope` in the log that it was read from.
    target: Target
    leaf: bytes

    @property
    def eraser(self) -> str:
        return self.envelope.sender

    def is_true_of(self, envelope: Envelope) -> bool:
        """Return whether `envelope` is the message that this record describes."""
        return not envelope.is_record and Target.from_envelope(envelope) == self.target

    def covers_tombstone(self, tombstone: Tombstone) -> bool:
        return tombstone.target == self.target and tombstone.leaf in (None, self.leaf)


def build_erasure_draft(target: Target, leaf: bytes) -> Draft:
    body = {
        "digest": target.digest.hex(),
        "from": target.sender,
        "leaf": leaf.hex(),
        "link": target.link,
        "seq": target.seq,
    }
    return Draft("announce", ERASURE_TOPIC, body)


def parse_erasure(envelope: Envelope, position: int) -> Erasure | None:
    """Return None unless `envelope` is a well-formed erasure record."""
    if envelope.topic != ERASURE_TOPIC:
        return None
    body = envelope.fields["body"]
    if not has_exact_fields(body, _BODY_FIELDS) or not keys.is_key(body["from"]):
        return None
    seq = to_safe_integer(body["seq"])
    hashes = (body["digest"], body["leaf"], body["link"])
    if seq is None or seq < 1 or not all(map(is_digest, hashes)):
        return None
    target = Target(bytes.fromhex(body["digest"]), body["from"], seq, body["link"])
    return Erasure(envelope, position, target, bytes.fromhex(body["leaf"]))


def get_authority(policy: AccessPolicy, eraser: str, author: str) -> Authority:
    """Return the right of the key `eraser` to erase a message of `author` under `policy`."""
    if policy.is_revoked(eraser):  # A retired key is revoked too.
        return Authority.NONE
    if policy.get_level(eraser) is Level.ADMIN and not _has_expiring_grant(policy, eraser):
        return Authority.MEMBER
    if policy.get_current_key(author) != eraser:
        return Authority.NONE
    if policy.is_member(eraser) or eraser in policy.allow_list:
        return Authority.MEMBER
    return Authority.UNKNOWN_AUTHOR


def _has_expiring_grant(policy: AccessPolicy, key: str) -> bool:
    """Only a record's `ts` could show that it preceded the expiry, and its signer chooses that."""
    grant = policy.trust.effective_grants.get(key)
    while grant and grant.issuer and grant.level == Level.ADMIN:
        if grant.not_after is not None:
            return True
        grant = policy.trust.effective_grants.get(grant.issuer)
    return False
