"""Injects faults into child processes, and generates load while the faults occur."""

import json
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from typing import NamedTuple

import pytest

from support.polling import wait_until

# Arguments for `inject_child_fault`. Each is Python source that a child runs at start-up.
FULL_DISK = """
import resource
resource.setrlimit(resource.RLIMIT_FSIZE, ({max_file_bytes}, {max_file_bytes}))
"""
# Every fsync fails while `trigger_path` exists.
FAILING_SYNC = """
import errno, os
def fsync(descriptor, real_fsync=os.fsync):
    if os.path.exists({trigger_path!r}):
        raise OSError(errno.EIO, os.strerror(errno.EIO))
    real_fsync(descriptor)
os.fsync = fsync
"""
# Drops all Linux capabilities, so that file modes also apply to root.
NO_CAPABILITIES = """
import ctypes
LINUX_CAPABILITY_VERSION_3 = 0x20080522
header = (ctypes.c_uint32 * 2)(LINUX_CAPABILITY_VERSION_3, 0)
empty_sets = (ctypes.c_uint32 * 6)()
ctypes.CDLL(None).capset(header, empty_sets)
"""
WRONG_CLOCK = """
import time
real_time_ns = time.time_ns
time.time_ns = lambda: real_time_ns() + {minutes} * 60 * 10**9
time.time = lambda: time.time_ns() / 10**9
"""

_POSTER_PROGRAM = """
import itertools, json, sys, time
from vera import Node
POST_INTERVAL_SECONDS = 0.005
directory, name, first_number = sys.argv[1:]
with Node(directory) as node:
    for number in itertools.count(int(first_number)):
        body = f"{name} {number}"
        result = node.post(body, idempotency_key=body)
        error_kind = result.sync.error.kind if result.sync.error else None
        print(json.dumps([result.id, result.published, error_kind]), flush=True)
        time.sleep(POST_INTERVAL_SECONDS)
"""
# Prints a line after its imports, so that SIGKILL interrupts the command and not the start-up.
_GATE_PROGRAM = """
import vera_tools.cli.commands.gate, vera_tools.gate.command
import vera.sync.change_listener, vera.sync.session
from vera_tools.cli.main import main
print(flush=True)
main()
"""


@contextmanager
def inject_child_fault(fault_source, directory):
    """Run `fault_source` in each Python process that starts within the block."""
    site_directory = directory / "site"
    site_directory.mkdir(exist_ok=True)
    (site_directory / "sitecustomize.py").write_text(fault_source)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(site_directory))
        # Under a file size limit, Python would write truncated bytecode files.
        patch.setenv("PYTHONDONTWRITEBYTECODE", "1")
        yield


@contextmanager
def make_read_only(directory):
    """A running relay may rename its temporary files, so a path that is gone is skipped."""
    original_modes = {}
    for path in (directory, *directory.rglob("*")):
        with suppress(FileNotFoundError):
            original_modes[path] = path.stat().st_mode
            path.chmod(original_modes[path] & ~0o222)
    try:
        yield
    finally:
        for path, mode in original_modes.items():
            with suppress(FileNotFoundError):
                path.chmod(mode)


def kill_process(process):
    """Send SIGKILL to `process`, and return whether it was still running."""
    process.kill()
    return process.wait() == -signal.SIGKILL


@contextmanager
def start_gated_command(*arguments):
    """Start `vera run` with `arguments`, and yield the process once its imports are complete."""
    command = [sys.executable, "-c", _GATE_PROGRAM, "run", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            yield process
        finally:
            process.kill()


class PostResult(NamedTuple):
    id: str
    is_published: bool
    error_kind: str | None


class PostingProcess:
    """A process that posts in an endless loop. After a restart, it retries the interrupted post."""

    def __init__(self, node, name):
        self.node = node
        self.name = name
        self._output_path = node.directory.with_name(f"{name}.out")
        self.start_process()

    def start_process(self):
        with open(self._output_path, "ab") as output_file:
            # SIGKILL may have left an incomplete last line.
            complete_bytes = self._output_path.read_bytes().rfind(b"\n") + 1
            output_file.truncate(complete_bytes)
            next_number = len(self.read_results())
            arguments = [self.node.directory, self.name, str(next_number)]
            command = [sys.executable, "-c", _POSTER_PROGRAM, *arguments]
            self.process = subprocess.Popen(command, stdout=output_file)

    def read_results(self):
        *complete_lines, _ = self._output_path.read_bytes().split(b"\n")
        return [PostResult(*json.loads(line)) for line in complete_lines]

    def wait_for_publication(self):
        previous_count = len(self.read_results())

        def has_published():
            assert self.process.poll() is None
            new_results = self.read_results()[previous_count:]
            return any(result.is_published for result in new_results)

        wait_until(has_published)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        kill_process(self.process)
