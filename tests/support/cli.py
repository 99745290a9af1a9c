"""Runs the installed programs, as a subprocess or inside the test process."""

import io
import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

lazy from vera_tools.cli.main import main

PROGRAM_DIRECTORY = Path(sys.executable).parent

_COMMAND_TIMEOUT_SECONDS = 100


def run_program(program, *arguments, code=0, **options):
    """Run `program`, assert that it exits with `code`, and return the completed process.

    `options` are passed to `subprocess.run`. `input` is bytes, and the output is decoded.
    """
    options.setdefault("input", b"")
    argv = [PROGRAM_DIRECTORY / program, *map(str, arguments)]
    process = subprocess.run(argv, capture_output=True, timeout=_COMMAND_TIMEOUT_SECONDS, **options)
    return _check_process(process, code)


def run_in_process(*arguments, code=0, input=b""):
    """Like `run_program` for `vera`, without the cost of starting Python.

    Do not use it for a command that runs a server, starts a process or needs a terminal.
    """
    argv = ["vera", *map(str, arguments)]
    stdout, stderr = io.BytesIO(), io.BytesIO()
    streams = {"stdin": io.BytesIO(input), "stdout": stdout, "stderr": stderr}
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", argv)
        for name, stream in streams.items():
            patch.setattr(sys, name, io.TextIOWrapper(stream, "utf-8", write_through=True))
        try:
            with pytest.raises(SystemExit) as exit_info:
                main()
        finally:
            signal.signal(signal.SIGTERM, sigterm_handler)
        process = subprocess.CompletedProcess(
            argv, exit_info.value.code, stdout.getvalue(), stderr.getvalue()
        )
    return _check_process(process, code)


def _check_process(process, expected_exit_code):
    process.stdout = process.stdout.decode()
    process.stderr = process.stderr.decode()
    assert "Traceback" not in process.stderr
    assert process.returncode == expected_exit_code, process.stdout + process.stderr
    return process


class Cli:
    """Runs `vera` on the node in `directory`. A call adds --json, and returns the parsed output."""

    def __init__(self, directory):
        self.directory = directory

    def __call__(self, *arguments, **options):
        return json.loads(self.run_text(*arguments, "--json", **options).stdout)

    def run_text(self, *arguments, **options):
        return run_program("vera", "--dir", self.directory, *arguments, **options)

    @property
    def key(self):
        return self("id")["agentId"]


class InProcessCli(Cli):
    def run_text(self, *arguments, **options):
        return run_in_process("--dir", self.directory, *arguments, **options)
