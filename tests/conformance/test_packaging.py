"""The package imports without POSIX modules, and its wheel is complete."""

import os
import re
import subprocess
import sys

import pytest

from support.paths import REPOSITORY_DIRECTORY

POSIX_IMPORT_PATTERN = re.compile(
    r"(?m)^(import|from) (fcntl|resource|termios|pwd|grp|tty|pty|uvloop)\b"
)


def test_no_module_needs_posix_to_be_imported():
    for directory in ("node", "relay", "tools/vera_tools", "tools/vera_recount"):
        for path in (REPOSITORY_DIRECTORY / directory).rglob("*.py"):
            assert not POSIX_IMPORT_PATTERN.search(path.read_text()), path


@pytest.mark.slow
def test_wheel_from_git_runs_outside_the_checkout(tmp_path):
    """pip builds the wheel from the last commit. Dependencies come from the test environment."""
    site_directory = tmp_path / "site"
    pip_command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
    source_url = f"git+{REPOSITORY_DIRECTORY.as_uri()}"
    subprocess.run([*pip_command, "--target", site_directory, source_url], check=True)
    environment = os.environ | {"PYTHONPATH": str(site_directory)}
    module_path = subprocess.check_output(
        [sys.executable, "-c", "import vera; print(vera.__file__)"], env=environment, text=True
    )
    assert module_path.startswith(str(site_directory))
    for name in ("console/templates/base.html", "console/static/console.js", "scenarios/builtin"):
        assert (site_directory / "vera_tools" / name).exists()
    demo_command = [site_directory / "bin" / "vera", "demo", "--json"]
    subprocess.run(demo_command, env=environment, cwd=tmp_path, check=True)
