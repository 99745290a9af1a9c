"""Who may run a team's console, and what a signed-in passkey may see on it."""

from dataclasses import dataclass
from typing import override

from vera import Decision, Node, Refused
from vera.council.passkeys import Passkey
from vera.governance.repository import Council
from vera.text.escaping import quote_untrusted
from vera_tools.console.viewer import Viewer


@dataclass(frozen=True)
class SignedInViewer(Viewer):
    council_ids: frozenset[str] = frozenset()  # Those whose current charter has the passkey.

    @override
    def list_waiting_decisions(self, node: Node) -> list[Decision]:
        return list(filter(self.can_read, node.councils.list_waiting_decisions(seat=self.seat)))

    @override
    def list_councils(self, node: Node) -> list[Council]:
        return [item for item in super().list_councils(node) if item.id in self.council_ids]

    @override
    def can_read(self, decision: Decision) -> bool:
        return decision.proposal.council in self.council_ids and super().can_read(decision)


def find_viewer(node: Node, passkey: Passkey) -> SignedInViewer | None:
    """Return None if no current charter lists `passkey` for a member who is not revoked."""
    councils = node.councils.list_councils()
    candidates = (node.councils.passkeys.find_seat(council, passkey.id) for council in councils)
    seats = [seat for seat in candidates if seat and seat.passkey == passkey]
    if not seats:
        return None
    own_seat = seats[0].seat
    council_ids = frozenset(seat.council_id for seat in seats if seat.seat == own_seat)
    return SignedInViewer(own_seat, owns_node=False, council_ids=council_ids)


def check_viewer_key(node: Node) -> None:
    """Raise `Refused` unless the node's key has no seat, and is a viewer of a trusted council."""
    councils = node.councils.list_councils()
    if seats := node.councils.find_seats(node.key):
        raise Refused(
            f"this key is a member of the council {quote_untrusted(seats[0].council_name)}, and a "
            "team's console must not have a member's key",
            "use a new --dir: run `vera join` and `vera council trust ID` there, and have a "
            "member run `vera passkey add-viewer KEY` with the key that `vera id` prints there",
            kind="not_a_viewer",
        )
    if not any(node.key in council.charter.viewers for council in councils):
        step = "" if councils else "run `vera join` and `vera council trust ID` here; then "
        raise Refused(
            "no trusted council lists this key as a viewer, so it cannot read private actions",
            f"{step}have a member run `vera passkey add-viewer -- {node.key}`, "
            "and pass that amendment",
            kind="not_a_viewer",
        )
