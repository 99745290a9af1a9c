"""Selects the clients that `vera init` protects, and maintains their agents' directories."""

from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

from vera import Node
from vera.directory.paths import has_identity
from vera.wire.url import is_loopback
from vera_tools.hooks.command import Client
from vera_tools.protect.clients.registry import detect_clients
from vera_tools.protect.model import Host, Protection
from vera_tools.protect.service import AGENTS_DIRECTORY_NAME, list_protections
from vera_tools.setup.service.control import find_own_relay


def list_project_protections(directory: Path, root: Path) -> list[Protection]:
    """Return the protections of the worktree `root` that the node in `directory` has."""
    protections = list_protections(directory)
    return [item for item in protections if item.project and item.project.root == root]


def find_clients(directory: Path, root: Path, host: Host) -> list[Client]:
    """Return the clients that are installed, or are already protected in the worktree `root`."""
    clients = {item.client for item in list_project_protections(directory, root)}
    clients.update(detect_clients(host))
    return [client for client in Client if client in clients]


def list_unjoined_agents(directory: Path) -> list[Path]:
    return [agent.directory for agent in _open_agents(directory) if not agent.relays.list_relays()]


def update_relay_urls(node: Node) -> None:
    """Give the agents of `node` the current loopback URL of its own relay, after a port change."""
    own_relay = find_own_relay(node)
    if own_relay is None:
        return
    for agent in _open_agents(node.directory):
        relay = agent.relays.find_by_key(own_relay.key)
        if relay and relay.url != own_relay.url and is_loopback(urlsplit(relay.url).hostname or ""):
            agent.join(own_relay.url)


def _open_agents(directory: Path) -> Iterator[Node]:
    for path in sorted((directory / AGENTS_DIRECTORY_NAME).glob("*")):
        if has_identity(path):
            with Node(path) as agent:
                yield agent
