"""Gives an agent its own node directory and key, and admits it to a relay."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from vera import Node, limits
from vera.directory.paths import has_identity
from vera.errors import InputError
from vera.text.escaping import quote_untrusted
from vera_tools.default_names import sign_available_name


@dataclass(frozen=True)
class AgentSetup:
    key: str
    has_joined: bool


def validate_agent_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.-]*", name) or len(name) > limits.MAX_NAME_CHARS:
        hint = f"use up to {limits.MAX_NAME_CHARS} letters, digits and . _ -"
        raise InputError(f"{quote_untrusted(name)} cannot be a name", hint)
    return name


def set_up_agent(
    directory: Path,
    name: str,
    council_ids: Iterable[str],
    *,
    inviter: Node | None = None,
    link: str | None = None,
) -> AgentSetup:
    """Create the agent's node unless it exists, and make it trust `council_ids`.

    An agent that has no relay joins with `link`, or with a new invite from the admin `inviter`.
    With `inviter`, it also trusts that node's councils.
    """
    with Node(directory) as agent:
        inherited_ids = inviter.councils.list_trusted_ids() if inviter else []
        for council_id in {*council_ids, *inherited_ids} - {*agent.councils.list_trusted_ids()}:
            agent.councils.trust(council_id)
        if not agent.relays.list_relays():
            link = inviter.members.invite().link.text() if inviter else link
            if link and (error := agent.join(link).error):
                raise error
        has_joined = bool(agent.relays.list_relays())
        # These steps are separate from joining, so that a repetition completes an interrupted one.
        if (link or inviter) and agent.get_profile() is None:
            agent.set_profile(name)
        if inviter and inviter.lookup.get_assigned_name(agent.key) is None:
            _name_agent(inviter, agent, name)
        return AgentSetup(agent.key, has_joined)


def _name_agent(inviter: Node, agent: Node, name: str) -> None:
    """Sign a shared name. If that is not `name`, make `name` a local name on this machine."""
    inviter_name = inviter.lookup.get_shared_name(inviter.key)
    qualified_names = [f"{name}@{inviter_name}"] if inviter_name else []
    shared_name = sign_available_name(inviter, agent.key, [name, *qualified_names])
    if shared_name:
        agent.sync_if_joined(push=False)
    if shared_name != name and inviter.lookup.names.find_key(name) is None:
        inviter.lookup.names.set_name(agent.key, name)
        _share_names_with_siblings(inviter, agent, name)


def _share_names_with_siblings(owner: Node, agent: Node, name: str) -> None:
    """Make `agent` and the agents in adjacent directories use `owner`'s names for each other."""
    for sibling_key, sibling_name in owner.lookup.names.list_names().items():
        directory = agent.directory.with_name(sibling_name)
        if sibling_key == agent.key or not has_identity(directory):
            continue
        # `set_name` raises `InputError` if the node already uses that name for another key.
        with Node(directory) as sibling, suppress(InputError):
            if sibling.key == sibling_key:
                agent.lookup.names.set_name(sibling_key, sibling_name)
                sibling.lookup.names.set_name(agent.key, name)
