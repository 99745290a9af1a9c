"""The JSON of a decision, as the commands print it."""

from vera.council.decision import Decision
from vera.wire.canonical import Json


def serialize_decision(decision: Decision, own_key: str, now: int) -> dict[str, Json]:
    ballot = decision.latest.count.effective_ballots.get(own_key)
    return {
        **decision.to_json(now),
        "your_vote": ballot.vote if ballot else None,
        "waiting": decision.is_waiting_for(own_key, now),
    }
