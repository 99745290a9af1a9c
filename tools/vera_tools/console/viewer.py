"""Who views the decision pages, and what that person can do there."""

from contextlib import suppress
from dataclasses import dataclass

from vera import Decision, InputError, Node, Refused
from vera.directory.lookup import parse_id_prefix
from vera.governance.repository import Council


@dataclass(frozen=True)
class Viewer:
    seat: str  # The key that identifies the viewer's seat in a charter.
    # Whether the node's key may sign for the viewer. If not, a page offers nothing that needs it.
    owns_node: bool = True
    # The template that a card includes as its vote form. It receives `card` and `viewer`.
    vote_form_template: str = "passkey_vote_form.html"

    def list_waiting_decisions(self, node: Node) -> list[Decision]:
        """Return the proposals that need the vote of `seat`, newest first."""
        return node.councils.list_waiting_decisions(seat=self.seat)

    def list_councils(self, node: Node) -> list[Council]:
        """Return the trusted councils in which `seat` is a member now."""
        councils = node.councils.list_councils()
        return [council for council in councils if self.seat in council.charter.electorate]

    def can_read(self, decision: Decision) -> bool:
        """A visitor reads only the decisions on which its seat can vote."""
        return self.owns_node or self.seat in decision.charter.electorate

    def get_decision(self, node: Node, proposal_id: str) -> Decision:
        """A visitor gets one error for every cause, so that it confirms no proposal's id."""
        if self.owns_node:
            return node.councils.get_decision(proposal_id)
        prefix = parse_id_prefix(proposal_id, "a proposal's")
        with suppress(InputError, Refused):
            decision = node.councils.get_decision(prefix)
            if self.can_read(decision):
                return decision
        raise InputError(
            f"no decision that your passkey can read has the id {prefix}",
            "it may be older than your seat; for another council, sign in with its passkey",
            kind="unknown_proposal",
        )


def build_card_path(proposal_digest: str) -> str:
    """Return the permanent address of a proposal's card, relative to the console's root."""
    return f"decision?id={proposal_digest}"
