"""The steps of `vera init`. Each does only what is missing, so a repetition completes a crash."""

import getpass
import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

import tomlkit

from vera import Node
from vera.council.passkeys import Passkey
from vera.errors import InputError, Refused, VeraError
from vera.governance.repository import Council
from vera.policy.policy_toml import DEFAULT_COUNCIL_RULE
from vera.sync.client.connection import Connection
from vera.sync.relay_registry import Relay
from vera_tools.default_names import sign_available_name
from vera_tools.hooks.command import Client
from vera_tools.protect.model import Host, Protection
from vera_tools.protect.policy_file import POLICY_FILE_NAME, ensure_policy_file, read_policy_file
from vera_tools.protect.service import ProtectResult, protect_client
from vera_tools.setup.agents import list_unjoined_agents, update_relay_urls
from vera_tools.setup.checks import Check, CheckStatus
from vera_tools.setup.doctor import check_protections
from vera_tools.setup.service.control import (
    ServiceStatus,
    WarningCallback,
    find_own_relay,
    get_service_status,
    start_service,
)

COUNCIL_NAME = "approvers"
# The domain's minimum keeps the rule with people if an agent later gets a seat.
_CHARTER_TEMPLATE = """
name = "{council}"
proposers = ["*"]
members."{name}" = {{ key = "{key}", domain = "human", passkeys = [{passkeys}] }}
rules.{rule} = {{ approvals = 1, approvals_per_domain = {{ human = 1 }} }}
"""


@dataclass(frozen=True)
class RelaySetup:
    url: str
    service: ServiceStatus | None  # None if the service does not run this relay.


@dataclass
class AgentsSetup:
    results: list[ProtectResult] = field(default_factory=list)
    errors: dict[Client, VeraError] = field(default_factory=dict)

    @property
    def protections(self) -> list[Protection]:
        return [result.protection for result in self.results]


@dataclass(frozen=True)
class ProjectSetup:
    relay: RelaySetup
    council: Council
    policy_path: Path
    agents: AgentsSetup
    problems: list[Check]  # What the person must still correct, or should know.


def set_up_project(
    node: Node,
    root: Path,
    clients: Sequence[Client],
    *,
    port: int | None,
    council: str | None,
    rule: str | None,
    host: Host,
    warn: WarningCallback,
    show_code: Callable[[str], None],
    passkey: Passkey | None = None,
) -> ProjectSetup:
    """Give `node` a relay, a council and a policy, and protect `clients` in the worktree `root`.

    `show_code` receives the recovery code, if one is created for a new council.
    """
    relay = _ensure_relay(node, port, warn)
    _ensure_shared_name(node)
    selected_council = _ensure_council(node, council, passkey, show_code)
    policy_path = ensure_policy_file(node, selected_council.id, rule)
    agents = _protect_clients(node, clients, root, host)
    _pull_log(node)
    checks = check_protections(node, agents.protections, host, send_calls=False)
    problems = [check for check in checks if check.status is not CheckStatus.OK]
    return ProjectSetup(relay, selected_council, policy_path, agents, problems)


def _uses_other_relay(node: Node) -> bool:
    """Return whether `node` has joined only relays that are stored in other directories."""
    return bool(node.relays.list_relays()) and find_own_relay(node) is None


def check_joined_relay(node: Node, port: int | None) -> None:
    """Raise if `node` uses a team's relay, and cannot be set up on it."""
    if not _uses_other_relay(node):
        return
    url = node.relays.list_relays()[0].url
    if port is not None:
        message = f"--port is for a new relay, and this directory has joined {url}"
        raise InputError(message, "omit --port, or use another --dir", kind="usage")
    _pull_log(node)
    # A council of this member alone would bypass the team's.
    if not node.councils.list_trusted_ids() and node.key not in node.trust.get_roots():
        raise Refused(
            f"this directory has joined {url}, and trusts no council there",
            "get the council's id from your team, run `vera council trust ID`, and try again",
            kind="no_council",
        )


