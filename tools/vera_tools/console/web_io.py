"""Request parsing and responses that the consoles and the enrollment server share."""

import asyncio
from importlib.resources import files
from urllib.parse import quote

from aiohttp import web

from vera import InputError, VeraError, limits
from vera.text.escaping import escape_invisible
from vera.wire.http import OCTET_STREAM
from vera_tools.console.responses import FileDownload, Form
from vera_tools.hints import format_command_hint

STATIC_CONTENT_TYPES = {
    "console.css": "text/css",
    "console.js": "text/javascript",
    "icon.svg": "image/svg+xml",
    "open_card.js": "text/javascript",
    "passkey.css": "text/css",
    "passkey.js": "text/javascript",
}


async def serve_static_file(file_name: str, request: web.Request) -> web.Response:
    content = (files(__package__) / "static" / file_name).read_bytes()
    content_type = STATIC_CONTENT_TYPES[file_name]
    return web.Response(body=content, content_type=content_type, charset="utf-8")


async def read_form(request: web.Request) -> Form:
    try:
        async with asyncio.timeout(limits.MAX_UPLOAD_SECONDS):
            fields = await request.post()
    except TimeoutError:
        raise web.HTTPRequestTimeout from None
    except ValueError, LookupError, web.RequestPayloadError:  # `LookupError`: an unknown charset
        raise web.HTTPBadRequest(text="The request's body is not a form.") from None
    text_fields = {name: value for name, value in fields.items() if isinstance(value, str)}
    file_field = fields.get("file")
    if isinstance(file_field, web.FileField):
        return Form(text_fields, file_field.file.read())
    attachments = [
        (field.filename, field.file)
        for field in fields.getall("attachment", [])
        if isinstance(field, web.FileField)
    ]
    return Form(text_fields, attachments=attachments)


def build_file_response(download: FileDownload) -> web.Response:
    """Return a response that a browser saves, and never displays."""
    disposition = f"attachment; filename*=UTF-8''{quote(download.file_name, safe='')}"
    headers = {"Content-Disposition": disposition, "Content-Type": OCTET_STREAM}
    return web.Response(body=download.file, headers=headers)


def accepts_json(request: web.Request) -> bool:
    return request.headers.get("Accept") == "application/json"


def build_json_error(error: VeraError, status: int | None = None) -> web.Response:
    sentences = [error.message, format_command_hint(error.hint) if error.hint else None]
    detail = " ".join(f"{text[0].upper()}{text[1:]}." for text in sentences if text)
    status = status or (400 if isinstance(error, InputError) else 409)
    body = {"reason": error.kind, "detail": escape_invisible(detail)}
    return web.json_response(body, status=status)
