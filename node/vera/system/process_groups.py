"""Ends a command together with the processes that it started."""

import os
import signal
import sys
from contextlib import suppress


def kill_process_group(pid: int) -> None:
    """`pid` must have been started with `start_new_session`. On Windows, only it is killed."""
    with suppress(OSError):  # It has exited.
        if sys.platform == "win32":
            os.kill(pid, signal.SIGTERM)
        else:
            os.killpg(pid, signal.SIGKILL)
