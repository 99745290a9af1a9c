"""Builds the relay's HTTP responses."""

from collections.abc import Mapping

import orjson
from aiohttp import web

from vera.wire.canonical import Json
from vera_relay.errors import RequestError

JSON_MEDIA_TYPE = "application/json"
TEXT_MEDIA_TYPE = "text/plain; charset=utf-8"
COMMON_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
_JSON_HEADERS = COMMON_HEADERS | {"Content-Type": JSON_MEDIA_TYPE}


def build_response(body: bytes, media_type: str) -> web.Response:
    return web.Response(body=body, headers=COMMON_HEADERS | {"Content-Type": media_type})


def build_json_response(body: Mapping[str, Json], status: int = 200) -> web.Response:
    return web.Response(body=orjson.dumps(body), status=status, headers=_JSON_HEADERS)


def build_error_response(error: RequestError) -> web.Response:
    body = {"ok": False, "reason": error.reason, "detail": error.detail}
    response = build_json_response(body, error.status)
    if error.retry_after_seconds:
        response.headers["Retry-After"] = str(error.retry_after_seconds)
    if error.reason == "auth_required":
        # A client caches the discovery document, and thus the access mode, per connection.
        response.force_close()
    return response
