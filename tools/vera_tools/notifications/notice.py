"""A notice's content: counts, ids and links. It has no secret, and no text that a peer chose."""

import json
from dataclasses import dataclass

from vera import Decision, Node
from vera.system.clock import get_time_ms
from vera.text.formatting import format_count

DEFAULT_CONSOLE_URL = "http://127.0.0.1:8789"
_MAX_LINKS_IN_TEXT = 5


@dataclass(frozen=True)
class Notice:
    heading: str
    waiting_count: int
    new_digests: list[str]
    links: list[str]

    @property
    def text(self) -> str:
        return "\n".join([self.heading, *self.links[:_MAX_LINKS_IN_TEXT]])

    def encode_json(self) -> bytes:
        fields = {
            "text": self.text,
            "waiting": self.waiting_count,
            "new": self.new_digests,
            "link": self.links[0],
            "links": self.links,
        }
        return json.dumps(fields).encode()


def build_notice(
    waiting_count: int, new_decisions: list[Decision], console_url: str | None, own_key: str
) -> Notice:
    decisions = sorted(new_decisions, key=lambda decision: decision.proposal.digest)
    digests = [decision.proposal.digest for decision in decisions]
    heading = f"vera: {format_count(waiting_count, 'proposal')} waiting for your vote"
    links = [
        f"{console_url or _find_console_url(decision, own_key)}/decision?id={digest}"
        for decision, digest in zip(decisions, digests, strict=True)
    ]
    return Notice(heading, waiting_count, digests, links)


def _find_console_url(decision: Decision, own_key: str) -> str:
    """Return the origin at which the recipient's passkey works, if the charter pins only one."""
    charter = decision.charter
    seats = charter.passkeys if own_key in charter.viewers else [own_key]
    origins = {passkey.origin for seat in seats for passkey in charter.passkeys.get(seat, ())}
    return origins.pop() if len(origins) == 1 else DEFAULT_CONSOLE_URL


def build_test_notice(console_url: str) -> Notice:
    return Notice("vera: this is a test notice", 0, [], [f"{console_url}/"])


def list_notifiable_decisions(node: Node) -> list[Decision]:
    """Return what waits for this key or, where it is a viewer, for a member with a passkey."""
    now = get_time_ms()
    decisions = []
    for decision in node.councils.list_open_decisions():
        charter = decision.charter
        seats = [node.key, *(charter.passkeys if node.key in charter.viewers else ())]
        if any(decision.is_waiting_for(seat, now) for seat in seats):
            decisions.append(decision)
    return decisions
