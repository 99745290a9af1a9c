"""A query for calls, and its results."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime
from enum import StrEnum

from vera import limits
from vera.errors import InputError
from vera.sync.results import SyncReport
from vera.text.escaping import quote_untrusted
from vera.wire.canonical import Json

_UNIT_MS = {
    "s": 1000,
    "m": limits.MINUTE_MS,
    "h": 60 * limits.MINUTE_MS,
    "d": limits.DAY_MS,
    "w": 7 * limits.DAY_MS,
}
_DURATION_PATTERN = re.compile(r"([0-9]{1,5}) ?([smhdw])")
_MILLISECONDS_PATTERN = re.compile(r"[0-9]{12,15}")
_MAX_DATE_CHARS = len("2027-01-31")


class CallDecision(StrEnum):
    ALLOWED = "allowed"
    OBSERVED = "observed"  # It ran only because the policy was in observe mode.
    APPROVED = "approved"
    PENDING = "pending"  # The council had not decided when the call returned.
    DENIED = "denied"
    UNVERIFIED = "unverified"  # The batch claims an approval that the log does not show.


class ProblemKind(StrEnum):
    MISSING = "missing"
    INVALID = "invalid"
    UNREADABLE = "unreadable"
    LOST = "lost"
    DAMAGED = "damaged"


_PROBLEM_DESCRIPTIONS = {
    ProblemKind.MISSING: "signed records that this log lacks, which may be batches of calls",
    ProblemKind.INVALID: "malformed batches",
    ProblemKind.UNREADABLE: "batches for a charter that does not list you as a member or a viewer",
    ProblemKind.LOST: "records of calls that could not be written to its disk",
    ProblemKind.DAMAGED: "damaged lines in this node's log",
}


@dataclass(frozen=True)
class ActivityProblem:
    """A reason why calls may be absent from a result."""

    kind: ProblemKind
    agent: str
    count: int

    @property
    def description(self) -> str:
        return f"{_PROBLEM_DESCRIPTIONS[self.kind]}: {self.count:,}"

    def to_json(self) -> dict[str, Json]:
        return {"kind": str(self.kind), "agent": self.agent, "count": self.count}


@dataclass  # orjson encodes a class with slots at half the speed.
class ActivityCall:
    """`agent` is verified. So are `approvers`, `approval` and `outcome` of an approved call.

    The other fields are what `agent` has signed, and their text is untrusted.
    """

    ts: int
    agent: str  # The key that signed the batch.
    agent_name: str | None
    caller: str | None  # The client on whose behalf a shared gate claims to have acted.
    caller_name: str | None
    council: str
    tool: str
    arguments: dict[str, Json]
    truncated: bool
    cwd: str | None
    decision: CallDecision
    policy_decision: str
    rule: str | None
    reason: str
    denial: str | None  # Why the gate did not start a call that the policy did not deny.
    proposal: str | None
    outcome: str
    published: bool  # False for a call that was read from a spool on this machine.
    approval: str | None = None  # `vote` or `capability`
    approvers: tuple[str, ...] = ()  # Their names in the charter.

    def to_json(self) -> dict[str, Json]:
        return dict(vars(self))


@dataclass(frozen=True)
class ActivityQuery:
    since_ms: int
    until_ms: int  # exclusive
    agent: str | None = None  # A full key.
    tool: str | None = None  # A glob.
    decision: CallDecision | None = None
    includes_held: bool = False  # Whether to read the batches of keys that are not admitted.
    is_own_only: bool = False  # Whether to read only the batches that this node signed.
    # With a seat, only the batches of `council_ids` whose charter has that seat are read.
    seat: str | None = None
    council_ids: frozenset[str] | None = None


@dataclass(frozen=True)
class ActivityReport:
    query: ActivityQuery
    calls: list[ActivityCall]  # newest first
    has_more: bool  # Whether the limit excluded older calls.
    problems: list[ActivityProblem]
    held_count: int  # The batches of keys that are not admitted, which were not read.
    sync: SyncReport

    @property
    def is_complete(self) -> bool:
        return not self.problems and self.sync.pull_error is None


def parse_time_bound(value: str | int, name: str, now_ms: int) -> int:
    """Convert the parameter `name`, which is `since` or `until`, to milliseconds since 1970.

    A time without a zone is in UTC. As `until`, a date includes its whole day.
    """
    if isinstance(value, int):
        return value
    text = value.strip()
    if match := _DURATION_PATTERN.fullmatch(text.lower()):
        return now_ms - int(match[1]) * _UNIT_MS[match[2]]
    if _MILLISECONDS_PATTERN.fullmatch(text):
        return int(text)
    try:
        parsed_time = datetime.fromisoformat(text)
    except ValueError:
        raise InputError(
            f"`{name}` must be a duration such as 24h, a date such as 2027-01-31 or a time such as "
            f"2027-01-31T12:00:00Z, not {quote_untrusted(value)}"
        ) from None
    timestamp_ms = round(parsed_time.replace(tzinfo=parsed_time.tzinfo or UTC).timestamp() * 1000)
    is_date = len(text) <= _MAX_DATE_CHARS
    return timestamp_ms + limits.DAY_MS if is_date and name == "until" else timestamp_ms


def parse_call_decision(text: str) -> CallDecision:
    if text not in CallDecision:
        choices = ", ".join(CallDecision)
        raise InputError(f"`decision` must be one of {choices}, not {quote_untrusted(text)}")
    return CallDecision(text)