def _ensure_relay(node: Node, port: int | None, warn: WarningCallback) -> RelaySetup:
    """Start the service, unless `node` uses a team's relay or one that is run by other means."""
    if _uses_other_relay(node):
        return RelaySetup(node.relays.list_relays()[0].url, None)
    own_relay = find_own_relay(node)
    has_supervisor = get_service_status(node.directory).supervisor_pid is not None
    if own_relay and not has_supervisor and _is_serving(own_relay):
        if port not in (None, 0, urlsplit(own_relay.url).port):
            message = f"this directory's relay is already running at {own_relay.url}"
            raise InputError(message, "stop it, or omit --port")
        setup = RelaySetup(own_relay.url, None)
    else:
        status = start_service(node, port=port, warn=warn)
        setup = RelaySetup(status.url or "", status)
    update_relay_urls(node)
    _pull_log(node)
    return setup


def _ensure_shared_name(node: Node) -> None:
    """Name an admin after its user. This alone is no reason to ask for a passphrase."""
    can_sign = node.identity.is_signer_loaded or not node.identity.is_locked
    if can_sign and node.lookup.get_shared_name(node.key) is None:
        sign_available_name(node, node.key, [get_user_name()])


def _ensure_council(
    node: Node, query: str | None, passkey: Passkey | None, show_code: Callable[[str], None]
) -> Council:
    """Return the council of the policy, or the trusted one. Create one if none is trusted."""
    policy_path = node.directory / POLICY_FILE_NAME
    if query is None and policy_path.exists():
        query = read_policy_file(policy_path).council
    if query is None and not node.councils.list_trusted_ids():
        _ensure_recovery_code(node, show_code)
        query = create_council(node, passkey)
    elif node.status().relays[0].waiting:
        node.sync()  # An interrupted run may have left the charter in the outbox.
    return node.councils.find_council(query)


def _ensure_recovery_code(node: Node, show_code: Callable[[str], None]) -> None:
    # The call is made even if a code exists, because it completes one that was never shown.
    try:
        node.keys.create_recovery_code(show_code=show_code)
    except Refused as error:
        if error.kind != "has_recovery_code":
            raise


def create_council(node: Node, passkey: Passkey | None = None) -> str:
    """Create a council whose only member is `node`, and return its id.

    `passkey` is in the first charter, so there is no charter under which the key could vote.
    """
    charter_toml = _CHARTER_TEMPLATE.format(
        council=COUNCIL_NAME,
        name=get_user_name(),
        key=node.key,
        passkeys=_format_inline_table(passkey) if passkey else "",
        rule=DEFAULT_COUNCIL_RULE,
    )
    creation = node.councils.create(charter_toml)
    if error := creation.posted.sync.error:
        raise error
    return creation.council


def _protect_clients(node: Node, clients: Sequence[Client], root: Path, host: Host) -> AgentsSetup:
    """Protect each of `clients` in the worktree `root`. One that fails does not stop the rest."""
    setup = AgentsSetup()
    for client in clients:
        try:
            setup.results.append(protect_client(node, client, cwd=root, host=host))
        except VeraError as error:
            if error.kind in ("key_locked", "wrong_passphrase"):
                raise
            setup.errors[client] = error
    for failure in setup.errors.values():
        if failure.kind == "not_an_admin":
            failure.hint = _format_invite_hint(node)
    return setup


def _format_invite_hint(node: Node) -> str:
    commands = [
        f"`vera join --dir {shlex.quote(str(directory))} --url LINK`"
        for directory in list_unjoined_agents(node.directory)
    ]
    return f"ask an admin for an invite for each agent, run {' and '.join(commands)}, and try again"


def _pull_log(node: Node) -> None:
    if error := node.sync(push=False).pull_error:
        raise error


def _is_serving(relay: Relay) -> bool:
    # A sync would record an alarm if another relay has taken the port.
    try:
        with Connection(relay.url) as connection:
            return connection.fetch_discovery().key == relay.key
    except VeraError:
        return False


def _format_inline_table(passkey: Passkey) -> str:
    table = tomlkit.inline_table()
    table.update(passkey.to_json())
    return table.as_string()


def get_user_name() -> str:
    try:
        user_name = getpass.getuser()
    except OSError:
        user_name = ""
    return user_name if re.fullmatch(r"\w[\w.-]{0,31}", user_name) else "owner"
