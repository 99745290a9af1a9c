"""Summaries of a node: its peers and its status."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from vera import limits
from vera.directory.node_directory import NodeDirectory
from vera.log.entries import Sender
from vera.log.head import Head
from vera.log.index import Index
from vera.messages.profiles import Profile, normalize_skill, read_profiles
from vera.messages.query import MessageQuery
from vera.sync.chain_writer import ChainWriter
from vera.sync.outbox import Outbox
from vera.sync.relay_registry import Relay, RelayRegistry
from vera.text.formatting import format_count
from vera.transparency.checkpoint import Checkpoint, Quorum, WitnessStatus
from vera.trust.levels import Level
from vera.wire import keys
from vera.wire.canonical import Json


@dataclass(frozen=True)
class Peer:
    key: str
    name: str | None
    level: Level
    is_self: bool
    revoked: bool
    successor: str | None  # The current key, if this one is retired.
    messages: int
    last_seq: int
    last_ts: int | None
    forked_at: int | None
    profile: Profile | None  # None for a key whose messages are held
    shared_name: str | None  # The name that an admin signed, even if a local name replaces it

    @property
    def missing(self) -> int:
        """The number of envelopes missing from its chain. A forked chain can be missing more."""
        return max(0, self.last_seq - self.messages)

    def to_json(self) -> dict[str, Json]:
        return {
            "agentId": self.key,
            "short": keys.abbreviate_key(self.key),
            "name": self.name,
            "shared_name": self.shared_name,
            "self": self.is_self,
            "level": str(self.level),
            "revoked": self.revoked,
            "successor": self.successor,
            "messages": self.messages,
            "lastSeq": self.last_seq,
            "lastTs": self.last_ts,
            "missing": self.missing,
            "forkedAt": self.forked_at,
            "claimed_name": self.profile.claimed_name if self.profile else None,
            "claimed_skills": list(self.profile.claimed_skills) if self.profile else [],
        }


@dataclass(frozen=True)
class RelayStatus:
    relay: Relay
    waiting: int
    refused: int
    checkpoint: Checkpoint | None
    witnessed: WitnessStatus | None

    def to_json(self) -> dict[str, Json]:
        checkpoint_json = None
        witnessed_json = None
        if self.checkpoint:
            checkpoint_json = self.checkpoint.to_json()
            if self.witnessed:
                witnessed_json = self.witnessed.to_json(self.checkpoint.size)
        return self.relay.to_json() | {
            "waiting": self.waiting,
            "refused": self.refused,
            "checkpoint": checkpoint_json,
            "witnessed": witnessed_json,
        }


@dataclass(frozen=True)
class Status:
    key: str
    directory: Path
    messages: int
    senders: int
    held: int
    unread: int  # counted up to `limits.MAX_COUNTED_UNREAD_MESSAGES`
    quarantined: int
    head: Head
    damaged: bool
    stranded: int  # this key's messages that a fork of its chain has blocked
    evidence: list[Path]
    relays: list[RelayStatus]
    quorum: Quorum | None  # the witness quorum that this node requires
    name: str | None  # this key's shared name

    def to_json(self) -> dict[str, Json]:
        return {
            "agentId": self.key,
            "short": keys.abbreviate_key(self.key),
            "name": self.name,
            "dir": str(self.directory),
            "messages": self.messages,
            "senders": self.senders,
            "held": self.held,
            "unread": self.unread,
            "quarantined": self.quarantined,
            "head": {"size": self.head.size, "root": self.head.root},
            "bytes": self.head.end,
            "damaged": self.damaged,
            "stranded": self.stranded,
            "outbox": max((status.waiting for status in self.relays), default=0),
            "evidence": [str(path) for path in self.evidence],
            "relays": [status.to_json() for status in self.relays],
        }


class WaitingCounts(NamedTuple):
    unread: int
    votes: int

    @property
    def summary(self) -> str | None:
        """A sentence with counts and no peer's text, which is safe to show a model unframed."""
        parts = []
        if self.unread:
            parts.append(format_unread_count(self.unread))
        if self.votes:
            parts.append(f"{format_count(self.votes, 'proposal')} waiting for your vote")
        return ", ".join(parts) or None


