"""The console for a team: the decision pages behind a passkey sign-in, for a TLS proxy to serve.

Its key signs nothing but the envelope that carries a verified assertion.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial

from aiohttp import web

from vera import AsyncNode, Node, Refused, limits
from vera.council.passkey_registration import get_rp_id
from vera.council.passkeys import build_sign_in_challenge
from vera.errors import Invalid
from vera.system.clock import get_time_ms
from vera_relay.http.client_address import get_client_address
from vera_relay.http.runner import listen_on_port
from vera_relay.rate_limit import RateLimiter
from vera_tools.console.authentication import NonceIssuer, SessionStore
from vera_tools.console.enrollment import EnrollmentPages
from vera_tools.console.localhost import is_localhost_origin, listen_on_localhost
from vera_tools.console.monitor import Monitor
from vera_tools.console.responses import Form, Response
from vera_tools.console.routes import (
    Access,
    Route,
    create_application,
    list_static_routes,
    render_standalone_page,
)
from vera_tools.console.server import Console, show_not_found
from vera_tools.console.team_invitations import InvitationRegistry
from vera_tools.console.team_viewer import SignedInViewer, find_viewer
from vera_tools.console.viewer import Viewer
from vera_tools.console.views import (
    activity,
    approval_requests,
    controls,
    decisions,
    history,
    passkeys,
)
from vera_tools.console.web_io import accepts_json, build_json_error, read_form
from vera_tools.console.webauthn_options import build_request_options
from vera_tools.notifications import Notifier

type SeatView = Callable[[Node, Form, Viewer], Response]

# Each view must limit itself to what its viewer can read, and must not sign with the node's key.
_SEAT_VIEWS: list[tuple[str, str, SeatView]] = [
    ("GET", "/", decisions.list_decisions),
    ("GET", "/decision", decisions.show_decision),
    ("GET", "/history", history.list_history),
    ("GET", "/activity", activity.list_activity),
    ("POST", "/vote-options", passkeys.prepare_ballot),
    ("POST", "/vote", passkeys.publish_ballot),
    ("POST", "/approve-similar-options", approval_requests.prepare_request),
    ("POST", "/approve-similar", approval_requests.publish_request),
    ("POST", "/suspend-options", controls.prepare_suspension),
    ("POST", "/suspend", controls.publish_statement),
    ("POST", "/resume-options", controls.prepare_resumption),
    ("POST", "/resume", controls.publish_statement),
    ("*", "/{path:.*}", lambda node, form, viewer: show_not_found(node, form)),
]
_VIEWER_KEY = web.RequestKey("viewer", SignedInViewer)


@dataclass(frozen=True)
class TeamSettings:
    origin: str
    host: str
    port: int
    trusted_proxies: frozenset[str] = frozenset()
    session_lifetime_ms: int = limits.DEFAULT_SESSION_MS


class TeamConsole:
    def __init__(self, node: AsyncNode, monitor: Monitor, settings: TeamSettings) -> None:
        self._node = node
        self._monitor = monitor
        self._settings = settings
        self._pages = Console(node, monitor)
        self._nonces = NonceIssuer()
        self._sessions = SessionStore(settings.session_lifetime_ms)
        self._invitations = InvitationRegistry(node, settings.origin)
        self._address_limiter = RateLimiter(limits.MAX_ANONYMOUS_REQUESTS_PER_SECOND)
        self._passkey_limiter = RateLimiter(limits.MAX_SIGNED_IN_REQUESTS_PER_SECOND)
        self._is_https = not is_localhost_origin(settings.origin)
        # The prefix stops a sibling subdomain from setting the cookie.
        self._cookie_name = "__Host-vera-session" if self._is_https else "vera-session"

    def list_routes(self) -> list[Route]:
        invitations = self._invitations
        return [
            *list_static_routes(),
            *EnrollmentPages(invitations.find_enrollment, is_local=False).list_routes(),
            Route("POST", "/registration", Access.MEMBER_SIGNATURE, invitations.poll_registration),
            Route("POST", "/sign-in-options", Access.PUBLIC, self._create_sign_in_options),
            Route("POST", "/sign-in", Access.ASSERTION, self._sign_in),
            Route("POST", "/sign-out", Access.SESSION, self._sign_out),
            Route("GET", "/news", Access.SESSION, self._poll_for_change),
            *(
                Route(method, path, Access.SESSION, partial(self._handle_view, view))
                for method, path, view in _SEAT_VIEWS
            ),
        ]

    def create_application(self) -> web.Application:
        return create_application(
            self.list_routes(), lambda: self._settings.origin, self._authorize_request
        )

    async def _authorize_request(self, route: Route, request: web.Request) -> web.StreamResponse:
        if route.access is Access.STATIC:
            return await route.handler(request)
        passkey = self._sessions.find_passkey(self._get_session_token(request), get_time_ms())
        if passkey is None:
            address = get_client_address(request, self._settings.trusted_proxies)
            _charge_request(self._address_limiter, address)
        else:
            _charge_request(self._passkey_limiter, passkey.public_key)
        if route.access is Access.SESSION:
            viewer = await self._find_viewer(request)
            if viewer is None:
                return _require_sign_in(request)
            request[_VIEWER_KEY] = viewer
        return await route.handler(request)

    async def _find_viewer(self, request: web.Request) -> SignedInViewer | None:
        """Check the charters on every request, so that a session ends with its seat."""
        token = self._get_session_token(request)
        passkey = self._sessions.find_passkey(token, get_time_ms())
        if passkey is None:
            return None
        viewer = await self._node.run(find_viewer, self._node.blocking, passkey)
        if viewer is None:
            self._sessions.end_session(token)
        return viewer

    def _get_session_token(self, request: web.Request) -> str:
        return request.cookies.get(self._cookie_name, "")

    async def _handle_view(self, view: SeatView, request: web.Request) -> web.Response:
        viewer = request[_VIEWER_KEY]
        return await self._pages.handle_view(
            lambda node, form: view(node, form, viewer), viewer, request
        )

    async def _poll_for_change(self, request: web.Request) -> web.Response:
        monitor = self._monitor
        if request.query.get("after") == str(monitor.revision):
            await monitor.wait_for_change(monitor.revision, limits.MAX_LONG_POLL_SECONDS)
        revision = monitor.revision
        viewer = await self._find_viewer(request)  # The session may have ended during the wait.
        if viewer is None:
            return _require_sign_in(request)
        waiting = await self._node.run(viewer.list_waiting_decisions, self._node.blocking)
        digests = [decision.proposal.digest for decision in waiting]
        return web.json_response({"beat": revision, "waiting": digests})

    async def _create_sign_in_options(self, request: web.Request) -> web.Response:
        nonce = self._nonces.issue_nonce(get_time_ms())
        rp_id = get_rp_id(self._settings.origin)
        options = build_request_options(build_sign_in_challenge(nonce), rp_id)
        return web.json_response({"options": options, "fields": {"nonce": nonce.hex()}})

    async def _sign_in(self, request: web.Request) -> web.Response:
        form = await read_form(request)
        service = self._node.blocking.councils.passkeys
        credential = form.get_json("credential")
        try:
            nonce = bytes.fromhex(form.get_required("nonce"))
            origin = self._settings.origin
            seats = await self._node.run(service.verify_sign_in, credential, nonce, origin)
        except Refused, Invalid, ValueError:
            # One message for every cause, so that it confirms no credential id.
            error = Refused(
                "the passkey was not accepted",
                "a new passkey works once the council has approved it",
                kind="sign_in_failed",
            )
            return build_json_error(error, 401)
        now = get_time_ms()
        if not self._nonces.consume_nonce(nonce, now):
            error = Refused("the sign-in has expired", "try again", kind="sign_in_failed")
            return build_json_error(error, 401)
        self._sessions.end_session(self._get_session_token(request))
        response = web.json_response({})
        token = self._sessions.create_session(seats[0].passkey, now)
        self._set_cookie(response, token, self._sessions.lifetime_ms // 1000)
        return response

    async def _sign_out(self, request: web.Request) -> web.Response:
        self._sessions.end_session(self._get_session_token(request))
        response = web.Response(status=303, headers={"Location": "/"})
        self._set_cookie(response, "", 0)
        return response

    def _set_cookie(self, response: web.Response, token: str, max_age_seconds: int) -> None:
        # `Lax` lets a notice's link open its card. No GET request changes anything.
        response.set_cookie(
            self._cookie_name,
            token,
            max_age=max_age_seconds,
            secure=self._is_https,
            httponly=True,
            samesite="Lax",
        )


@asynccontextmanager
async def serve_team_console(
    node: AsyncNode, settings: TeamSettings, notifier: Notifier
) -> AsyncIterator[str]:
    """Serve the console, and yield the URL on which it listens. Closes `node`."""
    monitor = Monitor(node)
    console = TeamConsole(node, monitor, settings)
    if is_localhost_origin(settings.origin) and settings.host == "127.0.0.1":
        listener = listen_on_localhost(console.create_application, settings.port)
    else:
        listener = listen_on_port(console.create_application(), settings.host, settings.port)
    notices = notifier.run_in_background(node, settings.origin)
    async with node, listener as listen_url, notices:
        sync_task = asyncio.create_task(monitor.follow_relays())
        try:
            yield listen_url
        finally:
            sync_task.cancel()
            await monitor.stop_monitoring()


def _charge_request(limiter: RateLimiter, client: str) -> None:
    now = time.monotonic()
    if wait_seconds := limiter.get_wait_seconds(client, now):
        raise web.HTTPTooManyRequests(
            text="Too many requests. Try again in a moment.",
            headers={"Retry-After": str(wait_seconds)},
        )
    limiter.charge_tokens(client, 1, now)


def _require_sign_in(request: web.Request) -> web.Response:
    """The sign-in page takes the place of the requested one, and reloads it."""
    if request.method == "GET":
        return render_standalone_page("sign_in", 401)
    if request.path == "/sign-out" and not accepts_json(request):
        return web.Response(status=303, headers={"Location": "/"})  # The session had ended.
    error = Refused("you are not signed in", "reload the page", kind="sign_in_required")
    return build_json_error(error, 401)
