"""Serves MCP on standard input and output.

On POSIX this replaces the SDK's streams, for behaviour that they lack. The SDK reads stdin in a
worker thread that cannot be cancelled, so after SIGTERM or Ctrl+C the process would not exit until
stdin had another line (`test_idle_command_exits_promptly_on_signal`). It also buffers a line of any
length (`test_oversized_request_does_not_stop_server`). Here the event loop reads a pipe, and a
daemon thread reads any other kind of file.
"""

import asyncio
import os
import signal
import stat
import sys
import threading
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server

from vera import limits


class _StdoutWriter:
    def __init__(self) -> None:
        self._file = os.fdopen(os.dup(1), "wb")
        # Redirect stdout to stderr, so that stray output cannot reach the client.
        os.dup2(2, 1)

    async def write(self, text: str) -> None:
        self._file.write(text.encode())

    async def flush(self) -> None:
        self._file.flush()


async def _read_stdin_lines() -> AsyncIterator[str]:
    reader = asyncio.StreamReader(limits.MAX_MCP_REQUEST_BYTES)
    loop = asyncio.get_running_loop()
    if _is_stdin_separate_pipe():
        protocol = asyncio.StreamReaderProtocol(reader)
        await loop.connect_read_pipe(lambda: protocol, sys.stdin.buffer)
    else:
        threading.Thread(target=_copy_stdin, args=(loop, reader), daemon=True).start()
    while True:
        try:
            line = await reader.readline()
        except ValueError:
            # The line exceeds the limit. The SDK responds to this placeholder with a parse error.
            line = b"too long"
        if not line:
            return
        yield line.decode(errors="replace")


def _copy_stdin(loop: asyncio.AbstractEventLoop, reader: asyncio.StreamReader) -> None:
    with suppress(RuntimeError):  # The loop is closed.
        with suppress(OSError):  # The terminal has hung up.
            while chunk := os.read(0, 64 * limits.KIB):
                loop.call_soon_threadsafe(reader.feed_data, chunk)
        loop.call_soon_threadsafe(reader.feed_eof)


async def serve_stdio(server: Server[Any]) -> None:
    """Serve until the end of standard input, SIGINT or SIGTERM."""
    if sys.platform == "win32":
        await _run_server(server)
        return
    server_task = asyncio.create_task(_run_server(server, _read_stdin_lines(), _StdoutWriter()))

    def stop_server() -> None:
        if not server_task.cancelling():
            server_task.cancel()

    # The handlers stay installed, so that a second signal cannot interrupt the caller's cleanup.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(signal_number, stop_server)
    try:
        await asyncio.wait([server_task])
    finally:
        stop_server()
    if not server_task.cancelled():
        server_task.result()


async def _run_server(server: Server[Any], *streams: Any) -> None:
    async with stdio_server(*streams) as (read_stream, write_stream):
        await server.run(read_stream, write_stream, server.create_initialization_options())


def _is_stdin_separate_pipe() -> bool:
    """The loop makes stdin non-blocking, so it must not be the same open file as stdout."""
    mode = os.fstat(0).st_mode
    is_pipe = stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)
    return is_pipe and not os.path.sameopenfile(0, 1)
