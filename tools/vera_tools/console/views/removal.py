"""The view that removes a person from every council and from the relay."""

from vera import InputError, Node, Refused
from vera.governance.service import CouncilSeat, SeatAmendment, is_key_exposed
from vera_tools.console.responses import Form, Page, Response
from vera_tools.console.views.members import change_membership


def remove_person(node: Node, form: Form) -> Response:
    """Propose to remove each seat of the form's key, and revoke it unless a council needs it.

    The form is that of a revocation's preview. A revoked key can post no ballot, so the
    revocation of a key that an amendment needs is left until that amendment has passed.
    """
    key = node.members.plan_revoke(form.get_required("key")).subject
    seats = node.councils.find_seats(key)
    is_needed = any(seat.is_needed for seat in seats)
    if not is_needed:
        response = change_membership(node, Form({**form.values, "change": "revoke"}))
        if isinstance(response, Page):
            return response  # The effects differ from the preview.
    amendments = [_propose_removal(node, seat, key) for seat in seats]
    return Page("removal", {"key": key, "amendments": amendments, "is_revoked": not is_needed})


def _propose_removal(node: Node, seat: CouncilSeat, key: str) -> SeatAmendment:
    can_vote = not (node.councils.has_human_seat() and is_key_exposed(node.identity))
    try:
        return node.councils.seats.remove_member(seat.council_id, key, vote=can_vote)
    except (InputError, Refused) as error:
        return SeatAmendment(seat.council_id, seat.council_name, problem=error.message)
