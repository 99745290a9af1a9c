"""Starts, stops and inspects the service."""

import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from vera import Node, limits
from vera.directory.identity import Identity
from vera.directory.paths import has_identity
from vera.errors import InputError, Refused, VeraError
from vera.sync.relay_registry import Relay
from vera.system import files
from vera.wire.canonical import Json
from vera_tools.notifications.settings import has_notice_targets
from vera_tools.setup.service.autostart import list_init_systems
from vera_tools.setup.service.state import (
    NOTICE_WORKER,
    RELAY_WORKER,
    ServiceFiles,
    ServiceSettings,
    WorkerStatus,
)

# Ports below the ephemeral range, so that no outgoing connection takes one after a reboot.
DEFAULT_PORTS = range(8787, 8887)
_POLL_SECONDS = 0.02

type WarningCallback = Callable[[str, str | None], None]


@dataclass(frozen=True)
class ServiceStatus:
    supervisor_pid: int | None
    relay: WorkerStatus
    autostart: str | None  # The init system that starts the service at login.
    log_path: Path
    has_relay: bool = True  # False if the service only sends notices.
    notices: WorkerStatus | None = None

    @property
    def main_worker(self) -> WorkerStatus:
        return self.relay if self.has_relay else self.notices or WorkerStatus()

    @property
    def is_sending_notices(self) -> bool:
        return self.notices is not None and self.notices.result is not None

    @property
    def url(self) -> str | None:
        return self.relay.result["url"] if self.relay.result else None

    @property
    def is_running(self) -> bool:
        """Whether the service's relay is listening or, without one, its notices are sent."""
        return self.main_worker.result is not None

    @property
    def summary(self) -> str:
        if self.is_running:
            return f"running at {self.url}" if self.has_relay else "running, to send notices"
        if self.supervisor_pid is None:
            return "stopped"
        error = self.main_worker.error
        return f"restarting: {error['message']}" if error else "starting"

    def to_json(self) -> dict[str, Json]:
        return {
            "running": self.is_running,
            "url": self.url,
            "pid": self.supervisor_pid,
            "relay_pid": self.relay.pid,
            "restarts": self.relay.restart_count,
            "last_error": self.relay.error["message"] if self.relay.error else None,
            "notices": self.is_sending_notices,
            "autostart": self.autostart,
            "log": str(self.log_path),
        }


def get_service_status(directory: Path) -> ServiceStatus:
    service_files = ServiceFiles(directory)
    status = service_files.read_status()
    installed = [item.name for item in list_init_systems(directory) if item.unit_path.exists()]
    workers = status.workers if status else {}
    return ServiceStatus(
        supervisor_pid=status.pid if status else None,
        relay=workers.get(RELAY_WORKER, WorkerStatus()),
        autostart=installed[0] if installed else None,
        log_path=service_files.log_path,
        has_relay=status is None or RELAY_WORKER in workers,
        notices=workers.get(NOTICE_WORKER),
    )


def find_own_relay(node: Node) -> Relay | None:
    """Return the joined relay whose key and log are in the directory of `node`."""
    relay_directory = node.directory / "relay"
    if not has_identity(relay_directory):
        return None
    return node.relays.find_by_key(Identity(relay_directory).key)


def select_port(requested_port: int | None) -> int:
    """Return `requested_port` if it is free, any free port for 0, or a free default for None."""
    candidates = DEFAULT_PORTS if requested_port is None else [requested_port]
    cause = None
    for port in candidates:
        try:
            with socket.create_server(("127.0.0.1", port)) as listener:
                return int(listener.getsockname()[1])
        except OSError as error:
            cause = os.strerror(error.errno or 0)
    message = f"cannot listen on 127.0.0.1:{candidates[0]}: {cause}"
    raise InputError(message, "choose another --port", kind="cannot_listen")


