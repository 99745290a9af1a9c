"""Run vera from a checkout with only Python installed. The first run sets up `.venv`.

python3 dev.py test [PYTEST ARGUMENTS]     the tests
python3 dev.py coverage                    all tests, with line coverage
python3 dev.py lint                        ruff, mypy and the import rules
python3 dev.py bench [--help]              the benchmarks
python3 dev.py demo                        or any other vera command
"""

import hashlib
import os
import platform
import subprocess
import sys
import venv
from pathlib import Path

REPOSITORY_DIRECTORY = Path(__file__).resolve().parent
VENV_DIRECTORY = REPOSITORY_DIRECTORY / ".venv"
PROGRAM_DIRECTORY = VENV_DIRECTORY / ("Scripts" if os.name == "nt" else "bin")
EXTRAS_BY_TASK = {"test": "test", "coverage": "test", "lint": "lint", "bench": "bench"}
PYTEST_COMMAND = ["pytest", "-q", "-n", "auto"]
LINTERS = (["ruff", "check"], ["ruff", "format", "--check"], ["mypy"], ["lint-imports"])


def install_checkout(extra: str) -> None:
    """Install the checkout with `extra`, unless that was done with the same pyproject.toml."""
    marker_path = VENV_DIRECTORY / f"installed-{extra or 'base'}"
    expected_digest = hashlib.sha256(
        bytes(REPOSITORY_DIRECTORY)
        + sys.version.encode()
        + (REPOSITORY_DIRECTORY / "pyproject.toml").read_bytes()
    ).hexdigest()
    if marker_path.exists() and marker_path.read_text() == expected_digest:
        return
    print(f"Setting up {VENV_DIRECTORY} ...", file=sys.stderr)
    config_path = VENV_DIRECTORY / "pyvenv.cfg"
    version_line = f"version = {platform.python_version()}\n"
    if not config_path.exists() or version_line not in config_path.read_text():
        venv.create(VENV_DIRECTORY, clear=True, symlinks=os.name != "nt", with_pip=True)
    target = f".[{extra}]" if extra else "."
    pip = ["python", "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    if run_tool([*pip, "--editable", target], REPOSITORY_DIRECTORY):
        sys.exit("The installation failed; pip's message is above.")
    marker_path.write_text(expected_digest)


def run_tool(command: list[str], directory: Path | None = None) -> int:
    # The tests start a thousand processes, each of which would otherwise compile the source again.
    environment = dict(os.environ)
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    try:
        return subprocess.call(
            [PROGRAM_DIRECTORY / command[0], *command[1:]], cwd=directory, env=environment
        )
    except KeyboardInterrupt:
        return 130


def measure_coverage(pytest_arguments: list[str]) -> int:
    test_command = ["coverage", "run", "-m", *PYTEST_COMMAND, "-m", "", *pytest_arguments]
    exit_code = run_tool(test_command, REPOSITORY_DIRECTORY)
    run_tool(["coverage", "combine", "--quiet"], REPOSITORY_DIRECTORY)
    run_tool(["coverage", "report"], REPOSITORY_DIRECTORY)
    return exit_code


def main(arguments: list[str]) -> int:
    if sys.version_info < (3, 15):  # noqa: UP036 (an older Python may run this file)
        sys.exit("vera needs Python 3.15 or later.")
    task = arguments[0] if arguments else ""
    install_checkout(EXTRAS_BY_TASK.get(task, ""))
    if task == "test":
        return run_tool([*PYTEST_COMMAND, *arguments[1:]], REPOSITORY_DIRECTORY)
    if task == "coverage":
        return measure_coverage(arguments[1:])
    if task == "lint":
        return max(run_tool(linter, REPOSITORY_DIRECTORY) for linter in LINTERS)
    if task == "bench":
        command = ["python", "-m", "bench.speed", *arguments[1:]]
        return run_tool(command, REPOSITORY_DIRECTORY / "tools")
    return run_tool(["vera", *arguments])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
