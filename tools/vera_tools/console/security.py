"""Access control and security headers. Every path starts with a per-process secret.

The secret is not a cookie, because browsers send a loopback cookie to every port, and therefore to
any other local server.
"""

import hmac
from collections.abc import Container

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

_LOOPBACK_HOSTS = ("127.0.0.1", "localhost")
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def create_access_middleware(secret: str, public_paths: Container[str]) -> Middleware:
    """Return a middleware that requires `secret` as `{secret}`, except for `public_paths`."""

    @web.middleware
    async def check_access(request: web.Request, handler: Handler) -> web.StreamResponse:
        provided_secret = request.match_info.get("secret", "").encode(errors="replace")
        has_secret = hmac.compare_digest(provided_secret, secret.encode())
        is_permitted = has_secret or request.path in public_paths
        if is_permitted and _has_loopback_host(request) and _is_same_origin(request):
            return await handler(request)
        return web.Response(status=403, text="Open the link that `vera console` printed.")

    return check_access


async def add_security_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_SECURITY_HEADERS)


def _has_loopback_host(request: web.Request) -> bool:
    """This check prevents DNS rebinding."""
    host_name = request.host.rsplit(":", 1)[0]
    return host_name in _LOOPBACK_HOSTS


def _is_same_origin(request: web.Request) -> bool:
    """This check prevents cross-site requests. Browsers omit `Origin` from an ordinary GET."""
    origin = request.headers.get("Origin")
    if not origin:
        return request.method == "GET"
    return origin == f"http://{request.host}"
