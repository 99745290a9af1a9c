"""The service's main process. It runs each worker as a child, and restarts one that exits."""

import asyncio
import json
import logging
import os
import signal
import sys
import time
from contextlib import suppress
from logging.handlers import RotatingFileHandler
from pathlib import Path
lazy import fcntl

from vera import limits
from vera.system.backoff import Backoff
from vera.wire.canonical import Json
from vera_tools.notifications.settings import has_notice_targets
from vera_tools.setup.service.state import (
    NOTICE_WORKER,
    RELAY_WORKER,
    ServiceFiles,
    ServiceSettings,
    SupervisorStatus,
    WorkerStatus,
)

_LOCK_POLL_SECONDS = 0.02
_DIRECTORY_POLL_SECONDS = 5
_LOG_READ_BYTES = 16 * limits.KIB

logger = logging.getLogger("vera.service")


def build_worker_commands(directory: Path, settings: ServiceSettings) -> dict[str, list[str]]:
    """Return the arguments of `vera` for each worker, by name.

    A worker prints one JSON object when it has started or failed to, and needs no passphrase.
    """
    common_options = ["--json", "--dir", str(directory)]
    commands = {}
    if settings.port is not None:
        relay_options = [*settings.relay_options, "--port", str(settings.port)]
        commands[RELAY_WORKER] = ["relay", *relay_options, *common_options]
    if has_notice_targets(directory):
        commands[NOTICE_WORKER] = ["notify", "run", *common_options]
    return commands


class Supervisor:
    def __init__(self, service_files: ServiceFiles, lock_descriptor: int) -> None:
        self._files = service_files
        self._lock_descriptor = lock_descriptor
        self._status = SupervisorStatus(os.getpid())
        self._stop_event = asyncio.Event()

    async def run_workers(self, settings: ServiceSettings) -> None:
        """Return after a stop request, or once the service's directory has been deleted."""
        commands = build_worker_commands(self._files.node_path, settings)
        self._status.workers = {name: WorkerStatus() for name in commands}
        self._files.write_status(self._status)
        self._listen_for_stop()
        async with asyncio.TaskGroup() as group:
            for name, arguments in commands.items():
                group.create_task(self._supervise_worker(name, arguments))
            while await self._sleep_unless_stopped(_DIRECTORY_POLL_SECONDS):
                # The first notice target needs no restart of the relay.
                commands = build_worker_commands(self._files.node_path, settings)
                for name in commands.keys() - self._status.workers.keys():
                    self._status.workers[name] = WorkerStatus()
                    group.create_task(self._supervise_worker(name, commands[name]))

    def _listen_for_stop(self) -> None:
        loop = asyncio.get_running_loop()
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(signal_number, self._stop_event.set)
        self._files.control_path.unlink(missing_ok=True)
        os.mkfifo(self._files.control_path, 0o600)
        # With O_RDWR, the FIFO does not report end-of-file when a command closes it.
        descriptor = os.open(self._files.control_path, os.O_RDWR | os.O_NONBLOCK)

        def handle_request() -> None:
            loop.remove_reader(descriptor)
            self._stop_event.set()

        loop.add_reader(descriptor, handle_request)

    async def _sleep_unless_stopped(self, seconds: float) -> bool:
        """Return whether the service should continue."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._stop_event.wait(), seconds)
        # A restarted worker would create a deleted directory again, with new keys.
        if not self._owns_directory():
            self._stop_event.set()
        return not self._stop_event.is_set()

    def _owns_directory(self) -> bool:
        try:
            path_status = self._files.process_lock_path.stat()
        except FileNotFoundError:
            return False
        return os.path.samestat(path_status, os.fstat(self._lock_descriptor))

    async def _supervise_worker(self, name: str, arguments: list[str]) -> None:
        status = self._status.workers[name]
        backoff = Backoff(limits.MIN_SERVICE_RESTART_SECONDS, limits.MAX_SERVICE_RESTART_SECONDS)
        while True:
            start_time = time.monotonic()
            error = await self._run_worker(name, arguments)
            if self._stop_event.is_set():
                return
            if time.monotonic() - start_time > limits.MAX_SERVICE_RESTART_SECONDS:
                backoff.reset_delay()
            delay_seconds = backoff.get_next_delay()
            logger.warning("%s: %s; restarting in %g s", name, error["message"], delay_seconds)
            status.pid, status.result, status.error = None, None, error
            self._save_status()
            if not await self._sleep_unless_stopped(delay_seconds):
                return
            status.restart_count += 1

    async def _run_worker(self, name: str, arguments: list[str]) -> dict[str, Json]:
        """Run the worker until it exits, and return the cause in the format of an error's JSON."""
        try:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "vera_tools.cli.supervised", *arguments),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.PIPE,
                # If this process is killed, its successor waits until the workers have exited.
                pass_fds=[self._lock_descriptor],
                # A shell's token or database must not make this start differ from one at login.
                env={key: text for key, text in os.environ.items() if not key.startswith("VERA_")},
            )
        except OSError as error:
            return {"message": f"cannot run {sys.executable}: {error.strerror}"}
        assert process.stdout is not None and process.stderr is not None
        stop_task = asyncio.create_task(self._stop_worker_on_request(process))
        log_task = asyncio.create_task(_copy_to_log(name, process.stderr))
        result = await _read_json_object(process.stdout)
        if result.get("ok"):
            logger.info("%s: started as process %d", name, process.pid)
            status = self._status.workers[name]
            status.pid, status.result, status.error = process.pid, result, None
            self._save_status()
        await _copy_to_log(name, process.stdout)
        await log_task
        exit_code = await process.wait()
        stop_task.cancel()
        cause = f"was ended by signal {-exit_code}" if exit_code < 0 else f"exited with {exit_code}"
        return result.get("error") or {"message": f"the process {cause}"}

    async def _stop_worker_on_request(self, process: asyncio.subprocess.Process) -> None:
        await self._stop_event.wait()
        assert process.stdin is not None
        process.stdin.close()
        await asyncio.sleep(limits.MAX_SERVICE_STOP_SECONDS)
        with suppress(ProcessLookupError):
            process.kill()

    def _save_status(self) -> None:
        try:
            self._files.write_status(self._status)
        except OSError as error:  # A full disk must not stop the supervision.
            logger.warning("cannot write the status: %s", error)


