"""The inviting member's side of an enrollment through a team's console."""

from collections.abc import Callable
from contextlib import closing

from vera import limits
from vera.errors import Refused, Unreachable
from vera.sync.client.transport import Transport
from vera.system.clock import get_time_ms
from vera.wire import keys
from vera.wire.canonical import Json, encode_canonical
from vera_tools.console.invitations import Invitation, sign_invitation

_CONSOLE_HINT = "check that `vera console --origin` runs at that origin, and trusts the council"


def collect_registration(
    invitation: Invitation, signer: keys.Signer, on_open: Callable[[], None]
) -> Json:
    """Open `invitation` at its origin, call `on_open`, and return the unverified registration."""
    body = encode_canonical(sign_invitation(invitation, signer))
    with closing(Transport(invitation.origin)) as transport:
        registration = _request_registration(transport, body, wait_seconds=0)
        on_open()
        while registration is None:
            if get_time_ms() >= invitation.expires:
                raise build_timeout_error()
            registration = _request_registration(transport, body, limits.MAX_LONG_POLL_SECONDS)
    return registration


def build_timeout_error() -> Refused:
    minutes = limits.MAX_ENROLLMENT_MS // limits.MINUTE_MS
    message = f"no passkey was created within {minutes} minutes, so the link has expired"
    return Refused(message, "run the command again", kind="timeout")


def _request_registration(transport: Transport, body: bytes, wait_seconds: int) -> Json:
    path = "/registration?wait" if wait_seconds else "/registration"
    headers = {"Content-Type": "application/json", "Accept": "application/json"}
    headers["Origin"] = transport.url
    try:
        response = transport.send_request(path, body, headers, wait_seconds=wait_seconds)
    except Unreachable as error:
        raise Unreachable(error.message, _CONSOLE_HINT) from None
    result = response.parse_json()
    if response.status != 200 or "registration" not in result:
        message = f"{transport.url} refused the invitation ({response.format_summary()})"
        raise Refused(message, _CONSOLE_HINT, kind="bad_invitation")
    return result["registration"]
