"""Reads the manual's code blocks, runs them, and compares their output with the manual's."""

import os
import re
import subprocess

from support.cli import PROGRAM_DIRECTORY
from support.paths import REPOSITORY_DIRECTORY

# Keys, ids, times and counts differ on every run.
_VARIABLE_PATTERN = re.compile(r"([\w-]{43,}|\b[0-9a-f]{16,}\b|\d+)")


def read_blocks(page, language="sh"):
    text = (REPOSITORY_DIRECTORY / page).read_text()
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", text)


def read_vera_commands(page):
    lines = "".join(read_blocks(page)).replace("\\\n", "").splitlines()
    return [line for line in lines if line.startswith("vera")]


def run_script(script, directory, exit_code=0):
    """Return standard output and standard error, interleaved."""
    environment = os.environ | {"PATH": f"{PROGRAM_DIRECTORY}{os.pathsep}{os.environ['PATH']}"}
    process = subprocess.run(
        ["bash", "-ec", script],
        cwd=directory,
        env=environment,
        input="",
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert process.returncode == exit_code, script + process.stdout
    return process.stdout


def find_missing_lines(documented_output, actual_output):
    """Return the documented lines that match no actual line. `…` matches any text."""
    missing_lines = []
    for line in documented_output.splitlines():
        # Splitting on a group puts the literal parts at the even indexes.
        literal_parts = _VARIABLE_PATTERN.split(line)[::2]
        pattern = r"[\w-]+".join(map(re.escape, literal_parts)).replace("…", ".*")
        if line and not re.search(f"(?m)^{pattern}$", actual_output):
            missing_lines.append(line)
    return missing_lines
