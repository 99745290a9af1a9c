"""Starts a `vera` server command in a subprocess, and launches Chromium."""

import json
import shutil
import subprocess
from contextlib import contextmanager

lazy from playwright.sync_api import sync_playwright

from support.cli import PROGRAM_DIRECTORY
from support.requirements import require_dependency

_OFFLINE_FLAGS = ["--disable-quic", "--disable-background-networking", "--disable-component-update"]


@contextmanager
def start_server_command(command_name, *arguments):
    """Yield the process, with the URL that it printed in the attribute `url`."""
    argv = [PROGRAM_DIRECTORY / "vera", command_name, "--json", *map(str, arguments)]
    with subprocess.Popen(argv, stdout=subprocess.PIPE) as process:
        try:
            process.url = _read_json_object(process.stdout)["url"]
            yield process
        finally:
            process.terminate()


def _read_json_object(stream):
    """Read one indented JSON object, without waiting for the end of `stream`."""
    content = b""
    for line in stream:
        content += line
        if line.rstrip() == b"}":
            break
    return json.loads(content)


@contextmanager
def launch_chromium(*flags):
    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    require_dependency(executable, "Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=[*_OFFLINE_FLAGS, *flags])
