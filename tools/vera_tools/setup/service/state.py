"""The files through which commands configure, observe and stop the service's supervisor."""

import errno
import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path

from vera.errors import StoreError
from vera.system import files
from vera.wire.canonical import Json, encode_indented

RELAY_WORKER = "relay"
NOTICE_WORKER = "notices"
_FORMAT_VERSION = 1


@dataclass(frozen=True)
class ServiceSettings:
    port: int | None  # None if the service runs no relay, and only sends notices.
    relay_options: tuple[str, ...] = ()  # Further arguments of `vera relay`.


@dataclass
class WorkerStatus:
    pid: int | None = None
    restart_count: int = 0
    result: dict[str, Json] | None = None  # What the worker printed at startup, while it runs.
    error: dict[str, Json] | None = None  # Why it last exited, until it has started again.


@dataclass
class SupervisorStatus:
    pid: int
    workers: dict[str, WorkerStatus] = field(default_factory=dict)


class ServiceFiles:
    """The supervisor keeps the FIFO `control` open for reading, and exits when a byte arrives.

    Commands use that FIFO and never a stored pid, which may belong to another process by now.
    """

    def __init__(self, node_directory: Path) -> None:
        self.node_path = node_directory
        self.directory = node_directory / "vera-service"
        self.settings_path = self.directory / "settings.json"
        self.log_path = self.directory / "service.log"
        self.control_path = self.directory / "control"
        self.process_lock_path = self.directory / "process.lock"
        self.command_lock_path = self.directory / "command.lock"
        self._status_path = self.directory / "status.json"

    def read_settings(self) -> ServiceSettings | None:
        """Return None if the service has never been started."""
        try:
            fields = json.loads(files.decode_text(self.settings_path.read_bytes()))
            files.require_format(self.settings_path, fields["v"], _FORMAT_VERSION)
            port = None if fields["port"] is None else int(fields["port"])
            return ServiceSettings(port, tuple(map(str, fields["relay_options"])))
        except FileNotFoundError:
            return None
        except ValueError, KeyError, TypeError:
            raise StoreError(
                f"{self.settings_path} does not contain valid service settings",
                "delete it, and run `vera service start`",
            ) from None

    def write_settings(self, settings: ServiceSettings) -> None:
        document = {"v": _FORMAT_VERSION, **asdict(settings)}
        files.replace_file(self.settings_path, encode_indented(document))

    def read_status(self) -> SupervisorStatus | None:
        """Return None unless a supervisor is running."""
        if not self.is_running():
            return None
        fields = json.loads(self._status_path.read_bytes())
        workers = {name: WorkerStatus(**item) for name, item in fields["workers"].items()}
        return SupervisorStatus(fields["pid"], workers)

    def write_status(self, status: SupervisorStatus) -> None:
        files.replace_file(self._status_path, encode_indented(asdict(status)))

    def is_running(self) -> bool:
        return self._write_control(b"")

    def request_stop(self) -> bool:
        """Return whether a supervisor was running."""
        return self._write_control(b"\n")

    def _write_control(self, content: bytes) -> bool:
        # A backup tool may have restored the FIFO as a regular file.
        if not self.control_path.is_fifo():
            return False
        try:
            descriptor = os.open(self.control_path, os.O_WRONLY | os.O_NONBLOCK)
            try:
                os.write(descriptor, content)
            finally:
                os.close(descriptor)
        except OSError as error:
            if error.errno in (errno.ENXIO, errno.EPIPE, errno.ENOENT):  # There is no reader.
                return False
            raise
        return True
