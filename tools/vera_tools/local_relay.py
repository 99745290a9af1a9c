"""A real relay process on a free loopback port, for the demo, the benchmarks and the tests."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import IO, NoReturn, Self
from urllib.parse import urlsplit

from vera.errors import VeraError
from vera.wire.canonical import Json

_STOP_TIMEOUT_SECONDS = 20


class LocalRelay:
    """Starts `vera relay` in `directory` with the command-line `options`.

    With `quiet`, the standard error of the process is shown only if it fails to start.
    """

    command = "relay"  # a subclass can run `vera witness` instead
    url: str
    key: str

    def __init__(self, directory: Path, *options: str, quiet: bool = False) -> None:
        self.directory = directory
        self.options = options
        self.port = 0
        store_directory = directory / "relay"
        if "--database" in options:
            store_directory /= "replica-1"
        self.log = store_directory / "log.jsonl"
        self._quiet = quiet
        self.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.stop()

    def start(self) -> None:
        """Start the process and wait until it listens. After `stop`, it reuses the same port."""
        argv = [sys.executable, "-m", "vera_tools", self.command, "--json"]
        argv += ["--dir", str(self.directory), "--port", str(self.port), *self.options]
        with tempfile.TemporaryFile() as stderr_file:
            self.process = subprocess.Popen(
                argv,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=stderr_file if self._quiet else None,
            )
            assert self.process.stdout is not None
            with self.process.stdout as stdout:
                result = _read_json_object(stdout)
            if not result.get("ok"):
                self._raise_startup_error(result.get("error", {}), stderr_file)
        self.url = result["url"]
        self.key = result["key"]
        self.port = urlsplit(self.url).port or 0

    def stop(self) -> int:
        """Terminate the process, and return its exit code."""
        self.process.terminate()
        try:
            return self.process.wait(_STOP_TIMEOUT_SECONDS)
        finally:
            self.process.kill()

    def _raise_startup_error(self, error: dict[str, Json], stderr_file: IO[bytes]) -> NoReturn:
        exit_code = self.process.wait()
        stderr_file.seek(0)
        sys.stderr.write(stderr_file.read().decode(errors="replace"))
        cause = error.get("message", f"it exited with code {exit_code}; its error is above")
        message = f"the {self.command} did not start: {cause}"
        raise VeraError(message, error.get("hint"), kind=error.get("kind"))


def _read_json_object(stream: Iterable[bytes]) -> Json:
    """Read one indented JSON object without waiting for the end of `stream`.

    Returns an empty object if `stream` ends first.
    """
    lines = []
    for line in stream:
        lines.append(line)
        if line.rstrip() == b"}":
            return json.loads(b"".join(lines))
    return {}
