"""Routes that declare which access they accept, and the checks that precede every handler."""

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from urllib.parse import urlsplit

import jinja2
from aiohttp import web
from aiohttp.typedefs import Handler

from vera import VeraError, limits
from vera_relay.http.request_body import defer_continue_response
from vera_tools.console.security import add_security_headers
from vera_tools.console.web_io import STATIC_CONTENT_TYPES, build_json_error, serve_static_file

# It has no access to a node, so its pages cannot reveal anything.
_STANDALONE_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("vera_tools.console"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


class Access(Enum):
    STATIC = auto()  # Anyone. The response is a file of the package.
    PUBLIC = auto()  # Anyone. The response has nothing from the node.
    ASSERTION = auto()  # The handler verifies an assertion of a seat's passkey.
    ENROLLMENT_TOKEN = auto()  # The handler requires the token of an open enrollment.
    MEMBER_SIGNATURE = auto()  # The handler requires an invitation that a member has signed.
    SESSION = auto()  # A signed-in seat.


@dataclass(frozen=True)
class Route:
    method: str
    path: str
    access: Access
    handler: Handler


type RouteGuard = Callable[[Route, web.Request], Awaitable[web.StreamResponse]]


def create_application(
    routes: Iterable[Route], get_origin: Callable[[], str], guard: RouteGuard | None = None
) -> web.Application:
    """Serve `routes` at one origin. `guard` calls a route's handler if the request may use it."""

    async def dispatch_request(route: Route, request: web.Request) -> web.StreamResponse:
        _check_origin(request, get_origin())
        try:
            return await (guard(route, request) if guard else route.handler(request))
        except VeraError as error:
            return build_json_error(error)

    application = web.Application(client_max_size=limits.MAX_PASSKEY_REQUEST_BYTES)
    application.on_response_prepare.append(add_security_headers)
    for route in routes:
        application.router.add_route(
            route.method,
            route.path,
            partial(dispatch_request, route),
            expect_handler=defer_continue_response,
        )
    return application


def list_static_routes() -> list[Route]:
    return [
        Route("GET", f"/{file_name}", Access.STATIC, partial(serve_static_file, file_name))
        for file_name in STATIC_CONTENT_TYPES
    ]


def render_standalone_page(template: str, status: int = 200, **values: object) -> web.Response:
    html = _STANDALONE_TEMPLATES.get_template(f"{template}.html").render(values)
    return web.Response(text=html, status=status, content_type="text/html")


def _check_origin(request: web.Request, origin: str) -> None:
    """Refuse DNS rebinding and cross-site requests. Browsers omit `Origin` from an ordinary GET."""
    parts = urlsplit(origin)
    # nginx's `$host` has no port.
    accepted_hosts = (parts.netloc, parts.hostname, f"{parts.netloc}:443")
    if request.headers.get("Host", "").lower() not in accepted_hosts:
        raise web.HTTPForbidden(
            text="The Host header does not match the console's --origin. A proxy must pass it on."
        )
    if request.headers.get("Origin", origin if request.method == "GET" else None) != origin:
        raise web.HTTPForbidden(text="The Origin header does not match the console's --origin.")
    # A multipart body would be spooled to temporary files.
    if request.content_type.startswith("multipart/"):
        raise web.HTTPUnsupportedMediaType
