"""The CPU time of everyday operations with many named grants or expired CI keys, and with few."""

import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

from bench.harness import (
    UNLIMITED_RELAY_OPTIONS,
    BenchmarkContext,
    measure_seconds,
    print_header,
    print_row,
    require_count,
    require_true,
)
from vera import Level, Node
from vera.system.clock import get_time_ms
from vera.trust import permits
from vera.trust.invite_link import InviteLink
from vera.trust.permits import Permit
from vera.wire.envelope import Draft, sign_draft
from vera.wire.keys import Signer
from vera_tools.console.responses import Form
from vera_tools.console.views import decisions, members, messages
from vera_tools.local_relay import LocalRelay

BASELINE_GRANT_COUNT = 10
GRANT_COUNT = 2_000
EXPIRED_KEY_COUNT = 10_000
REPEAT_COUNT = 15

type _Operation = Callable[[], object]

_CHARTER = """
name = "ops"
proposers = ["*"]
members.owner = { key = "you", domain = "agent" }
rules.deploy = { approvals = 1 }
"""

# A command opens the node each time. The hook's daemon and the console keep it open.
_COMMANDS: dict[str, Callable[[Node], object]] = {
    "`post`": lambda node: node.post("hello", push=False),
    "`post --to NAME`": lambda node: node.post("hello", to=["member-1"], push=False),
    "`inbox`": lambda node: node.inbox(),
    "`status`": lambda node: node.status(),
    "`hook`": lambda node: node.count_waiting(),
}
_SERVER_REQUESTS: dict[str, Callable[[Node], object]] = {
    "The hook's mail counts": lambda node: node.count_waiting(),
    "Console: Decisions": lambda node: decisions.list_decisions(node, Form({})),
    "Console: Messages": lambda node: messages.list_messages(node, Form({})),
    "Console: Members": lambda node: members.list_members(node, Form({})),
}


def benchmark_member_scaling(context: BenchmarkContext) -> None:
    with context.create_temporary_directory() as directory, ExitStack() as stack:
        nodes = [stack.enter_context(Node(directory / name)) for name in ("few", "many", "ci")]
        grant_counts = (BASELINE_GRANT_COUNT, GRANT_COUNT, BASELINE_GRANT_COUNT)
        for node, grant_count in zip(nodes, grant_counts, strict=True):
            node.councils.create(_CHARTER, push=False)
            _publish_named_grants(node, grant_count)
        _add_expired_keys(nodes[-1])

        print_header(
            "Milliseconds of CPU",
            f"{BASELINE_GRANT_COUNT:,} named grants",
            f"{GRANT_COUNT:,} named grants",
            f"{EXPIRED_KEY_COUNT:,} expired CI keys",
        )
        for label, command in _COMMANDS.items():
            _report_times(label, [partial(_run_command, node.directory, command) for node in nodes])
        for label, request in _SERVER_REQUESTS.items():
            _report_times(label, [partial(request, node) for node in nodes])
        _report_times("Resolving a new permit", [partial(_add_grant, node) for node in nodes])
        joins = [partial(_redeem_invite, node, _start_relay(stack, node)) for node in nodes]
        _report_times("A join at the relay, in elapsed time", joins, _measure_elapsed_ms)


def _publish_named_grants(root: Node, grant_count: int) -> None:
    documents = []
    for number in range(1, grant_count + 1):
        key = Signer().key
        for permit in (
            Permit("grant", root.key, 2 * number, key, Level.POSTER),
            Permit("name", root.key, 2 * number + 1, key, name=f"member-{number}"),
        ):
            documents.append(permits.sign_permit(root.node_directory.signer, permit, 0))
    root.sync_service.publish_drafts(permits.build_permit_drafts(documents), push=False)


def _add_expired_keys(root: Node) -> None:
    """Add an invite that is still within its expiry, and for each use a receipt and a message."""
    relay, secret = Signer(), Signer()
    now = get_time_ms()
    invite = Permit("invite", root.key, 1, secret.key, Level.POSTER, 2 * now, relay.key, "ci")
    invite = invite._replace(uses=EXPIRED_KEY_COUNT, key_lifetime_ms=1)
    document = permits.sign_permit(root.node_directory.signer, invite, now)
    root.sync_service.publish_drafts(permits.build_permit_drafts([document]), push=False)
    envelopes = []
    link = None
    for use in range(1, EXPIRED_KEY_COUNT + 1):
        job = Signer()
        body = permits.sign_redemption(secret, job, relay.key) | {"use": use}
        receipt = sign_draft(Draft("announce", permits.RECEIPT_TOPIC, body), relay, use, link, now)
        link = receipt.link
        envelopes += [receipt, sign_draft(Draft("announce", None, "passed"), job, 1, None, now)]
    root.node_directory.store.append_envelopes(envelopes)
    require_count(len(root.members.list_invites()[0].redeemers), EXPIRED_KEY_COUNT, "CI keys")


def _run_command(directory: Path, command: Callable[[Node], object]) -> None:
    with Node(directory) as node:
        command(node)


def _add_grant(root: Node) -> None:
    _publish_named_grants(root, 1)
    root.lookup.get_name(root.key)


def _start_relay(stack: ExitStack, root: Node) -> InviteLink:
    """Start a relay with a copy of the log of `root`, and return an invite for every join."""
    (root.directory / "relay").mkdir()
    shutil.copy(root.directory / "log.jsonl", root.directory / "relay")
    relay = stack.enter_context(LocalRelay(root.directory, *UNLIMITED_RELAY_OPTIONS))
    return root.members.invite(relay.url, uses=REPEAT_COUNT + 1).link


def _redeem_invite(root: Node, link: InviteLink) -> None:
    redemption = permits.sign_redemption(link.secret, Signer(), link.relay)
    with root.sync_service.open_connection(link.url) as connection:
        require_true(connection.send_post("/invite", redemption).status == 201, "a new receipt")


def _report_times(
    label: str,
    operations: Sequence[_Operation],
    measure_ms: Callable[[_Operation], float] | None = None,
) -> None:
    # The operations alternate, so that a change in the machine's load affects them all.
    measure_ms = measure_ms or _measure_cpu_ms
    rounds = [list(map(measure_ms, operations)) for _ in range(REPEAT_COUNT + 1)][1:]
    print_row(label, *(f"{median(times_ms):.1f}" for times_ms in zip(*rounds, strict=True)))


def _measure_elapsed_ms(operation: _Operation) -> float:
    return 1000 * measure_seconds(operation)


def _measure_cpu_ms(operation: _Operation) -> float:
    start_seconds = time.process_time()
    operation()
    return 1000 * (time.process_time() - start_seconds)
