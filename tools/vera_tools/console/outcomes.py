"""How a decision ended: the council's verdict together with the gate's receipts."""

from enum import StrEnum

from vera import Decision, Node
from vera.council.decision import DecisionState
from vera.council.tally import Reason
from vera.gate.trail import list_runs


class Outcome(StrEnum):
    WAITING = "waiting"
    APPROVED = "approved"  # and not run, or not yet
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    UNKNOWN = "unknown"  # It started, and has no outcome receipt.
    REFUSED = "refused"
    UNANSWERED = "unanswered"
    LAPSED = "lapsed"  # It was approved, and expired unused.
    WITHDRAWN = "withdrawn"
    ENDED = "ended"

    @property
    def label(self) -> str:
        return _LABELS.get(self, self.value)


_LABELS = {
    Outcome.SUCCEEDED: "ran",
    Outcome.FAILED: "ran and failed",
    Outcome.UNKNOWN: "started, no outcome",
    Outcome.LAPSED: "approved, expired",
}


def determine_outcome(node: Node, decision: Decision, now: int) -> Outcome:
    """For a standing capability, the outcome is that of its latest call."""
    if decision.executed_at is not None:
        history = node.capabilities.get_history(decision.proposal.digest)
        runs = list_runs(list(history.read_receipts())) if history else []
        return Outcome(runs[-1].outcome.value) if runs else Outcome.UNKNOWN
    match decision.get_state(now):
        case DecisionState.OPEN:
            return Outcome.WAITING
        case DecisionState.APPROVED:
            return Outcome.APPROVED
        case DecisionState.REFUSED:
            return Outcome.REFUSED
        case DecisionState.EXPIRED:
            return Outcome.LAPSED if decision.approved else Outcome.UNANSWERED
        case DecisionState.ENDED:
            return Outcome.WITHDRAWN if decision.reason is Reason.WITHDRAWN else Outcome.ENDED
