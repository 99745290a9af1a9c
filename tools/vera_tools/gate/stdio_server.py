"""Serves one client on standard input and output."""

import asyncio
import os
import threading
from collections.abc import Callable
from contextlib import suppress

from vera import limits
from vera.wire.canonical import Json
from vera_tools.gate.jsonrpc import (
    INVALID_REQUEST,
    LineSplitter,
    RpcError,
    decode_payload,
    encode_payload,
)
from vera_tools.gate.mcp_proxy import McpProxy
from vera_tools.gate.session import Channel, Session

_READ_BYTES = 64 * limits.KIB


class StdioServer:
    def __init__(
        self, proxy: McpProxy, caller: str, token: str | None, on_end: Callable[[], None]
    ) -> None:
        """`on_end` is called when the client has closed either stream."""
        self._proxy = proxy
        self._on_end = on_end
        self._session = Session(caller, self._write_message)
        self._channel = Channel(self._write_message, token)
        self._lines = LineSplitter(limits.MAX_MCP_REQUEST_BYTES)
        self._loop = asyncio.get_running_loop()
        self._output_descriptor = os.dup(1)
        os.dup2(2, 1)  # Stray output must not reach the client.
        try:
            self._loop.add_reader(0, self._read_ready_input)
        except OSError, NotImplementedError:  # It is a regular file, or this is Windows.
            threading.Thread(target=self._copy_input, daemon=True).start()

    def _read_ready_input(self) -> None:
        chunk = _read_input()
        if not chunk:
            self._loop.remove_reader(0)
        self._receive_chunk(chunk)

    def _copy_input(self) -> None:
        with suppress(RuntimeError):  # The loop is closed.
            while chunk := _read_input():
                self._loop.call_soon_threadsafe(self._receive_chunk, chunk)
            self._loop.call_soon_threadsafe(self._receive_chunk, b"")

    def _receive_chunk(self, chunk: bytes) -> None:
        for line in self._lines.split_chunk(chunk or b"\n"):
            try:
                self._receive_line(line)
            except RpcError as error:
                self._write_message(error.build_response(None))
        if not chunk:
            self._on_end()

    def _receive_line(self, line: bytes | None) -> None:
        if line is None:
            message = f"the message exceeds {limits.MAX_MCP_REQUEST_BYTES:,} bytes"
            raise RpcError(INVALID_REQUEST, message)
        if line and not line.isspace():
            task = self._proxy.start_payload(self._session, self._channel, decode_payload(line))
            task.add_done_callback(self._write_reply)

    def _write_reply(self, task: asyncio.Task[Json]) -> None:
        if not task.cancelled() and task.result() is not None:
            self._write_message(task.result())

    def _write_message(self, message: Json) -> None:
        """Block while the client does not read, so that the gate buffers nothing for it."""
        unwritten = memoryview(encode_payload(message) + b"\n")
        while unwritten:
            try:
                unwritten = unwritten[os.write(self._output_descriptor, unwritten) :]
            except BlockingIOError:
                os.set_blocking(self._output_descriptor, True)
            except OSError:
                self._on_end()
                return


def _read_input() -> bytes:
    try:
        return os.read(0, _READ_BYTES)
    except OSError:  # The terminal has hung up.
        return b""
