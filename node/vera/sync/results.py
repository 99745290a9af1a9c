"""The results of a pull, a push, a post or an import."""

from collections import Counter
from dataclasses import dataclass, field

from vera.errors import Misconduct, Refused, VeraError
from vera.sync.relay_registry import Relay
from vera.text.formatting import format_timestamp
from vera.transparency.checkpoint import Checkpoint, WitnessStatus
from vera.wire.attachment import Attachment
from vera.wire.canonical import Json


@dataclass
class ReceiveCounts:
    accepted: int = 0
    duplicates: int = 0
    reasons: Counter[str] = field(default_factory=Counter)  # Rejected lines, by error kind.

    @property
    def rejected(self) -> int:
        return self.reasons.total()

    @property
    def read(self) -> int:
        return self.accepted + self.duplicates + self.rejected

    def add_counts(self, other: ReceiveCounts) -> None:
        self.accepted += other.accepted
        self.duplicates += other.duplicates
        self.reasons += other.reasons

    def to_json(self) -> dict[str, Json]:
        return {
            "read": self.read,
            "accepted": self.accepted,
            "duplicates": self.duplicates,
            "rejected": self.rejected,
            "reasons": dict(self.reasons),
        }


@dataclass
class RelayResult:
    """The result of a sync with one relay."""

    relay: Relay
    received: ReceiveCounts = field(default_factory=ReceiveCounts)
    pushed: int = 0  # Envelopes that the relay accepted.
    skipped: int = 0  # Envelopes that the relay already had.
    waiting: int = 0  # Envelopes that remain in the outbox.
    pulled: bool = False  # Whether every line that the relay offered was read.
    checkpoint: Checkpoint | None = None
    witnessed: WitnessStatus | None = None
    error: VeraError | None = None
    clock_skew_ms: int = 0  # The local clock minus the relay's, accurate to about a minute.
    # Why the relay lacks an attachment of this node's, by message id.
    attachment_errors: dict[str, VeraError] = field(default_factory=dict)

    def to_json(self) -> dict[str, Json]:
        witness_json = None
        if self.checkpoint and self.witnessed:
            witness_json = self.witnessed.to_json(self.checkpoint.size)
        return {
            **self.relay.to_json(),
            **self.received.to_json(),
            "pushed": self.pushed,
            "skipped": self.skipped,
            "waiting": self.waiting,
            "checkpoint": self.checkpoint.to_json() if self.checkpoint else None,
            "witnessed": witness_json,
            "error": self.error.to_json() if self.error else None,
            "attachment_errors": [
                {"id": message_id, **error.to_json()}
                for message_id, error in self.attachment_errors.items()
            ],
        }


@dataclass
class SyncReport:
    relay_results: list[RelayResult] = field(default_factory=list)
    failure: VeraError | None = None  # An error that is not specific to one relay.

    @property
    def received(self) -> ReceiveCounts:
        total = ReceiveCounts()
        for result in self.relay_results:
            total.add_counts(result.received)
        return total

    @property
    def pulled(self) -> bool:
        return any(result.pulled for result in self.relay_results)

    @property
    def error(self) -> VeraError | None:
        """The error of the sync as a whole.

        `Misconduct` by any relay counts. A relay's other errors count only if every relay failed.
        """
        errors = [result.error for result in self.relay_results if result.error]
        for error in errors:
            if isinstance(error, Misconduct):
                return error
        if errors and len(errors) == len(self.relay_results):
            return min(errors, key=lambda error: error.exit_code)
        return self.failure

    def raise_any_error(self) -> None:
        """Raise unless every relay succeeded, which an `error` of None does not imply."""
        for error in (self.error, *(result.error for result in self.relay_results)):
            if error:
                raise error

    @property
    def attachment_errors(self) -> list[VeraError]:
        return [error for item in self.relay_results for error in item.attachment_errors.values()]

    @property
    def pull_error(self) -> VeraError | None:
        """The reason why the local log may be out of date. This excludes a refused push."""
        error = self.error
        if isinstance(error, Refused) and self.pulled:
            return None
        return error

    def to_json(self) -> dict[str, Json]:
        results = self.relay_results
        return {
            **self.received.to_json(),
            "pushed": sum(result.pushed for result in results),
            "skipped": sum(result.skipped for result in results),
            "waiting": max((result.waiting for result in results), default=0),
            "complete": not self.attachment_errors
            and not any(result.error or result.relay.out_of_reach for result in results),
            "relays": [result.to_json() for result in results],
        }


@dataclass(frozen=True)
class Posted:
    """A message that is signed and on disk, whether or not a relay has it yet."""

    id: str
    digest: str  # The full digest in hexadecimal; `id` is a prefix of it.
    seq: int
    type: str
    topic: str | None
    to: tuple[str, ...] | None
    published: bool  # Whether a relay has acknowledged it. A record needs half of the relays.
    sync: SyncReport
    attachments: tuple[Attachment, ...] = ()

    @property
    def attachment_error(self) -> VeraError | None:
        """Why no relay that was reached has all of the attachments. A later sync retries."""
        results = [result for result in self.sync.relay_results if not result.error]
        errors = [result.attachment_errors.get(self.id) for result in results]
        return errors[0] if errors and all(errors) else None

    def to_json(self) -> dict[str, Json]:
        return {
            "id": self.id,
            "digest": self.digest,
            "seq": self.seq,
            "type": self.type,
            "topic": self.topic,
            "to": self.to,
            "attachments": [attachment.to_json() for attachment in self.attachments],
            "published": self.published,
            "relays": [result.to_json() for result in self.sync.relay_results],
        }


def format_last_sync(last_sync: int | None) -> str:
    return "never synced" if last_sync is None else f"last synced {format_timestamp(last_sync)}"
