"""The results of the tools. A peer's text appears only inside a frame.

The field names are wire names. The classes have no docstrings, because pydantic would copy them
into the output schemas.
"""

import json
from collections.abc import Iterable, Mapping
from hashlib import sha256
from typing import Annotated, Any, TypedDict

from pydantic import WithJsonSchema

from vera import Message, VeraError, limits
from vera.framing.frames import build_frame, split_frame
from vera.remedies import Remedy
from vera.text.escaping import escape_invisible
from vera.wire.canonical import Json

# Both limits leave space for the other fields of a result.
_MAX_FRAME_PART_BYTES = limits.MAX_MCP_RESULT_BYTES - 4_000
_MAX_LIST_BYTES = limits.MAX_MCP_RESULT_BYTES - 3_000
_MAX_ERROR_CHARS = 2_000

MessageResult = TypedDict(
    "MessageResult",
    {"id": str, "from": str, "unread": bool, "framed": str, "parts": int},
    total=False,
)


class MessageListResult(TypedDict, total=False):
    messages: list[MessageResult]
    cursor: int
    held: int
    synced: bool
    problem: str
    waiting: str


class PostResult(TypedDict, total=False):
    id: str
    published: bool
    private: bool
    problem: str
    waiting: str


class EraseResult(TypedDict, total=False):
    erased: str


class AskResult(TypedDict, total=False):
    id: str
    reply: MessageResult
    problem: str


class AckResult(TypedDict, total=False):
    acked: int
    waiting: str


class ReadResult(TypedDict, total=False):
    framed: str
    parts: int
    state: str


class AttachmentResult(TypedDict, total=False):
    framed: str
    cursor: int
    file: str


class IdentityResult(TypedDict, total=False):
    agentId: str
    profile: str
    unread: int
    held: int
    votes_waiting: list[str]
    councils: list[str]
    may_vote_in: list[str]
    synced: bool
    problem: str


class PeerResult(TypedDict, total=False):
    agentId: str
    name: str
    level: str
    framed: str


class PeerListResult(TypedDict, total=False):
    peers: list[PeerResult]
    cursor: int
    problem: str


class LogVerificationResult(TypedDict, total=False):
    ok: bool
    messages: int
    erased: int
    errors: dict[str, int]
    findings: dict[str, int]


class ProposalListResult(TypedDict, total=False):
    proposals: list[str]


class ProposalResult(TypedDict, total=False):
    proposal: str
    published: bool
    state: str
    problem: str


class VoteCollectionResult(TypedDict, total=False):
    proposal_id: str
    votes: list[dict[str, Any]]
    bft_passed: bool
    attestation: Annotated[Any, WithJsonSchema({"type": ["object", "null"]})]
    reason: str
    state: str


class AttestationVerificationResult(TypedDict, total=False):
    valid: bool
    proposal_id: str
    bft_passed: bool
    voter_count: int
    expired: bool
    signed_by: str
    reason: str


class AdminResult(TypedDict, total=False):
    done: str


class ToolResultError(Exception):
    """Carries a `result` that matches the output schema but is reported with `isError`."""

    def __init__(self, result: Mapping[str, Json]) -> None:
        self.result = result


def format_error(error: VeraError) -> str:
    """Format `error` for a model. Quoted text may come from a peer or relay, so it is framed."""
    text = error.message
    if error.hint is Remedy.REMOVE_CREDENTIAL:  # A model cannot override this refusal.
        text += " (remove it, or send it in a private message with `to`, or in a private action)"
    elif error.hint:
        text += f" ({error.hint})"
    text = escape_invisible(text)[:_MAX_ERROR_CHARS]
    if '"' not in text:
        return f"{error.kind}: {text}"
    frame_id = sha256(text.encode()).hexdigest()[:32]
    frame = build_frame(frame_id, [], [], [("error", text)])
    return f"{error.kind}:\n{frame}"


def split_into_parts(frame: str) -> list[str]:
    """Split `frame` into frames that each fit in one result."""
    return split_frame(frame, _MAX_FRAME_PART_BYTES)


def build_message_result(message: Message) -> MessageResult:
    parts = split_into_parts(message.framed)
    result: MessageResult = {
        "id": message.id,
        "from": message.sender,
        "unread": message.unread,
        "framed": parts[0],
    }
    if len(parts) > 1:
        result["parts"] = len(parts)
    return result


def truncate_to_fit[T](items: Iterable[T]) -> list[T]:
    """Return the leading `items` that fit in one result. The first is always included."""
    selected_items: list[T] = []
    remaining_bytes = _MAX_LIST_BYTES
    for item in items:
        remaining_bytes -= len(json.dumps(item, ensure_ascii=False).encode())
        if remaining_bytes < 0 and selected_items:
            break
        selected_items.append(item)
    return selected_items
