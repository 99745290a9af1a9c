"""The line that a log stores in place of an erased envelope. See `spec/erasure.md`.

A tombstone with a `leaf` has overwritten a line, and stands for that line in the Merkle tree. One
without is a *placeholder*, which a log appends if it never had the line.
"""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from vera.wire import keys
from vera.wire.canonical import MAX_SAFE_INTEGER
from vera.wire.envelope import Envelope

TOMBSTONE_PREFIX = b'{"erased":"'

_HASH = rb"[A-Za-z0-9_-]{42}[AEIMQUYcgkosw048]"  # 32 bytes in canonical base64url
# The pattern has one spelling for each tombstone, and matches no envelope.
_PATTERN = re.compile(
    rb'\{"erased":"(%s)","from":"(%s)"(?:,"leaf":"(%s)")?,"link":"(%s)",'
    rb'"seq":([1-9][0-9]{0,15})\} *' % (_HASH, _HASH, _HASH, _HASH)
)


class Target(NamedTuple):
    """What identifies an erased envelope, whichever stamp and spelling its line had."""

    digest: bytes
    sender: str
    seq: int
    link: str

    @classmethod
    def from_envelope(cls, envelope: Envelope) -> Target:
        return cls(envelope.digest, envelope.sender, envelope.seq, envelope.link)

    @property
    def id(self) -> str:
        return self.digest[:16].hex()


@dataclass(slots=True, eq=False)
class Tombstone:
    """It has the attributes by which a log orders and links an `Envelope`."""

    digest: bytes
    sender: str
    seq: int
    link: str
    leaf: bytes | None
    line: bytes = field(repr=False)
    prev: None = None

    @property
    def target(self) -> Target:
        return Target(self.digest, self.sender, self.seq, self.link)

    @property
    def id(self) -> str:
        return self.target.id


type LogItem = Envelope | Tombstone


def is_placeholder(item: LogItem) -> bool:
    return isinstance(item, Tombstone) and item.leaf is None


def build_tombstone(target: Target, leaf: bytes | None = None, length: int = 0) -> Tombstone:
    """Return a tombstone that is padded to `length` bytes. No canonical line is shorter than it."""
    digest_text = keys.encode_base64url(target.digest)
    link_text = keys.encode_base64url(bytes.fromhex(target.link))
    leaf_member = "" if leaf is None else f',"leaf":"{keys.encode_base64url(leaf)}"'
    text = (
        f'{{"erased":"{digest_text}","from":"{target.sender}"{leaf_member},'
        f'"link":"{link_text}","seq":{target.seq}}}'
    )
    return Tombstone(*target, leaf, text.encode().ljust(length))


def parse_tombstone(line: bytes) -> Tombstone | None:
    """Return None unless `line` is a well-formed tombstone. This does not check its record."""
    match = _PATTERN.fullmatch(line)
    if match is None or int(match[5]) > MAX_SAFE_INTEGER:
        return None
    digest = keys.decode_base64url(match[1].decode())
    leaf = keys.decode_base64url(match[3].decode()) if match[3] else None
    link = keys.decode_base64url(match[4].decode()).hex()
    return Tombstone(digest, match[2].decode(), int(match[5]), link, leaf, line)
