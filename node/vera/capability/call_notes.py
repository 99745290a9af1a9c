"""The optional members of a call's action. They inform voters, and grant nothing."""

from enum import StrEnum
from typing import NamedTuple

from vera.text.formatting import format_timestamp
from vera.wire.canonical import Json
from vera.wire.validators import has_exact_fields, is_digest, is_timestamp

NOTE_FIELDS = frozenset({"policy", "previous_run"})


class RunOutcome(StrEnum):
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    UNKNOWN = "unknown"  # The `started` receipt has no outcome receipt.


class PolicyNote(NamedTuple):
    """Why the gate's policy requires approval. The field names are those in the action."""

    rule: str | None
    reason: str


class PreviousRun(NamedTuple):
    """A recent run of the same call. The field names are those in the action."""

    proposal: str
    at: int
    outcome: str

    def format_summary(self) -> str:
        return f"{self.format_event()} (proposal {self.proposal[:16]})"

    def format_event(self) -> str:
        """Return the summary without the id, for a text that names the proposal to vote on."""
        time = format_timestamp(self.at)
        return f"the same call already ran at {time}, with the outcome {self.outcome}"


class CallNotes(NamedTuple):
    policy: PolicyNote | None = None
    previous_run: PreviousRun | None = None

    def to_json(self) -> dict[str, Json]:
        return {name: note._asdict() for name, note in self._asdict().items() if note is not None}


def parse_call_notes(call: dict[str, Json]) -> CallNotes | None:
    """Return the notes in the action value `call`, or None if one is malformed."""
    policy = None
    previous_run = None
    if "policy" in call:
        if not _is_policy_note(call["policy"]):
            return None
        policy = PolicyNote(**call["policy"])
    if "previous_run" in call:
        fields = call["previous_run"]
        if not _is_previous_run(fields):
            return None
        previous_run = PreviousRun(fields["proposal"], int(fields["at"]), fields["outcome"])
    return CallNotes(policy, previous_run)


def _is_policy_note(fields: Json) -> bool:
    return (
        has_exact_fields(fields, set(PolicyNote._fields))
        and (fields["rule"] is None or type(fields["rule"]) is str)
        and type(fields["reason"]) is str
    )


def _is_previous_run(fields: Json) -> bool:
    return (
        has_exact_fields(fields, set(PreviousRun._fields))
        and is_digest(fields["proposal"])
        and is_timestamp(fields["at"])
        and fields["outcome"] in tuple(RunOutcome)
    )
