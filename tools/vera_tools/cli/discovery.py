"""Fetches a relay's discovery document for display."""

from vera.sync.client.connection import Connection
from vera.text.escaping import escape_untrusted
from vera.wire.canonical import Json
from vera.wire.discovery import Discovery
from vera_tools.cli.context import CommandContext

_MAX_CLAIM_LENGTH = 100


def fetch_discovery(context: CommandContext, url: str) -> Discovery:
    """Fetch the document at `url`, as a member if the node is a member of that private relay.

    A private relay gives its members more fields. This never creates a node.
    """
    with Connection(url) as connection:
        if connection.has_private_relay() and context.has_identity():
            node = context.get_node()
            has_joined = node.relays.find_by_url(connection.url) is not None
            if has_joined and node.trust.get_policy().is_member(node.key):
                return node.fetch_member_discovery(url)
        return connection.fetch_discovery()


def escape_relay_claim(value: Json) -> str | None:
    """Return a relay's unverified `value`, truncated and escaped, or None for a non-string."""
    if not isinstance(value, str):
        return None
    return escape_untrusted(value[:_MAX_CLAIM_LENGTH])
