"""The entry point of the `vera` script. `vera hook` runs at each prompt, so it loads no parser."""

import gc
import os
import sys

lazy from vera_tools.cli import main as command_line
lazy from vera_tools.hooks.thin_client import run_hook


def main() -> None:
    match sys.argv[1:]:
        case ["hook", "--dir", directory] | ["--dir", directory, "hook"]:
            _print_counts_from_daemon(directory)
        case ["hook"]:
            _print_counts_from_daemon(os.environ.get("VERA_DIR", ""))
    # Imports create no garbage, but the collector would traverse their objects during the imports
    # and several times at exit, which takes a fifth of a short command's time.
    gc.disable()
    run_command = command_line.main
    gc.freeze()
    gc.enable()
    try:
        run_command()
    finally:
        gc.freeze()


def _print_counts_from_daemon(directory: str) -> None:
    """Print the counts and exit. After any failure, return, so that the command reports it."""
    if sys.platform == "win32" or not os.path.exists(f"{directory}/identity.json") or not directory:
        return
    try:
        cwd = os.getcwd()
        try:
            exit_code, stdout, _ = run_hook(directory, "none", "mail", reads_stdin=False)
        finally:
            os.chdir(cwd)
    except OSError:
        return
    if exit_code == 0:
        os.write(1, stdout)
        os._exit(0)
