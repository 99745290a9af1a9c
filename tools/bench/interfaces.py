"""The latency of common operations through each interface, on logs of several sizes."""

import asyncio
import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from statistics import median

from mcp import Client, StdioServerParameters

from bench import workload
from bench.harness import (
    VERA_EXECUTABLE,
    BenchmarkContext,
    measure_command,
    measure_median_ms,
    measure_seconds,
    print_header,
    print_row,
    require_true,
    run_server,
)
from vera import AwaitingAssent, Level, Node
from vera.capability.model import ALLOWED
from vera.gate.service import Gate
from vera.policy.config import GateConfig
from vera.sync.client.transport import Transport

LOG_SIZES = (1_000, 100_000, 1_000_000)
CALL_REPEAT_COUNT = 40
SLOW_OPERATION_REPEAT_COUNT = 5
PAGE_REPEAT_COUNT = 9
WAKE_UP_REPEAT_COUNT = 15
ECHO_REPEAT_COUNT = 200

_CONSOLE_IDLE_SECONDS = 0.5
_MCP_POLL_DELAY_SECONDS = 0.1
_ECHO_SERVER_SCRIPT = """
from mcp.server.mcpserver import MCPServer
server = MCPServer("echo", log_level="ERROR")
@server.tool()
async def echo(text: str) -> str: return text
server.run()
"""
_CHARTER_TEMPLATE = """
name = "c"
[members]
m0 = {{ key = "{node_key}", domain = "d" }}
m1 = {{ key = "{peer_key}", domain = "d" }}
[rules.r]
threshold = "1"
"""

# A row's label, and its duration in milliseconds.
type Measurement = tuple[str, float]


@dataclass(frozen=True)
class _Scenario:
    """Two nodes that store the large log and form a council, with one proposal and one thread."""

    node: Node
    peer: Node
    council_id: str
    proposal_digest: str
    message_id: str


def benchmark_interfaces(context: BenchmarkContext) -> None:
    smaller_sizes = [size for size in LOG_SIZES if size < context.message_count]
    columns = {}
    for size in smaller_sizes:
        with context.create_temporary_directory() as directory:
            columns[size] = dict(_measure_interfaces(BenchmarkContext(directory, size, 1)))
    columns[context.message_count] = dict(_measure_interfaces(context))

    print_header("Milliseconds, median", *(f"{size:,}" for size in columns))
    for label in columns[context.message_count]:
        print_row(label, *(_format_ms(column[label]) for column in columns.values()))


def _format_ms(duration_ms: float) -> str:
    return f"{duration_ms:,.0f}" if duration_ms >= 20 else f"{duration_ms:.1f}"


def _measure_interfaces(context: BenchmarkContext) -> Iterator[Measurement]:
    with ExitStack() as stack:
        relay = stack.enter_context(context.start_full_relay())
        node_directory = stack.enter_context(context.create_temporary_directory())
        node = stack.enter_context(Node(node_directory))
        peer = stack.enter_context(Node(relay.directory))
        scenario = _create_scenario(node, peer, relay.url)

        first_search_seconds = measure_seconds(lambda: node.search("needle"))
        yield "The first search", 1000 * first_search_seconds
        indexing_seconds = measure_seconds(lambda: node.messages.update_search_index(math.inf))
        yield "Indexing the rest of the log", 1000 * indexing_seconds
        yield from _measure_commands(scenario)
        yield from _measure_python_api(scenario)
        yield from _measure_console(scenario)
        yield from _measure_gate(scenario)
        yield from asyncio.run(_measure_mcp_server(scenario))
        yield from asyncio.run(_measure_echo_server())
        relay.stop()
        yield "Relay restart", 1000 * measure_seconds(relay.start)


def _create_scenario(node: Node, peer: Node, relay_url: str) -> _Scenario:
    require_true(node.join(relay_url).pulled, "join().pulled")
    require_true(peer.sync().pulled, "sync().pulled")
    node.allow(peer.key, Level.POSTER)
    for signer in workload.ALLOWED_SIGNERS:
        node.allow(signer.key, Level.POSTER)
    charter_toml = _CHARTER_TEMPLATE.format(node_key=node.key, peer_key=peer.key)
    council_id = node.councils.create(charter_toml).council
    peer.councils.trust(council_id)
    proposal = node.propose("Deploy", {"release": 1})
    thread_root = node.post("hello")
    reply = peer.post({"text": "a needle"}, reply_to=thread_root.id)
    return _Scenario(node, peer, council_id, proposal.digest, reply.id)


