"""The daemon's side of its connection to a thin client. See `spec/hook.md`."""

import os
import socket
import struct
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from vera import limits
from vera.errors import InputError
from vera_tools.hooks.thin_client import is_network_variable

_PROTOCOL_VERSION = "1"
_MAX_HEADER_BYTES = 512


class ObsoleteDaemon(Exception):
    """The request needs a new daemon. The thin client starts one if it gets no reply."""


class Reply(NamedTuple):
    exit_code: int = 0
    stdout: str = ""
    stderr: str = ""


@dataclass(frozen=True)
class Request:
    client: str
    event: str
    start_time: float  # When the thin client started, as a value of `time.monotonic()`.
    cwd: str  # The thin client's, or empty if it has been deleted.
    variables: Mapping[str, str]
    payload: bytes


def select_network_variables(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if is_network_variable(name)}


def get_peer_uid(connection: socket.socket) -> int:
    if sys.platform == "linux":
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    else:
        credentials = connection.getsockopt(0, socket.LOCAL_PEERCRED, 128)
    # The user id is the second field of both `struct ucred` and `struct xucred`.
    return int(struct.unpack_from("II", credentials)[1])


class ClientConnection:
    def __init__(self, connection: socket.socket) -> None:
        self.cancelled = threading.Event()  # Set when the thin client exits, or the daemon stops.
        self._socket = connection
        self._has_replied = False
        self._is_acknowledged = False
        self._reader_thread: threading.Thread | None = None

    def read_request(self, installation: str) -> Request:
        """Raises `ObsoleteDaemon` unless the thin client belongs to `installation`."""
        self._socket.settimeout(limits.HOOK_REPLY_SECONDS)
        with self._socket.makefile("rb") as stream:
            fields = stream.readline(_MAX_HEADER_BYTES).decode().split()
            if not fields:
                raise ConnectionResetError
            if fields[:2] != [_PROTOCOL_VERSION, installation]:
                raise ObsoleteDaemon
            client, event, elapsed_seconds = fields[2:5]
            context_size, payload_size = map(int, fields[5:])
            start_time = time.monotonic() - float(elapsed_seconds)
            cwd, *entries = os.fsdecode(stream.read(context_size)).split("\0")
            if payload_size > limits.MAX_HOOK_EVENT_BYTES:
                # The thin client reads the reply only after it has sent everything.
                while chunk := stream.read(min(payload_size, limits.MIB)):
                    payload_size -= len(chunk)
                raise InputError(f"the event is larger than {limits.MAX_HOOK_EVENT_BYTES:,} bytes")
            payload = stream.read(payload_size)
        if len(payload) != payload_size:
            raise ConnectionResetError
        self._socket.settimeout(None)
        variables = dict(entry.partition("=")[::2] for entry in entries)
        return Request(client, event, start_time, cwd, variables, payload)

    def announce_wait(self, seconds: float) -> None:
        """Extend the thin client's deadline by `seconds`, and set `cancelled` when it exits."""
        self._socket.sendall(f"wait {seconds}\n".encode())
        self._reader_thread = threading.Thread(target=self._read_acknowledgement, daemon=True)
        self._reader_thread.start()

    def send_reply(self, reply: Reply) -> None:
        """Send `reply`, unless one has been sent."""
        if self._has_replied:
            return
        self._has_replied = True
        stdout, stderr = (text.encode(errors="backslashreplace") for text in reply[1:])
        header = f"{reply.exit_code} {len(stdout)} {len(stderr)}\n"
        with suppress(OSError):
            self._socket.sendall(header.encode() + stdout + stderr)

    def wait_for_acknowledgement(self) -> bool:
        """After `announce_wait` and `send_reply`, return whether the thin client used the reply."""
        assert self._reader_thread is not None
        self._reader_thread.join()
        return self._is_acknowledged

    def close(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        if self._reader_thread:
            self._reader_thread.join()
        self._socket.close()

    def _read_acknowledgement(self) -> None:
        with suppress(OSError):
            self._is_acknowledged = self._socket.recv(1) == b"A"
        self.cancelled.set()
