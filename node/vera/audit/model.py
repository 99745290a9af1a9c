"""The options and the results of an audit."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from vera.directory.identity import Identity
from vera.log.report import Report
from vera.transparency.checkpoint import Checkpoint, Quorum, WitnessStatus
from vera.wire.canonical import Json


@dataclass(frozen=True)
class AuditOptions:
    keys: Sequence[str] = ()  # if not empty, each relay must have one of these keys
    checkpoints: Sequence[Checkpoint] = ()  # the relays' logs must be consistent with these
    quorum: Quorum | None = None  # the witnesses that must have cosigned each log
    attestations: Mapping[str, Json] = field(default_factory=dict)  # by file name
    roots: frozenset[str] = frozenset()  # whose admins may erase; by default, each relay's claim
    snapshot_directory: Path | None = None  # the directory for a snapshot of the relay
    evidence_directory: Path | None = None  # the directory for proof files
    # Receives the URL of a private relay, and returns the identity that can read it.
    get_member_identity: Callable[[str], Identity] | None = None


@dataclass
class RelayAudit:
    source: str  # a URL, or the path of a snapshot
    key: str | None
    checkpoint: Checkpoint | None
    report: Report
    witness_status: WitnessStatus | None = None

    def to_json(self) -> dict[str, Json]:
        checkpoint_json = None
        witness_json = None
        if self.checkpoint:
            checkpoint_json = self.checkpoint.to_json()
            if self.witness_status:
                witness_json = self.witness_status.to_json(self.checkpoint.size)
        return {
            "url": self.source,
            "key": self.key,
            "checkpoint": checkpoint_json,
            "witnessed": witness_json,
            "messages": self.report.messages,
            "erased": self.report.erased,
            "ok": self.report.ok,
        }


@dataclass
class AuditResult:
    relays: list[RelayAudit] = field(default_factory=list)
    report: Report = field(default_factory=Report)  # for all relays; see `Problem.relay`

    def to_json(self) -> dict[str, Json]:
        relays = [relay.to_json() for relay in self.relays]
        # The fields of a single relay also appear at the top level.
        single_relay_fields = relays[0] if len(relays) == 1 else {}
        return {**single_relay_fields, **self.report.to_json(), "relays": relays}