def start_service(
    node: Node,
    *,
    port: int | None = None,
    relay_options: Sequence[str] | None = None,
    warn: WarningCallback,
) -> ServiceStatus:
    """Return once the relay listens. A service that runs with these settings is left unchanged.

    If `port` or `relay_options` is None, its stored value is used. If the relay does not start,
    the previous settings are kept, and so is a service that was running with them.
    """
    if sys.platform == "win32":
        raise Refused("the service does not run on Windows", "run `vera relay` in a terminal")
    own_relay = find_own_relay(node)
    joined_relays = node.relays.list_relays()
    is_relay_remote = own_relay is None and bool(joined_relays)
    is_relay_requested = port is not None or bool(relay_options)
    if is_relay_remote and (is_relay_requested or not has_notice_targets(node.directory)):
        message = f"this directory uses the relay {joined_relays[0].url}, and has none of its own"
        raise Refused(
            message,
            "it needs no service, except to send notices: see `vera notify add --help`",
            kind="already_joined",
        )
    service_files = ServiceFiles(node.directory)
    files.make_directory(service_files.directory)
    with files.acquire_file_lock(service_files.command_lock_path):
        stored_settings = service_files.read_settings()
        settings = ServiceSettings(port=None)
        if not is_relay_remote:
            settings = _merge_settings(stored_settings, own_relay, port, relay_options)
        status = get_service_status(node.directory)
        if status.is_running and settings == stored_settings and _is_unit_current(node.directory):
            return status
        try:
            return _restart_supervisor(service_files, settings, warn)
        except VeraError:
            _stop_supervisor(service_files)
            if stored_settings is None:
                service_files.settings_path.unlink()
                raise
            service_files.write_settings(stored_settings)
            if status.supervisor_pid is not None:
                _launch_supervisor(service_files, warn)
            raise


def stop_service(directory: Path) -> bool:
    """Stop the service, also for later logins. Return whether it was running."""
    service_files = ServiceFiles(directory)
    if not service_files.directory.exists():
        return _stop_supervisor(service_files)
    with files.acquire_file_lock(service_files.command_lock_path):
        return _stop_supervisor(service_files)


def _merge_settings(
    stored_settings: ServiceSettings | None,
    own_relay: Relay | None,
    port: int | None,
    relay_options: Sequence[str] | None,
) -> ServiceSettings:
    current_port = urlsplit(own_relay.url).port if own_relay else None
    if stored_settings:
        current_port = stored_settings.port
        if relay_options is None:
            relay_options = stored_settings.relay_options
    if current_port is None or port not in (None, 0, current_port):
        current_port = select_port(port)
    return ServiceSettings(current_port, tuple(relay_options or ()))


def _build_supervisor_command(directory: Path) -> list[str]:
    # -P keeps the working directory, which an agent may write to, out of `sys.path`.
    return [sys.executable, "-P", "-m", "vera_tools.setup.service.supervisor", str(directory)]


def _is_unit_current(directory: Path) -> bool:
    """Return False if an installed unit runs another installation of vera."""
    argv = _build_supervisor_command(directory)
    installed = [item for item in list_init_systems(directory) if item.unit_path.exists()]
    return all(init_system.has_unit(argv) for init_system in installed)


def _restart_supervisor(
    service_files: ServiceFiles, settings: ServiceSettings, warn: WarningCallback
) -> ServiceStatus:
    _stop_supervisor(service_files)
    service_files.write_settings(settings)
    _launch_supervisor(service_files, warn)
    deadline = time.monotonic() + limits.MAX_SERVICE_START_SECONDS
    while time.monotonic() < deadline:
        status = get_service_status(service_files.node_path)
        if status.is_running:
            return status
        if error := status.main_worker.error:
            hint = error.get("hint") or f"see {status.log_path}"
            if error.get("kind") == "cannot_listen":
                hint = "end the program that uses the port, or choose another --port"
            error_class = InputError if error.get("kind") in ("cannot_listen", "usage") else Refused
            subject = "relay" if status.has_relay else "service"
            message = f"the {subject} did not start: {error['message']}"
            raise error_class(message, hint, kind=error.get("kind"))
        time.sleep(_POLL_SECONDS)
    message = f"the relay did not start within {limits.MAX_SERVICE_START_SECONDS} s"
    raise VeraError(message, f"see {service_files.log_path}", kind="timeout")


def _launch_supervisor(service_files: ServiceFiles, warn: WarningCallback) -> None:
    argv = _build_supervisor_command(service_files.node_path)
    for init_system in list_init_systems(service_files.node_path):
        if init_system.is_available():
            try:
                init_system.install_unit(argv)
                return
            except VeraError as error:
                warn(f"the service will not start at login: {error.message}", None)
    process = subprocess.Popen(
        argv,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd="/",
        start_new_session=True,
    )
    # A caller that outlives the supervisor must reap it.
    threading.Thread(target=process.wait, daemon=True).start()


def _stop_supervisor(service_files: ServiceFiles) -> bool:
    was_running = service_files.request_stop()
    for init_system in list_init_systems(service_files.node_path):
        init_system.remove_unit()
    timeout_seconds = 2 * limits.MAX_SERVICE_STOP_SECONDS
    deadline = time.monotonic() + timeout_seconds
    while service_files.request_stop():
        if time.monotonic() > deadline:
            message = f"the service did not stop within {timeout_seconds} s"
            raise VeraError(message, "`vera service status` shows its process", kind="timeout")
        time.sleep(_POLL_SECONDS)
    return was_running
