"""Forwards one hook event to the daemon of a node directory. See `spec/hook.md`.

It runs as `python -IS thin_client.py DIRECTORY CLIENT EVENT` before every tool call, so an allowed
call imports only C modules: `os`, `socket` and `signal` together would double its time.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import posix
import sys
import time
lazy import fcntl
lazy import os
lazy import select
lazy import subprocess

REPLY_SECONDS = 20.0  # `limits.HOOK_REPLY_SECONDS`
SOCKET_NAME = "hook.sock"
LOCK_NAME = "hook.lock"
LOG_NAME = "hook.log"
_INTERPRETER_VARIABLES = ("HOME", "LD_LIBRARY_PATH")  # `HOME` locates `pip install --user`.
_MAX_ATTEMPTS = 4
_PARENT_POLL_MS = 200

type Reply = tuple[int, bytes, bytes]  # the exit code, standard output and standard error


def request_reply(directory: str, client: str, event: str, payload: bytes) -> Reply:
    """Return the daemon's reply, or raise `OSError`. Changes the working directory."""
    start_time = time.monotonic()
    parent_pid = posix.getppid()
    try:
        cwd = posix.getcwdb()
    except FileNotFoundError:
        cwd = b""
    # A socket's address has about 100 bytes, which an absolute path can exceed.
    posix.chdir(directory)
    status = posix.stat(__file__)
    installation = f"{status.st_dev}:{status.st_ino}:{status.st_mtime_ns}"
    context = b"\0".join([cwd, *[name + b"=" + value for name, value in posix.environ.items()]])
    for _ in range(_MAX_ATTEMPTS):
        connection = _connect()
        if connection is None and event == "stop":
            return 0, b"", b""
        connection = connection or _start_daemon(installation)
        header = f"1 {installation} {client} {event} {time.monotonic() - start_time:.3f}"
        header += f" {len(context)} {len(payload)}\n"
        try:
            connection.sendall(header.encode() + context + payload)
            if reply := _receive_reply(connection, start_time, parent_pid):
                return reply
        except ConnectionError:
            pass  # The daemon has exited, so the next attempt starts another.
        finally:
            connection.close()
    raise OSError(f"its daemon exited without a reply; see {directory}/{LOG_NAME}")


def _connect() -> _socket.socket | None:
    connection = _socket.socket(_socket.AF_UNIX)
    try:
        connection.connect(SOCKET_NAME)
    except FileNotFoundError, ConnectionRefusedError:
        connection.close()
        return None
    return connection


def _start_daemon(installation: str) -> _socket.socket:
    """Return a connection that waits in the socket's backlog until the daemon has loaded."""
    if posix.stat("identity.json").st_uid != posix.geteuid():
        raise OSError("its directory belongs to another user")
    posix.umask(0o077)
    with open(LOCK_NAME, "ab") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        if connection := _connect():
            return connection
        _remove_socket()
        listener = _socket.socket(_socket.AF_UNIX)
        listener.bind(SOCKET_NAME)
        listener.listen(_socket.SOMAXCONN)
        connection = _socket.socket(_socket.AF_UNIX)
        connection.connect(SOCKET_NAME)
        inode = str(posix.stat(SOCKET_NAME).st_ino)
        argv = [sys.executable, "-EP", "-m", "vera_tools.hooks", installation, inode]
        with open(LOG_NAME, "wb") as log:
            subprocess.run(
                argv,
                stdin=listener.fileno(),
                stdout=log,
                stderr=log,
                env=_select_daemon_variables(),
                start_new_session=True,
            )
        listener.close()
        return connection


def is_network_variable(name: str) -> bool:
    """Return whether the variable affects how a relay is reached."""
    return name in ("SSL_CERT_FILE", "SSL_CERT_DIR") or name.lower().endswith("_proxy")


def _select_daemon_variables() -> dict[str, str]:
    # The daemon outlives this call, so it takes other variables from the call that they apply to.
    return {
        name: value
        for name, value in os.environ.items()
        if is_network_variable(name) or name in _INTERPRETER_VARIABLES
    }


def _remove_socket() -> None:
    if posix.access(SOCKET_NAME, posix.F_OK):
        posix.unlink(SOCKET_NAME)


def _receive_reply(connection: _socket.socket, start_time: float, parent_pid: int) -> Reply | None:
    received = b""
    is_waiting = False
    while True:
        line, newline, rest = received.partition(b"\n")
        if newline and line.startswith(b"wait "):
            remaining_seconds = start_time + float(line[5:]) + REPLY_SECONDS - time.monotonic()
            _signal.setitimer(_signal.ITIMER_REAL, max(remaining_seconds, 0.001))
            received, is_waiting = rest, True
            continue
        if newline:
            exit_code, stdout_size, stderr_size = map(int, line.split())
            if len(rest) == stdout_size + stderr_size:
                if is_waiting:
                    _acknowledge_reply(connection)
                return exit_code, rest[:stdout_size], rest[stdout_size:]
        if is_waiting:
            _wait_until_readable(connection, parent_pid)
        chunk = connection.recv(65536)
        if not chunk:
            return None
        received += chunk


def _acknowledge_reply(connection: _socket.socket) -> None:
    """Without this, the daemon makes an approval available again."""
    try:  # noqa: SIM105
        connection.send(b"A")
    except ConnectionError:
        pass  # The reply stands, even if the daemon has closed the connection.


def _wait_until_readable(connection: _socket.socket, parent_pid: int) -> None:
    """Raise `OSError` if the process that waits for this one has exited."""
    poller = select.poll()
    poller.register(connection.fileno(), select.POLLIN)
    poller.register(2, 0)  # It reports only that the reader has closed standard error.
    while True:
        events = dict(poller.poll(_PARENT_POLL_MS))
        if events.get(2, 0) & (select.POLLERR | select.POLLHUP) or posix.getppid() != parent_pid:
            raise OSError("its caller has exited")
        if connection.fileno() in events:
            return


def _raise_timeout(signal_number: int, frame: object) -> None:
    raise TimeoutError("it did not finish in time")


def run_hook(directory: str, client: str, event: str, *, reads_stdin: bool = True) -> Reply:
    """Like `request_reply` with the event from standard input, but with a timeout."""
    _signal.signal(_signal.SIGALRM, _raise_timeout)
    _signal.setitimer(_signal.ITIMER_REAL, REPLY_SECONDS)
    try:
        payload = sys.stdin.buffer.read() if reads_stdin else b""
        try:
            return request_reply(directory, client, event, payload)
        except TimeoutError:
            _remove_socket()  # The next call replaces the daemon.
            raise
    finally:
        _signal.setitimer(_signal.ITIMER_REAL, 0)


def main() -> None:
    try:
        exit_code, stdout, stderr = run_hook(*sys.argv[1:])
    except Exception as error:
        message = f"vera's hook for {sys.argv[1]} failed: {error}. Ask the user to run vera doctor."
        exit_code, stdout, stderr = 2, b"", message.encode(errors="replace") + b"\n"
    for stream, content in ((sys.stdout, stdout), (sys.stderr, stderr)):
        if content:
            stream.buffer.write(content)
            stream.flush()
    posix._exit(exit_code)  # The interpreter's shutdown would take longer than the decision.


if __name__ == "__main__":
    main()
