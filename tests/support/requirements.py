"""Handles tests that need a program or data which may not be installed."""

import shutil

import pytest

# `conftest.py` sets this from the option `--require-dependencies`.
is_skipping_allowed = True


def require_dependency(is_available, name):
    if is_available:
        return
    if is_skipping_allowed:
        pytest.skip(f"{name} is not installed")
    pytest.fail(f"{name} is missing, and --require-dependencies is set")


def require_pgbouncer():
    """Return the program's path. Debian installs it outside an ordinary user's `PATH`."""
    path = shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")
    require_dependency(path, "PgBouncer")
    return path
