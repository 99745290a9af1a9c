"""Registers the service with systemd or launchd, so that it starts at each login."""

import os
import shutil
import subprocess
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
lazy import plistlib
lazy import pwd

import platformdirs

from vera import limits
from vera.errors import VeraError
from vera.system import files

_UNIT_NAME = "vera.service"
_TEMPORARY_DIRECTORIES = ("/tmp", "/var/tmp")


class InitSystem(ABC):
    name: str
    program: str

    @property
    @abstractmethod
    def unit_path(self) -> Path: ...

    @abstractmethod
    def format_unit(self, argv: Sequence[str]) -> bytes:
        """Return a unit that runs `argv` at login, and again whenever it fails."""

    @abstractmethod
    def _query_manager(self) -> None: ...

    @abstractmethod
    def _start_unit(self) -> None: ...

    @abstractmethod
    def _stop_unit(self) -> None: ...

    def is_available(self) -> bool:
        """Return whether this user's manager responds. Containers often have only the program."""
        if shutil.which(self.program) is None:
            return False
        try:
            self._query_manager()
        except VeraError:
            return False
        return True

    def has_unit(self, argv: Sequence[str]) -> bool:
        return self.unit_path.is_file() and self.unit_path.read_bytes() == self.format_unit(argv)

    def install_unit(self, argv: Sequence[str]) -> None:
        """Write and start the unit. Raises `VeraError`, and leaves no unit, if that fails."""
        try:
            self.unit_path.parent.mkdir(parents=True, exist_ok=True)
            files.replace_file(self.unit_path, self.format_unit(argv))
        except OSError as error:
            raise VeraError(f"cannot write {self.unit_path}: {error.strerror}") from None
        try:
            self._start_unit()
        except VeraError:
            self.remove_unit()
            raise

    def remove_unit(self) -> None:
        if self.unit_path.exists():
            with suppress(VeraError):  # The unit may not be loaded.
                self._stop_unit()
            self.unit_path.unlink()

    def _run_program(self, *arguments: str) -> None:
        argv = [self.program, *arguments]
        try:
            process = subprocess.run(
                argv,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=limits.MAX_SERVICE_START_SECONDS,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise VeraError(f"cannot run `{' '.join(argv)}`: {error}") from None
        if process.returncode:
            detail = os.fsdecode(process.stderr).partition("\n")[0]
            raise VeraError(f"`{' '.join(argv)}` exited with {process.returncode}: {detail}")


class Systemd(InitSystem):
    name = "systemd"
    program = "systemctl"

    @property
    def unit_path(self) -> Path:
        return platformdirs.user_config_path() / "systemd" / "user" / _UNIT_NAME

    def format_unit(self, argv: Sequence[str]) -> bytes:
        lines = [
            "# Written by `vera service start`, and deleted by `vera service stop`.",
            "[Unit]",
            "Description=vera relay",
            "[Service]",
            # The prefix `:` disables the expansion of environment variables.
            f"ExecStart=:{' '.join(map(_quote_systemd_argument, argv))}",
            "Restart=on-failure",
            "RestartSec=5",
            "KillMode=mixed",
            "[Install]",
            "WantedBy=default.target",
        ]
        return os.fsencode("\n".join(lines) + "\n")

    def _query_manager(self) -> None:
        self._run_program("--user", "show-environment")

    def _start_unit(self) -> None:
        self._run_program("--user", "daemon-reload")
        self._run_program("--user", "enable", "--now", _UNIT_NAME)

    def _stop_unit(self) -> None:
        self._run_program("--user", "disable", "--now", _UNIT_NAME)


class Launchd(InitSystem):
    name = "launchd"
    program = "launchctl"

    @property
    def unit_path(self) -> Path:
        return Path.home() / "Library" / "LaunchAgents" / f"{_UNIT_NAME}.plist"

    def format_unit(self, argv: Sequence[str]) -> bytes:
        properties = {
            "Label": _UNIT_NAME,
            "ProgramArguments": list(argv),
            "RunAtLoad": True,
            "KeepAlive": {"SuccessfulExit": False},
        }
        return plistlib.dumps(properties)

    def _query_manager(self) -> None:
        self._run_program("print", f"gui/{os.getuid()}")

    def _start_unit(self) -> None:
        self._run_program("bootstrap", f"gui/{os.getuid()}", str(self.unit_path))

    def _stop_unit(self) -> None:
        self._run_program("bootout", f"gui/{os.getuid()}/{_UNIT_NAME}")


def list_init_systems(node_directory: Path) -> list[InitSystem]:
    """Return the init systems that may have a unit for `node_directory`, available or not.

    Only the user's default directory gets a unit. Any other is likely to be deleted without
    `vera service stop`, which would leave its unit behind.
    """
    directory = node_directory.resolve()
    is_default = directory == platformdirs.user_data_path("vera", appauthor=False).resolve()
    if is_default and not _is_temporary(directory) and _is_account_home(Path.home()):
        return [Systemd(), Launchd()]
    return []


def _is_temporary(directory: Path) -> bool:
    parents = (tempfile.gettempdir(), *_TEMPORARY_DIRECTORIES)
    return any(directory.is_relative_to(Path(parent).resolve()) for parent in parents)


def _is_account_home(home: Path) -> bool:
    """The user's manager ignores a changed `HOME`, and would control the real home's unit."""
    try:
        return home.resolve() == Path(pwd.getpwuid(os.getuid()).pw_dir).resolve()
    except KeyError:
        return False


def _quote_systemd_argument(argument: str) -> str:
    escapes = {"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r", "%": "%%"}
    return f'"{argument.translate(str.maketrans(escapes))}"'
