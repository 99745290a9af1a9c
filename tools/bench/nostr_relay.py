"""A comparison with the relay of nostr-sdk on LMDB, under the load of the `acks` benchmark.

The latest release calls its database through Python callbacks, which slows it severalfold. The
benchmark therefore also downloads and runs the last release that calls it directly.

`python -m bench.nostr_relay DIRECTORY PORT` runs the relay until its standard input closes.
"""

import asyncio
import os
import subprocess
import sys
from functools import partial
from importlib.metadata import version
from itertools import batched
from pathlib import Path

import uvloop
lazy import nostr_sdk

from bench import http_load, relays, workload
from bench.harness import BenchmarkContext, require_count, require_true
from bench.postgres import find_free_port
from bench.workload import Chains

_UPGRADE_REQUEST = (
    b"GET / HTTP/1.1\r\nHost: bench\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
    b"Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\nSec-WebSocket-Version: 13\r\n\r\n"
)
# RFC 6455: a final text frame that is masked and has a 16-bit length.
_TEXT_FRAME_HEADER = b"\x81\xfe"
_ZERO_MASK = bytes(4)
_TEXT_NOTE_KIND = 1
_NATIVE_DATABASE_VERSION = "0.44.8"


class _WebSocketConnection(http_load.Connection):
    """A request is `batch_size` frames. Its response is complete when each frame has an OK."""

    batch_size = 1

    def data_received(self, data: bytes) -> None:
        self._buffer += data
        is_upgrade_response = self._buffer.endswith(b"\r\n\r\n")
        if is_upgrade_response or self._buffer.count(b'["OK"') == self.batch_size:
            self.handle_response(self._buffer)


def benchmark_acks(context: BenchmarkContext) -> None:
    chains = [_sign_frames(relays.UNBATCHED_CHAIN_LENGTH) for _ in range(workload.SENDER_COUNT)]

    def measure_rate(batch_size: int, environment: dict[str, str]) -> float:
        with context.create_temporary_directory() as directory:
            return uvloop.run(_measure_ack_rate(directory, chains, batch_size, environment))

    environments_by_version = {
        version("nostr-sdk"): dict(os.environ),
        _NATIVE_DATABASE_VERSION: _install_native_version(context.work_directory / "nostr-sdk"),
    }
    for peer_version, environment in environments_by_version.items():
        for batch_size in (1, relays.BATCH_SIZE):
            label = f"nostr-sdk {peer_version}, {batch_size} in flight"
            context.report_rate(label, partial(measure_rate, batch_size, environment))


def _install_native_version(directory: Path) -> dict[str, str]:
    """Return an environment in which Python imports nostr-sdk from `directory`."""
    requirement = f"nostr-sdk=={_NATIVE_DATABASE_VERSION}"
    options = ["--quiet", "--disable-pip-version-check", "--target", str(directory)]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, requirement], check=True)
    import_path = [str(directory), str(Path(__file__).parents[1])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(import_path)}


def _sign_frames(frame_count: int) -> list[bytes]:
    """Return WebSocket frames that each publish a text note, all signed by one new key."""
    keys = nostr_sdk.Keys.generate()
    frames = []
    for index in range(frame_count):
        content = str(index).ljust(workload.BODY_BYTES, "x")
        event = nostr_sdk.EventBuilder(nostr_sdk.Kind(_TEXT_NOTE_KIND), content).finalize(keys)
        payload = f'["EVENT",{event.as_json()}]'.encode()
        frames.append(_TEXT_FRAME_HEADER + len(payload).to_bytes(2) + _ZERO_MASK + payload)
    return frames


async def _measure_ack_rate(
    directory: Path, chains: Chains, batch_size: int, environment: dict[str, str]
) -> float:
    port = find_free_port()
    command = [sys.executable, "-m", __name__, str(directory), str(port)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment
    ) as process:
        assert process.stdout is not None
        require_true(process.stdout.readline(), "the nostr relay's first line of output")
        connections = []
        request_lists = []
        for frames in chains:
            connection = await http_load.open_connection(_WebSocketConnection, port)
            await connection.send_requests([_UPGRADE_REQUEST])
            connection.batch_size = batch_size
            connections.append(connection)
            batches = batched(frames, batch_size, strict=True)
            request_lists.append([b"".join(batch) for batch in batches])
        seconds = await http_load.measure_request_seconds(connections, request_lists)
        process.kill()
    accepted_count = http_load.count_in_responses(connections, b'",true,')
    require_count(accepted_count, sum(map(len, chains)), "accepted events")
    return accepted_count / seconds


async def _run_relay(directory: str, port: int) -> None:
    rate_limit = nostr_sdk.RateLimit(max_reqs=100, notes_per_minute=10**9)
    if version("nostr-sdk") == _NATIVE_DATABASE_VERSION:
        builder = nostr_sdk.RelayBuilder().addr("127.0.0.1").port(port).rate_limit(rate_limit)
        relay = nostr_sdk.LocalRelay(builder.database(nostr_sdk.NostrDatabase.lmdb(directory)))
    else:
        nostr_sdk.uniffi_set_event_loop(asyncio.get_running_loop())  # The callbacks need it.
        builder = nostr_sdk.LocalRelayBuilder().addr("127.0.0.1").port(port).rate_limit(rate_limit)
        relay = builder.database(await nostr_sdk.NostrLmdb.open(directory)).build()
    await relay.run()
    print("ready", flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(_run_relay(directory=sys.argv[1], port=int(sys.argv[2])))
