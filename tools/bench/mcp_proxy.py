"""The time that the gate adds to an allowed MCP call, and its memory over many calls.

The client and the server use no SDK, so that their own cost does not hide the gate's.
"""

import json
import re
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import takewhile
from pathlib import Path
from statistics import median
from urllib.parse import urlsplit

from bench.harness import (
    UNLIMITED_RELAY_OPTIONS,
    VERA_EXECUTABLE,
    BenchmarkContext,
    measure_seconds,
    print_row,
    require_true,
)
from vera import Node
from vera.capability.caller_token import sign_caller_token
from vera.text.formatting import MAX_TIMESTAMP_MS
from vera_tools.gate.catalog import compute_definition_digest
from vera_tools.local_relay import LocalRelay

CALL_COUNT = 3_000
MEMORY_CALL_COUNT = 50_000

_TOOL = {"name": "read_file", "inputSchema": {"type": "object"}}
_SERVER_SCRIPT = f"""
import json, sys
results = {{
    "initialize": {{"protocolVersion": "2025-11-25", "capabilities": {{"tools": {{}}}}}},
    "tools/list": {{"tools": [{_TOOL}]}},
    "tools/call": {{"content": [{{"type": "text", "text": "hello"}}]}},
}}
for line in sys.stdin:
    request = json.loads(line)
    if "id" in request:
        result = results.get(request["method"], {{}})
        print(json.dumps({{"jsonrpc": "2.0", "id": request["id"], "result": result}}), flush=True)
"""
_SERVER_COMMAND = (sys.executable, "-c", _SERVER_SCRIPT)
_PARAMS = {"name": "read_file", "arguments": {"path": "/srv/a.txt"}, "_meta": {"progressToken": 1}}
_REQUEST = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": _PARAMS})
_TARGET = "0.5 ms"

type Caller = Callable[[], None]


def benchmark_mcp_proxy(context: BenchmarkContext) -> None:
    with ExitStack() as stack:
        directory = stack.enter_context(context.create_temporary_directory())
        relay = stack.enter_context(LocalRelay(directory / "relay", *UNLIMITED_RELAY_OPTIONS))
        node = stack.enter_context(Node(directory / "gate"))
        node.join(relay.url)
        members = f'[members]\nm = {{ key = "{node.key}", domain = "d" }}\n'
        council = node.councils.create(f'name = "c"\n{members}[rules.deploy]\nthreshold = "1"')
        config = (
            f'council = "{council.council}"\n[tools]\nread_file = "allow"\n'
            f'[callers]\nm = "{node.key}"\n'
            f'[pins.read_file]\nsha256 = "{compute_definition_digest(_TOOL)}"\nrule = "deploy"\n'
        )

        def build_command(name: str, extra_toml: str = "", *options: str) -> list[str]:
            config_path = directory / f"{name}.toml"
            config_path.write_text(config + extra_toml)
            paths = ("--dir", str(node.directory), "--config", str(config_path))
            return [VERA_EXECUTABLE, "gate", *paths, *options, "--", *_SERVER_COMMAND]

        def start(argv: Sequence[str]) -> subprocess.Popen[bytes]:
            return stack.enter_context(_start_process(argv, directory / "log"))

        token = sign_caller_token(node.identity.signer, node.key, MAX_TIMESTAMP_MS)
        call_directly = _connect_stdio(start(_SERVER_COMMAND))
        stdio_gate = start(build_command("stdio"))
        packs_gate = start(build_command("packs", '[policy]\npacks = ["default"]'))
        http_gate = start(build_command("http", "", "--json", "--listen", "0"))
        cases = {
            "stdio": (stdio_gate, _connect_stdio(stdio_gate)),
            "stdio, with the default packs": (packs_gate, _connect_stdio(packs_gate)),
            "`--listen`, HTTP included": (http_gate, _connect_http(stack, http_gate, token)),
        }
        for label, (_, call) in cases.items():
            added_ms = _measure_added_ms(call_directly, call)
            print_row(
                f"Gate: time added to an allowed call, {label}", f"{added_ms:.2f} ms", _TARGET
            )
        for label in ("stdio", "`--listen`, HTTP included"):
            process, call = cases[label]
            initial_mb = _read_resident_mb(process)
            for _ in range(MEMORY_CALL_COUNT):
                call()
            print_row(
                f"Gate: memory before and after {MEMORY_CALL_COUNT:,} calls, {label}",
                f"{initial_mb:.1f} MB, {_read_resident_mb(process):.1f} MB",
                "no growth",
            )


def _measure_added_ms(call_directly: Caller, call_gate: Caller) -> float:
    """Alternate the two calls, so that both see the same load."""
    call_directly()
    call_gate()
    pairs = [
        (measure_seconds(call_directly), measure_seconds(call_gate)) for _ in range(CALL_COUNT)
    ]
    direct_seconds, gate_seconds = zip(*pairs, strict=True)
    return 1000 * float(median(gate_seconds) - median(direct_seconds))


@contextmanager
def _start_process(argv: Sequence[str], log_path: Path) -> Iterator[subprocess.Popen[bytes]]:
    pipe = subprocess.PIPE
    with (
        log_path.open("ab") as log_file,
        subprocess.Popen(argv, stdin=pipe, stdout=pipe, stderr=log_file) as process,
    ):
        try:
            yield process
        finally:
            process.terminate()


def _connect_stdio(process: subprocess.Popen[bytes]) -> Caller:
    line = f"{_REQUEST}\n".encode()

    def call() -> None:
        assert process.stdin and process.stdout
        process.stdin.write(line)
        process.stdin.flush()
        require_true(b"hello" in process.stdout.readline(), "the tool's result")

    return call


def _connect_http(stack: ExitStack, process: subprocess.Popen[bytes], token: str) -> Caller:
    assert process.stdout
    output = b"".join(takewhile(lambda line: line != b"}\n", process.stdout))
    port = urlsplit(json.loads(output + b"}")["url"]).port
    connection = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
    request = (
        f"POST /mcp HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {token}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(_REQUEST)}\r\n\r\n{_REQUEST}"
    ).encode()

    def call() -> None:
        connection.sendall(request)
        response = b""
        while not re.search(rb"\r\n\r\n.*}$", response):
            chunk = connection.recv(65_536)
            require_true(chunk, "an open connection")
            response += chunk
        require_true(b"hello" in response, "the tool's result")

    return call


def _read_resident_mb(process: subprocess.Popen[bytes]) -> float:
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(process.pid)])) * 1024 / 1e6
