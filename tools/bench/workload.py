"""The standard workload: messages with 500-byte bodies from 64 senders, in round-robin order."""

import random
import string
from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from hashlib import sha256
from itertools import islice, repeat
from pathlib import Path
from typing import NamedTuple

import platformdirs

from vera import Node
from vera.system.clock import get_time_ms
from vera.trust.permits import Permit, build_permit_drafts, sign_permit
from vera.wire.envelope import Draft, parse_envelope, sign_draft
from vera.wire.keys import Signer

SENDER_COUNT = 64
TOPIC_COUNT = 16
BODY_BYTES = 500
CACHE_GROWTH_PER_SENDER = 200

SIGNERS = [Signer(sha256(b"bench sender %d" % index).digest()) for index in range(SENDER_COUNT)]
ALLOWED_SIGNERS = SIGNERS[::2]

_TEXT_LENGTH = BODY_BYTES - len('{"text":""}')
_TEXT_ALPHABET = string.ascii_lowercase + " " * 5

# For each sender, its encoded messages in order.
type Chains = Sequence[Sequence[bytes]]


class ChainHead(NamedTuple):
    """The `seq` and link of a sender's last envelope."""

    seq: int = 0
    link: str | None = None


def sign_chains(length: int, heads: Sequence[ChainHead] = ()) -> Chains:
    """Sign `length` envelopes for each sender, continuing from `heads` if there are any."""
    if not heads:
        heads = [ChainHead()] * SENDER_COUNT
    with ProcessPoolExecutor() as pool:
        return list(pool.map(_sign_chain, range(SENDER_COUNT), heads, repeat(length)))


def write_archive(message_count: int, archive_path: Path) -> None:
    """Write the first `message_count` envelopes of the workload to `archive_path`.

    Each proof of work takes a millisecond, so the envelopes are cached between runs.
    """
    cache_path = platformdirs.user_cache_path("vera-bench", ensure_exists=True) / "messages.jsonl"
    with open(cache_path, "a+b") as cache:
        cache.seek(0)
        cached_count = 0
        last_lines: deque[bytes] = deque(maxlen=SENDER_COUNT)  # one for each sender
        for line in cache:
            cached_count += 1
            last_lines.append(line)
        while cached_count < message_count:
            last_envelopes = map(parse_envelope, last_lines)
            heads = [ChainHead(envelope.seq, envelope.link) for envelope in last_envelopes]
            new_lines = _interleave_chains(sign_chains(CACHE_GROWTH_PER_SENDER, heads))
            cache.write(b"\n".join(new_lines) + b"\n")
            cache.flush()
            last_lines.extend(new_lines)
            cached_count += len(new_lines)
        cache.seek(0)
        with open(archive_path, "wb") as archive:
            archive.writelines(islice(cache, message_count))


def publish_grants(root: Node, member_keys: Iterable[str]) -> None:
    """Make `root` grant level 1 to each of `member_keys`."""
    signed_permits = []
    for seq, member_key in enumerate(member_keys, start=1):
        permit = Permit("grant", root.key, seq, member_key, 1)
        signed_permits.append(sign_permit(root.node_directory.signer, permit, 0))
    root.sync_service.publish_drafts(build_permit_drafts(signed_permits))


def _interleave_chains(chains: Chains) -> list[bytes]:
    lines: list[bytes] = []
    for lines_with_same_seq in zip(*chains, strict=True):
        lines.extend(lines_with_same_seq)
    return lines


def _sign_chain(sender_index: int, head: ChainHead, length: int) -> list[bytes]:
    rng = random.Random(f"{sender_index}/{head.seq}")
    link = head.link
    lines = []
    for seq in range(head.seq + 1, head.seq + length + 1):
        text = "".join(rng.choices(_TEXT_ALPHABET, k=_TEXT_LENGTH))
        draft = Draft("announce", f"topic-{rng.randrange(TOPIC_COUNT)}", {"text": text})
        envelope = sign_draft(draft, SIGNERS[sender_index], seq, link, get_time_ms())
        lines.append(envelope.line)
        link = envelope.link
    return lines
