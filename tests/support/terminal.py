"""Runs `vera` on a pseudo-terminal."""

import codecs
import os
import re
import select
import subprocess

import pytest

from support.cli import PROGRAM_DIRECTORY

pty = pytest.importorskip("pty")

_OUTPUT_TIMEOUT_SECONDS = 30
_READ_SIZE_BYTES = 65536


class Terminal:
    def __init__(self, *arguments):
        self._controller_fd, terminal_fd = pty.openpty()
        self.process = subprocess.Popen(
            [PROGRAM_DIRECTORY / "vera", *map(str, arguments)],
            stdin=terminal_fd,
            stdout=terminal_fd,
            stderr=terminal_fd,
            start_new_session=True,
        )
        os.close(terminal_fd)
        self.output = ""
        # A read can end inside a multibyte character.
        self._decoder = codecs.getincrementaldecoder("utf-8")()

    def __enter__(self):
        return self

    def __exit__(self, *exception_info):
        self.process.terminate()
        self.process.wait()
        os.close(self._controller_fd)

    def expect_output(self, pattern):
        """Read until `output` matches the regular expression `pattern`, and return the match."""
        while True:
            match = re.search(pattern, self.output)
            if match:
                return match
            readable, _, _ = select.select([self._controller_fd], [], [], _OUTPUT_TIMEOUT_SECONDS)
            assert readable, self.output
            self.output += self._decoder.decode(os.read(self._controller_fd, _READ_SIZE_BYTES))

    def type_line(self, line):
        os.write(self._controller_fd, line.encode() + b"\n")
