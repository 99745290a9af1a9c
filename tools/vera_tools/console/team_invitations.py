"""The enrollments that members have opened on a team's console. Nothing here signs."""

import asyncio
from dataclasses import dataclass

from aiohttp import web

from vera import AsyncNode, Refused, limits
from vera.governance.repository import Council
from vera.system.clock import get_time_ms
from vera.wire.strict_json import parse_strict_json
from vera_tools.console.enrollment import Enrollment, SeatDescription
from vera_tools.console.invitations import Invitation, verify_invitation


@dataclass
class _Entry:
    invitation: Invitation
    enrollment: Enrollment
    polled_at: int


class InvitationRegistry:
    def __init__(self, node: AsyncNode, origin: str) -> None:
        self._node = node
        self._origin = origin
        self._entries: dict[str, _Entry] = {}  # by token digest

    def find_enrollment(self, token_digest: str) -> Enrollment | None:
        """An unused link ends early if the member's command no longer waits for its result."""
        entry = self._entries.get(token_digest)
        if entry is None:
            return None
        is_abandoned = get_time_ms() - entry.polled_at > limits.MAX_ENROLLMENT_POLL_GAP_MS
        return None if is_abandoned and not entry.enrollment.registration else entry.enrollment

    async def poll_registration(self, request: web.Request) -> web.Response:
        """Open the invitation in the body if it is new, and respond with its registration."""
        try:
            async with asyncio.timeout(limits.MAX_UPLOAD_SECONDS):
                body = await request.read()
        except TimeoutError:
            raise web.HTTPRequestTimeout from None
        document = parse_strict_json(body, "the invitation")
        invitation = verify_invitation(document, self._origin, get_time_ms())
        council = await self._node.run(self._check_issuer, invitation)
        entry = self._open_entry(invitation, council, get_time_ms())
        wait_seconds = limits.MAX_LONG_POLL_SECONDS if "wait" in request.query else 0
        registration = await entry.enrollment.wait_for_registration(wait_seconds)
        return web.json_response({"registration": registration})

    def _check_issuer(self, invitation: Invitation) -> Council:
        """Return its council. The error does not tell which councils are served here."""
        node = self._node.blocking
        for council in node.councils.list_councils():
            is_member = invitation.issuer in council.charter.electorate
            if council.id == invitation.council and is_member:
                if node.trust.get_policy().is_revoked(invitation.issuer):
                    break
                return council
        raise Refused(
            "the invitation is not from a member of a council that this console serves",
            kind="bad_invitation",
        )

    def _open_entry(self, invitation: Invitation, council: Council, now: int) -> _Entry:
        self._entries = {
            digest: item for digest, item in self._entries.items() if now < item.invitation.expires
        }
        entry = self._entries.get(invitation.token_digest)
        if entry is None:
            issuers = [item.invitation.issuer for item in self._entries.values()]
            if issuers.count(invitation.issuer) >= limits.MAX_ENROLLMENTS_PER_MEMBER:
                raise Refused(
                    f"this member has {limits.MAX_ENROLLMENTS_PER_MEMBER} unexpired invitations",
                    kind="too_many_invitations",
                )
            seat = _describe_seat(invitation, council)
            enrollment = Enrollment(seat, self._origin, invitation.challenge, invitation.expires)
            entry = self._entries[invitation.token_digest] = _Entry(invitation, enrollment, now)
        elif entry.invitation != invitation:
            raise Refused("another invitation has this token", kind="bad_invitation")
        entry.polled_at = now
        return entry


def _describe_seat(invitation: Invitation, council: Council) -> SeatDescription:
    charter = council.charter
    passkeys_by_name = {charter.names[seat]: items for seat, items in charter.passkeys.items()}
    passkeys = passkeys_by_name.get(invitation.name, ())
    return SeatDescription(council.name, invitation.name, invitation.domain, passkeys)
