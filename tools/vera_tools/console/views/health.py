"""The views for the state of the relays, the log and the senders' chains."""

from vera import Node
from vera_tools.console.responses import Form, Page, Response, redirect_to

_MAX_INCONSISTENT_PEERS = 100


def show_health(node: Node, form: Form) -> Response:
    inconsistent_peers = [peer for peer in node.peers() if peer.forked_at or peer.missing]
    values = {
        "status": node.status(),
        "inconsistent_peers": inconsistent_peers[:_MAX_INCONSISTENT_PEERS],
    }
    return Page("health", values, auto_refresh=True)


def sync_relays(node: Node, form: Form) -> Response:
    node.sync()
    return redirect_to("health")