async def _read_json_object(stream: asyncio.StreamReader) -> dict[str, Json]:
    """Read one indented JSON object. Return an empty object if `stream` has none."""
    try:
        return dict(json.loads(await stream.readuntil(b"\n}\n")))
    except ValueError, asyncio.IncompleteReadError, asyncio.LimitOverrunError:
        return {}


async def _copy_to_log(name: str, stream: asyncio.StreamReader) -> None:
    while content := await stream.read(_LOG_READ_BYTES):
        for line in content.decode(errors="replace").splitlines():
            logger.info("%s: %s", name, line)


def _acquire_process_lock(service_files: ServiceFiles) -> int | None:
    """Return the lock's descriptor, or None if another supervisor is running."""
    descriptor = os.open(service_files.process_lock_path, os.O_RDWR | os.O_CREAT, 0o600)
    while not service_files.is_running():
        with suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return descriptor
        time.sleep(_LOCK_POLL_SECONDS)
    return None


def create_log_handler(path: Path) -> logging.Handler:
    max_bytes = limits.MAX_SERVICE_LOG_BYTES
    return RotatingFileHandler(path, maxBytes=max_bytes, backupCount=1, encoding="utf-8")


def run_supervisor(directory: Path) -> None:
    """Return normally, so that an init system does not restart it, if there is nothing to run."""
    os.umask(0o077)
    service_files = ServiceFiles(directory)
    settings = service_files.read_settings()
    if settings is None:
        return
    lock_descriptor = _acquire_process_lock(service_files)
    if lock_descriptor is None:
        return
    handler = create_log_handler(service_files.log_path)
    logging.basicConfig(format="%(asctime)s %(message)s", level=logging.INFO, handlers=[handler])
    supervisor = Supervisor(service_files, lock_descriptor)
    try:
        asyncio.run(supervisor.run_workers(settings))
    except Exception:
        logger.exception("the supervisor failed")
        raise
    logger.info("stopped")


if __name__ == "__main__":
    run_supervisor(Path(sys.argv[1]))
