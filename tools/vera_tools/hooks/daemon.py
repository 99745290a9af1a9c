"""`Daemon`: accepts the thin clients of one node directory, each on a thread of its own."""

import os
import select
import signal
import socket
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path
lazy import fcntl

from vera import limits
from vera.errors import VeraError
from vera.system.cancellation import cancellation_event
from vera_tools.hooks.command import STOP_EVENT
from vera_tools.hooks.protocol import ClientConnection, ObsoleteDaemon, Reply, get_peer_uid
from vera_tools.hooks.replies import build_denial, explain_failure
from vera_tools.hooks.service import HookService
from vera_tools.hooks.thin_client import LOCK_NAME, SOCKET_NAME

_POLL_SECONDS = 1.0
_SHUTDOWN_SECONDS = 5.0


class Daemon:
    def __init__(
        self, directory: Path, listener: socket.socket, installation: str, socket_inode: int
    ) -> None:
        self._directory = directory
        self._listener = listener
        self._installation = installation
        self._socket_inode = socket_inode
        self._service = HookService(directory)
        self._threads: dict[ClientConnection, threading.Thread] = {}
        self._last_request_time = time.monotonic()
        self._stop_reader, self._stop_writer = os.pipe()

    def serve_requests(self) -> None:
        """Return when the daemon is idle, is asked to stop, or its socket has been removed."""
        signal.signal(signal.SIGTERM, lambda signal_number, frame: self._request_stop())
        while True:
            descriptors = [self._listener.fileno(), self._stop_reader]
            readable, _, _ = select.select(descriptors, [], [], _POLL_SECONDS)
            if self._stop_reader in readable:
                break
            if readable:
                self._accept_connection()
            elif self._is_idle() or not self._owns_socket():
                break
        self._remove_socket()
        self._listener.close()
        # A thin client that gets no reply repeats its request to a new daemon.
        for connection in self._threads.copy():
            connection.cancelled.set()
        self._join_other_threads()
        self._service.close()

    def _join_other_threads(self) -> None:
        deadline = time.monotonic() + _SHUTDOWN_SECONDS
        for thread in self._threads.copy().values():
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join(max(0, deadline - time.monotonic()))

    def _accept_connection(self) -> None:
        with suppress(ConnectionError):
            peer_socket, _ = self._listener.accept()
            if get_peer_uid(peer_socket) != os.geteuid():
                peer_socket.close()
                return
            connection = ClientConnection(peer_socket)
            thread = threading.Thread(target=self._serve_connection, args=[connection], daemon=True)
            self._threads[connection] = thread
            thread.start()

    def _serve_connection(self, connection: ClientConnection) -> None:
        cancellation_event.set(connection.cancelled)
        client = ""
        try:
            request = connection.read_request(self._installation)
            client = request.client
            if request.event == STOP_EVENT:
                self._remove_socket()
                self._request_stop()
                # A denial's receipt is written after its reply, and the caller may delete files.
                self._join_other_threads()
                self._service.close()
                connection.send_reply(Reply())
            else:
                self._service.handle_request(request, connection)
        except ObsoleteDaemon:
            self._remove_socket()
            self._request_stop()
        except ConnectionError:
            pass
        except Exception as error:
            if not isinstance(error, VeraError):
                traceback.print_exc()
            connection.send_reply(build_denial(client, explain_failure(error)))
        finally:
            connection.close()
            self._last_request_time = time.monotonic()
            del self._threads[connection]

    def _request_stop(self) -> None:
        os.write(self._stop_writer, b"\0")

    def _is_idle(self) -> bool:
        idle_seconds = time.monotonic() - self._last_request_time
        return not self._threads and idle_seconds > limits.MAX_HOOK_IDLE_SECONDS

    def _owns_socket(self) -> bool:
        try:
            return os.stat(self._directory / SOCKET_NAME).st_ino == self._socket_inode
        except OSError:
            return False

    def _remove_socket(self) -> None:
        # The lock keeps a thin client from binding a new socket between the check and the removal.
        with suppress(OSError), open(self._directory / LOCK_NAME, "rb") as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_EX)
            if self._owns_socket():
                os.unlink(self._directory / SOCKET_NAME)
