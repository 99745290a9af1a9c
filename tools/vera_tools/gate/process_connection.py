"""A connection to a server that the gate starts, over its standard input and output."""

import asyncio
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Self, cast, override

from vera import limits
from vera_tools.gate.connection import Connection, MessageHandler
from vera_tools.gate.jsonrpc import (
    LineSplitter,
    Message,
    NotSentError,
    encode_payload,
)

# How long the server has to exit after its input is closed, and again after SIGTERM.
_EXIT_TIMEOUT_SECONDS = 1
# The exit of a server and the end of its output arrive in either order.
_LAST_OUTPUT_SECONDS = 0.2


class ProcessConnection(Connection, asyncio.SubprocessProtocol):
    _transport: asyncio.SubprocessTransport
    _stdin: asyncio.WriteTransport

    def __init__(self, on_message: MessageHandler) -> None:
        super().__init__(on_message)
        self._lines = LineSplitter(limits.MAX_UPSTREAM_MESSAGE_BYTES)
        self._exited = asyncio.Event()

    @classmethod
    async def start(cls, argv: Sequence[str], on_message: MessageHandler) -> Self:
        """Start `argv` with the gate's environment, which holds the server's credentials."""
        try:
            # In a session of its own, the server does not get the Ctrl+C that stops the gate,
            # and one signal reaches all its children.
            _, connection = await asyncio.get_running_loop().subprocess_exec(
                lambda: cls(on_message), *argv, stderr=None, start_new_session=True
            )
        except OSError as error:
            raise NotSentError(error.strerror or str(error)) from None
        return connection

    @override
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast("asyncio.SubprocessTransport", transport)
        self._stdin = cast("asyncio.WriteTransport", self._transport.get_pipe_transport(0))

    @override
    def pipe_data_received(self, fd: int, data: bytes | str) -> None:
        for line in self._lines.split_chunk(cast("bytes", data)):
            if line is not None:
                self._receive_payload(line)
                continue
            # The line's id is unknown, so any request could otherwise wait indefinitely.
            cause = f"a message exceeds {limits.MAX_UPSTREAM_MESSAGE_BYTES:,} bytes"
            self._fail_pending_requests(cause)

    @override
    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd == 1 and self._exited.is_set():
            self._report_exit()
        else:
            asyncio.get_running_loop().call_later(_LAST_OUTPUT_SECONDS, self._report_exit)

    @override
    def process_exited(self) -> None:
        self._exited.set()
        output = cast("asyncio.ReadTransport", self._transport.get_pipe_transport(1))
        delay_seconds = 0 if output.is_closing() else _LAST_OUTPUT_SECONDS
        asyncio.get_running_loop().call_later(delay_seconds, self._report_exit)

    def _report_exit(self) -> None:
        exit_code = self._transport.get_returncode()
        if exit_code is None:
            self.mark_closed("it closed its standard input or output")
        elif exit_code < 0:
            self.mark_closed(f"it was ended by signal {-exit_code}")
        else:
            self.mark_closed(f"it exited with code {exit_code}")

    @override
    def send_message(self, message: Message) -> None:
        if not self._stdin.is_closing():
            self._stdin.write(encode_payload(message) + b"\n")

    @override
    def _start_request(self, request: Message, headers: Mapping[str, str]) -> None:
        if self._stdin.get_write_buffer_size() > limits.MAX_UPSTREAM_MESSAGE_BYTES:
            raise NotSentError("it does not read its standard input")
        self.send_message(request)

    @override
    async def close(self) -> None:
        """End the server and its process group."""
        self.mark_closed("the gate stopped it")
        try:
            self._stdin.close()
            await self._wait_for_exit()
            self._signal_group(signal.SIGTERM)
            await self._wait_for_exit()
        finally:
            self._signal_group(getattr(signal, "SIGKILL", signal.SIGTERM))
            await self._wait_for_exit()
            self._transport.close()

    async def _wait_for_exit(self) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._exited.wait(), _EXIT_TIMEOUT_SECONDS)

    def _signal_group(self, signal_number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            if sys.platform == "win32":
                self._transport.terminate()
            else:
                os.killpg(self._transport.get_pid(), signal_number)
