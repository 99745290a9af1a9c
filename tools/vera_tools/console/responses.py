"""The parameter and the results of a view function."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO
from urllib.parse import urlencode

from vera import InputError, Node, Posted
from vera.text.escaping import quote_untrusted
from vera.wire.canonical import Json
from vera.wire.strict_json import parse_strict_json
from vera.wire.validators import is_digest

_MAX_INTEGER_DIGITS = 15

# The banner that a page displays for each value of its `notice` query parameter.
NOTICES = {
    "voted": "Your ballot is signed and published.",
    "posted": "Published.",
    "retracted": "The message is withdrawn.",
    "erased": "The message is erased here and at the relay. Other nodes erase it when they sync.",
    "erased_here": "The message is erased on this node, but a relay may still have it.",
    "allowed": "That key is on the allow-list. You can remove it on the Members page.",
    "removed": "That key is no longer on the allow-list.",
    "changed": "The change is signed and published.",
    "proposed": "It is proposed. It takes effect once the council approves it.",
    "confirm": "Your yes on the call is published. To allow calls like it, approve this card.",
    "requested": (
        "Your yes on the call is published. When the agent repeats the call, "
        "a card asks you to confirm calls like it."
    ),
    "revoked": "The approval is revoked. Such calls need a vote again.",
    "released": "The lease has ended.",
    "named": "The name is saved. Only this node uses it.",
    "not_uploaded": "Published, but the relay refused an attachment. `vera sync` shows why.",
    "queued": "Signed, but not yet accepted by a relay. It is in the outbox; do not send it again.",
}


@dataclass(frozen=True)
class Form:
    """The query parameters of a GET request, or the fields and the uploaded file of a POST."""

    values: Mapping[str, str]
    upload: bytes = b""
    attachments: Sequence[tuple[str, IO[bytes]]] = ()  # Names and temporary files.

    def get_optional(self, name: str) -> str | None:
        """Return the field's text, or None if it is absent or blank."""
        # Browsers send each line break of a text field as CRLF.
        value = self.values.get(name, "").replace("\r\n", "\n")
        return value if value.strip() else None

    def get_required(self, name: str) -> str:
        value = self.get_optional(name)
        if value is None:
            raise InputError(f"the field `{name}` is missing")
        return value

    def get_digest(self, name: str) -> str:
        """Require the full digest: a prefix would not bind a ballot to the displayed action."""
        digest = self.get_required(name)
        if not is_digest(digest):
            raise InputError(f"`{name}` must be a full digest, not {quote_untrusted(digest)}")
        return digest

    def get_json(self, name: str) -> Json:
        content = self.get_required(name).encode(errors="replace")
        return parse_strict_json(content, f"the field `{name}`")

    def get_integer(self, name: str) -> int | None:
        text = self.get_optional(name)
        if text is None:
            return None
        if not text.isascii() or not text.isdigit() or len(text) > _MAX_INTEGER_DIGITS:
            raise InputError(
                f"the field `{name}` must be a non-negative integer of at most "
                f"{_MAX_INTEGER_DIGITS} digits, not {quote_untrusted(text)}"
            )
        return int(text)


@dataclass(frozen=True)
class Page:
    template: str
    values: Mapping[str, object] = field(default_factory=dict)
    status: int = 200
    # Whether the script fetches the page again after each change. It requires a GET route.
    auto_refresh: bool = False


@dataclass(frozen=True)
class Redirect:
    location: str


@dataclass(frozen=True)
class Download:
    file_name: str
    content: bytes


@dataclass(frozen=True)
class FileDownload:
    """Untrusted content in a temporary file, which the response closes."""

    file_name: str
    file: IO[bytes]


@dataclass(frozen=True)
class JsonResult:
    value: Json


Response = Page | Redirect | Download | FileDownload | JsonResult
View = Callable[[Node, Form], Response]


def redirect_to(path: str, **query: str) -> Redirect:
    return Redirect(f"{path}?{urlencode(query)}" if query else path)


def redirect_after_publish(posted: Posted, notice: str, path: str, **query: str) -> Redirect:
    """Redirect to `path` with `notice`, or with a warning if no relay accepted `posted`."""
    if posted.attachment_error:
        notice = "not_uploaded"
    return redirect_to(path, **query, notice=notice if posted.published else "queued")
