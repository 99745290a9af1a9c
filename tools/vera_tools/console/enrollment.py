"""The pages on which the holder of a single-use link registers a passkey."""

import asyncio
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from aiohttp import web

from vera import Refused, limits
from vera.council.passkey_registration import verify_registration
from vera.council.passkeys import Passkey
from vera.system.clock import get_time_ms
from vera.text.escaping import escape_invisible
from vera.wire.canonical import Json
from vera_tools.console.enrollment_client import build_timeout_error
from vera_tools.console.invitations import generate_token, hash_token
from vera_tools.console.localhost import listen_on_localhost
from vera_tools.console.responses import Form
from vera_tools.console.routes import (
    Access,
    Route,
    create_application,
    list_static_routes,
    render_standalone_page,
)
from vera_tools.console.web_io import read_form
from vera_tools.console.webauthn_options import build_creation_options

_CHALLENGE_BYTES = 32


@dataclass(frozen=True)
class SeatDescription:
    council_name: str
    name: str
    domain: str
    passkeys: tuple[Passkey, ...] = ()  # Those that the seat has already.


@dataclass
class Enrollment:
    seat: SeatDescription
    origin: str
    challenge: bytes
    expires: int
    registration: Json = None  # What the browser returned, once it has been verified.
    completed: asyncio.Event = field(default_factory=asyncio.Event)

    async def wait_for_registration(self, timeout_seconds: float) -> Json:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_seconds):
                await self.completed.wait()
        return self.registration


class EnrollmentPages:
    def __init__(
        self, find_enrollment: Callable[[str], Enrollment | None], *, is_local: bool
    ) -> None:
        """`find_enrollment` takes the digest of a token."""
        self._find_enrollment = find_enrollment
        self._is_local = is_local

    def list_routes(self) -> list[Route]:
        return [
            Route("GET", "/enroll", Access.PUBLIC, self._show_page),
            Route("POST", "/invitation", Access.ENROLLMENT_TOKEN, self._describe_seat),
            Route("POST", "/enroll-options", Access.ENROLLMENT_TOKEN, self._create_options),
            Route("POST", "/enroll", Access.ENROLLMENT_TOKEN, self._accept_registration),
        ]

    async def _show_page(self, request: web.Request) -> web.Response:
        return render_standalone_page("enroll", is_local=self._is_local)

    async def _describe_seat(self, request: web.Request) -> web.Response:
        seat = self._get_open_enrollment(await read_form(request)).seat
        values = {"council": seat.council_name, "name": seat.name, "domain": seat.domain}
        return web.json_response({name: escape_invisible(text) for name, text in values.items()})

    async def _create_options(self, request: web.Request) -> web.Response:
        enrollment = self._get_open_enrollment(await read_form(request))
        account_name = escape_invisible(f"{enrollment.seat.name} ({enrollment.seat.council_name})")
        options = build_creation_options(
            enrollment.challenge, enrollment.origin, account_name, enrollment.seat.passkeys
        )
        return web.json_response({"options": options})

    async def _accept_registration(self, request: web.Request) -> web.Response:
        form = await read_form(request)
        # No `await` follows, so two requests cannot both use the token.
        enrollment = self._get_open_enrollment(form)
        registration = form.get_json("credential")
        passkey = verify_registration(registration, enrollment.challenge, enrollment.origin)
        enrollment.registration = registration
        enrollment.completed.set()
        return web.json_response({"code": passkey.fingerprint})

    def _get_open_enrollment(self, form: Form) -> Enrollment:
        enrollment = self._find_enrollment(hash_token(form.get_optional("token") or ""))
        if enrollment and enrollment.completed.is_set():
            raise Refused(
                "this link has been used",
                "if not by you, tell the member who made it, and approve nothing",
                kind="link_used",
            )
        if enrollment is None or get_time_ms() >= enrollment.expires:
            raise Refused(
                "this link is incomplete or has expired", "ask for a new one", kind="link_expired"
            )
        return enrollment


def build_enrollment_link(origin: str, token: str) -> str:
    return f"{origin}/enroll#{token}"


async def register_on_localhost(
    seat: SeatDescription, port: int, on_open: Callable[[str], None]
) -> Passkey:
    """Serve one enrollment at `http://localhost:port`, and pass its link to `on_open`."""
    token = generate_token()
    expires = get_time_ms() + limits.MAX_ENROLLMENT_MS
    enrollment = Enrollment(seat, "", secrets.token_bytes(_CHALLENGE_BYTES), expires)
    pages = EnrollmentPages({hash_token(token): enrollment}.get, is_local=True)
    routes = [*list_static_routes(), *pages.list_routes()]

    def create_enrollment_application() -> web.Application:
        return create_application(routes, lambda: enrollment.origin)

    async with listen_on_localhost(create_enrollment_application, port) as origin:
        enrollment.origin = origin
        on_open(build_enrollment_link(origin, token))
        registration = await enrollment.wait_for_registration(limits.MAX_ENROLLMENT_MS / 1000)
    if registration is None:
        raise build_timeout_error()
    return verify_registration(registration, enrollment.challenge, origin)