def _measure_commands(scenario: _Scenario) -> Iterator[Measurement]:
    # The first item of each pair is also the row's label.
    commands = [
        ("post --no-push", ["hello"]),
        ("inbox --offline", []),
        ("status", []),
        ("post", ["hello"]),
        ("inbox --unread", []),
        ("thread", [scenario.message_id]),
        ("search", ["needle"]),
        ("ack", [scenario.message_id]),
        ("peers", []),
        ("trust", []),
        ("hook", []),
        ("proposals", []),
        ("tally", [scenario.proposal_digest]),
        ("vote", [scenario.proposal_digest, "abstain", "--yes"]),
    ]
    for command, arguments in commands:
        durations = [
            measure_command(scenario.node.directory, *command.split(), *arguments).seconds
            for _ in range(SLOW_OPERATION_REPEAT_COUNT)
        ]
        yield f"`vera {command}`", 1000 * median(durations)


def _measure_python_api(scenario: _Scenario) -> Iterator[Measurement]:
    node = scenario.node
    calls: dict[str, Callable[[], object]] = {
        "post": lambda: require_true(node.post("hello").published, "post().published"),
        "inbox": lambda: require_true(node.inbox().messages, "inbox().messages"),
        "thread": lambda: require_true(
            node.thread(scenario.message_id).messages, "thread().messages"
        ),
        "search": lambda: require_true(node.search("needle").messages, "search().messages"),
        "tally": lambda: node.tally(scenario.proposal_digest),
    }
    for name, call in calls.items():
        yield f"Python `{name}`", measure_median_ms(call, CALL_REPEAT_COUNT)


def _measure_console(scenario: _Scenario) -> Iterator[Measurement]:
    def fetch_page(path: str) -> None:
        require_true(transport.send_request(path).status == 200, "status == 200")

    def measure_notification_seconds() -> float:
        time.sleep(_CONSOLE_IDLE_SECONDS)
        revision = transport.send_request("news").parse_json()["beat"]
        post_seconds = measure_seconds(lambda: scenario.peer.post("news"))
        poll_seconds = measure_seconds(partial(fetch_page, f"news?after={revision}"))
        return post_seconds + poll_seconds

    paths_by_label = {
        "/": "",
        "/decision": f"decision?id={scenario.proposal_digest}",
        "/messages": "messages",
        "/messages?q": "messages?q=needle",
        "/thread": f"thread?id={scenario.message_id}",
        "/members": "members",
        "/health": "health",
    }
    with (
        run_server("console", "--dir", scenario.node.directory, "--port", 0) as console,
        closing(Transport(console["url"])) as transport,
    ):
        for label, path in paths_by_label.items():
            duration_ms = measure_median_ms(partial(fetch_page, path), PAGE_REPEAT_COUNT)
            yield f"Console `{label}`", duration_ms
        durations = [measure_notification_seconds() for _ in range(SLOW_OPERATION_REPEAT_COUNT)]
        yield "Console: from a peer's post to the page update", 1000 * median(durations)


def _measure_gate(scenario: _Scenario) -> Iterator[Measurement]:
    check_durations_ms = []
    call_durations_ms = []
    with scenario.node.open_gate(GateConfig(scenario.council_id, {"tool": "r"}, 0), {}) as gate:
        for index in range(SLOW_OPERATION_REPEAT_COUNT):
            arguments = {"n": index}
            _approve_call(scenario, gate, arguments)
            check_durations_ms.append(_measure_capability_check_ms(gate, arguments))
            call_seconds = measure_seconds(partial(_execute_call, gate, arguments))
            call_durations_ms.append(1000 * call_seconds)
    yield "Gate: a capability check, without its sync", median(check_durations_ms)
    yield "Gate: an approved call, with syncs and receipts", median(call_durations_ms)


