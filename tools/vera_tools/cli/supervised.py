"""Runs a `vera` command until standard input closes, so that it never outlives its supervisor."""

import os
import signal
import threading

from vera import limits
from vera_tools.cli.main import main


def terminate_at_end_of_input() -> None:
    os.read(0, 1)
    # SIGALRM has no handler, so it ends a shutdown that hangs.
    signal.alarm(limits.MAX_SERVICE_STOP_SECONDS)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    threading.Thread(target=terminate_at_end_of_input, daemon=True).start()
    main()