def format_unread_count(unread_count: int) -> str:
    text = format_count(unread_count, "unread message")
    return f"at least {text}" if unread_count == limits.MAX_COUNTED_UNREAD_MESSAGES else text


def list_peers(node_directory: NodeDirectory) -> list[Peer]:
    """Return each key that has posted, in log order, and then those that only have a level."""
    own_key = node_directory.key
    policy = node_directory.get_policy()
    shared_names = node_directory.get_shared_names()
    registry = RelayRegistry(node_directory.state, node_directory.store)
    relay_keys = [relay.key for relay in registry.list_relays()]
    local_names = node_directory.lookup.names.list_names()
    named_keys = {own_key, *local_names, *shared_names.assigned_names, *relay_keys}
    named_keys.update(policy.successions.current_keys)
    profiles = read_profiles(node_directory.store, {own_key, *policy.posters})

    def build_peers(index: Index) -> list[Peer]:
        first_forks = index.list_first_forks()
        senders = {sender.key: sender for sender in index.list_senders()}
        for key in (*policy.levels, own_key):
            senders.setdefault(key, Sender(0, key))
        return [
            Peer(
                key=key,
                name=node_directory.lookup.get_name(key) if key in named_keys else None,
                level=policy.get_level(key),
                is_self=key == own_key,
                revoked=key in policy.trust.revoked,
                successor=policy.successions.current_keys.get(key),
                messages=sender.envelope_count,
                last_seq=sender.last_seq,
                last_ts=sender.last_ts if sender.envelope_count else None,
                forked_at=first_forks.get(key),
                profile=profiles.get(key),
                shared_name=shared_names.get_name(policy.get_current_key(key)),
            )
            for key, sender in senders.items()
        ]

    return node_directory.store.query_index(build_peers)


def list_peers_with_skill(node_directory: NodeDirectory, skill: str) -> list[Peer]:
    normalized_skill = normalize_skill(skill) if skill else ""
    return [
        peer
        for peer in list_peers(node_directory)
        if peer.profile and normalized_skill in peer.profile.claimed_skills
    ]


def get_status(node_directory: NodeDirectory) -> Status:
    query = MessageQuery(node_directory)
    outbox = Outbox(node_directory)
    registry = RelayRegistry(node_directory.state, node_directory.store)
    quorum = node_directory.trust_files.anchors.read().quorum
    sender_count, message_count = node_directory.store.query_index(Index.count_totals)
    return Status(
        key=node_directory.key,
        name=node_directory.lookup.get_shared_name(node_directory.key),
        directory=node_directory.path,
        messages=message_count,
        senders=sender_count,
        held=query.count_held(),
        unread=query.count_unread(),
        quarantined=len(node_directory.quarantine),
        head=node_directory.store.journal.head,
        damaged=node_directory.store.is_damaged(),
        stranded=len(ChainWriter(node_directory).list_stranded()),
        evidence=registry.evidence.list_files(),
        quorum=quorum,
        relays=[
            _get_relay_status(relay, registry, outbox, quorum) for relay in registry.list_relays()
        ],
    )


def _get_relay_status(
    relay: Relay, registry: RelayRegistry, outbox: Outbox, quorum: Quorum | None
) -> RelayStatus:
    witness_status = None
    if quorum:
        witness_status = quorum.get_witness_status(registry.get_witnessed_checkpoints(relay))
    return RelayStatus(
        relay=relay,
        waiting=outbox.count_waiting(relay),
        refused=len(outbox.list_refused(relay)),
        checkpoint=registry.get_checkpoint(relay),
        witnessed=witness_status,
    )