def _approve_call(scenario: _Scenario, gate: Gate, arguments: dict[str, int]) -> None:
    try:
        gate.authorize_call("tool", arguments)
    except AwaitingAssent as error:
        assert error.proposal is not None
        scenario.node.vote(error.proposal, "yes")
        scenario.peer.vote(error.proposal, "yes")


def _measure_capability_check_ms(gate: Gate, arguments: dict[str, int]) -> float:
    request = gate.authorize_call("tool", arguments)

    def check_capability() -> None:
        require_true(gate.enforcer.preview_call(request) == ALLOWED, "preview_call() == ALLOWED")

    return measure_median_ms(check_capability, CALL_REPEAT_COUNT)


def _execute_call(gate: Gate, arguments: dict[str, int]) -> None:
    request = gate.authorize_call("tool", arguments)
    started_call = gate.start_call(request)
    gate.finish_call(started_call, "succeeded")


def _create_mcp_client(program: str, *arguments: str) -> Client:
    return Client(StdioServerParameters(command=program, args=list(arguments)))


async def _measure_mcp_server(scenario: _Scenario) -> list[Measurement]:
    arguments_by_tool: dict[str, dict[str, object]] = {
        "id": {},
        "post": {"to": "all", "text": "hello"},
        "inbox": {},
        "thread": {"id": scenario.message_id},
        "search": {"query": "needle"},
        "peers": {},
        "collect_votes": {"proposal_id": scenario.proposal_digest},
    }
    measurements = []
    directory = str(scenario.node.directory)
    async with _create_mcp_client(VERA_EXECUTABLE, "mcp", "--dir", directory) as client:
        for tool, arguments in arguments_by_tool.items():
            duration_ms = await _measure_tool_ms(client, tool, arguments, CALL_REPEAT_COUNT)
            measurements.append((f"MCP `{tool}`", duration_ms))
        scenario.node.messages.mark_all_read()
        durations_ms = [
            await _measure_wake_up_ms(scenario, client) for _ in range(WAKE_UP_REPEAT_COUNT)
        ]
    measurements.append(("MCP: from a POST to a waiting agent's result", median(durations_ms)))
    return measurements


async def _measure_wake_up_ms(scenario: _Scenario, client: Client) -> float:
    """Return the time from the POST of a message to the result of a waiting `inbox` call."""
    inbox_call = asyncio.create_task(client.call_tool("inbox", {"wait": 10}))
    await asyncio.sleep(_MCP_POLL_DELAY_SECONDS)
    message_id = scenario.peer.post("wake", push=False).id
    start_time = time.perf_counter()
    await asyncio.to_thread(_upload_message, scenario.peer, message_id)
    result = await inbox_call
    require_true(result.structured_content["messages"], "the 'messages' of the inbox tool")
    seconds = time.perf_counter() - start_time
    scenario.node.ack(message_id)
    return 1000 * seconds


def _upload_message(sender: Node, message_id: str) -> None:
    envelope = sender.node_directory.lookup.find_envelope(message_id)
    assert envelope is not None
    relay_url = sender.relays.list_relays()[0].url
    with closing(Transport(relay_url)) as transport:
        response = transport.send_request("/messages", envelope.line)
    require_true(response.status == 201, "status == 201")


async def _measure_echo_server() -> list[Measurement]:
    async with _create_mcp_client(sys.executable, "-c", _ECHO_SERVER_SCRIPT) as client:
        duration_ms = await _measure_tool_ms(client, "echo", {"text": "hello"}, ECHO_REPEAT_COUNT)
    return [("MCP: a bare echo server, for comparison", duration_ms)]


async def _measure_tool_ms(
    client: Client, tool: str, arguments: dict[str, object], repeat_count: int
) -> float:
    """Return the median duration of `repeat_count` calls, after one warm-up call."""

    async def measure_call_seconds() -> float:
        start_time = time.perf_counter()
        result = await client.call_tool(tool, arguments)
        seconds = time.perf_counter() - start_time
        require_true(not result.is_error, f"`not is_error` for the tool {tool}")
        return seconds

    await measure_call_seconds()
    return 1000 * median([await measure_call_seconds() for _ in range(repeat_count)])
