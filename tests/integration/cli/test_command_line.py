"""Parsing, help, completion and start-up, which all commands share."""

import json
import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import version
from typing import get_args

import pytest

from support.cli import PROGRAM_DIRECTORY, run_in_process, run_program
from support.peers import Sender
from support.requirements import require_dependency
from vera.council.tally import VOTES
from vera.trust.levels import LEVELS_BY_NAME
from vera_tools.cli.commands.mcp import ClientName
from vera_tools.cli.commands.vote import VoteName
from vera_tools.cli.main import COMMAND_MODULES, HELP_SECTIONS, load_command
from vera_tools.cli.parameter_types import LevelName, NonAdminLevelName
from vera_tools.mcp.client_config import CLIENTS

PRINT_LOADED_MODULES = """
import sys
from vera_tools.cli.main import main
try:
    main()
finally:
    print(*sys.modules)
"""
# Loads the script that --install-completion wrote, and prints the completions for `$@`.
COMPLETE_IN_BASH = """
source ~/.bashrc
COMP_WORDS=("$@")
COMP_CWORD=$(($# - 1))
_vera_completion vera
printf '%s\n' "${COMPREPLY[@]}"
"""


def get_reported_directory(*arguments):
    return json.loads(run_in_process(*arguments).stdout)["dir"]


def parse_gate_arguments(*arguments):
    """Return the subcommand of `vera gate` that `arguments` select, and its parameter values."""
    gate = load_command("gate")
    invoked = {}
    for name, subcommand in gate.commands.items():
        subcommand.callback = lambda name=name, **values: invoked.update(values, subcommand=name)
    gate.callback = None
    gate.main(list(arguments), standalone_mode=False)
    return invoked


def test_global_options_work_before_command(tmp_path):
    assert get_reported_directory("--json", "--dir", tmp_path / "a", "id") == str(tmp_path / "a")


def test_global_options_work_after_command(tmp_path):
    assert get_reported_directory("id", f"--dir={tmp_path / 'b'}", "--json") == str(tmp_path / "b")


def test_global_options_work_before_subcommand(tmp_path):
    process = run_in_process("council", "--json", "--dir", tmp_path / "c", "show")
    assert json.loads(process.stdout)["councils"] == []
    assert (tmp_path / "c" / "identity.json").exists()


def test_directory_defaults_to_environment_variable():
    assert get_reported_directory("id", "--json") == os.environ["VERA_DIR"]


def test_option_value_may_start_with_dash(vera):
    candidate_keys = (Sender(str(number)).key for number in range(1000))
    key = next(key for key in candidate_keys if key.startswith("-"))
    assert vera()("allow", "--agent", key, "--level", "moderator")["level"] == "moderator"


def test_arguments_after_separator_are_not_options(vera):
    assert vera().run_text("post", "--", "--json").stdout.startswith("Posted ")
    assert b'"text":"--json"' in (vera().directory / "log.jsonl").read_bytes()


def test_choice_ignores_case(vera):
    assert vera()("allow", "--agent", Sender().key, "--level", "MODERATOR")["level"] == "moderator"


@pytest.mark.parametrize(
    ("literal_type", "expected_choices"),
    [
        (LevelName, set(LEVELS_BY_NAME)),
        (NonAdminLevelName, set(LEVELS_BY_NAME) - {"admin"}),
        (VoteName, set(VOTES)),
        (ClientName, set(CLIENTS)),
    ],
)
def test_choices_match_library(literal_type, expected_choices):
    assert set(get_args(literal_type)) == expected_choices


@pytest.mark.parametrize(
    ("arguments", "expected_address"),
    [
        ("--config c --listen -- server", "127.0.0.1:8790"),
        ("--listen --config c -- server", "127.0.0.1:8790"),
        ("--config c server --listen", "127.0.0.1:8790"),
        ("serve --config c --listen 9000 -- server", "9000"),
        ("--config c --listen=9000 -- server", "9000"),
        ("--config c -- server --listen", None),
    ],
)
def test_listen_value_is_optional(arguments, expected_address):
    assert parse_gate_arguments(*arguments.split())["listen_address"] == expected_address


@pytest.mark.parametrize(
    ("arguments", "expected_subcommand"),
    [
        ("--config c -- server", "serve"),
        ("--config show -- server", "serve"),
        ("--config c -- show", "serve"),
        ("--dir d show", "show"),
        ("--json show", "show"),
        ("--dir=d init", "init"),
    ],
)
def test_gate_subcommand_defaults_to_serve(arguments, expected_subcommand):
    assert parse_gate_arguments(*arguments.split())["subcommand"] == expected_subcommand


def test_guarded_command_is_passed_unchanged():
    # The last argument is how Python decodes the byte 0xff, which is not valid UTF-8.
    argv = ("server", "--listen", "--", "--json", "\udcff")
    assert parse_gate_arguments("--config", "c", "--", *argv)["argv"] == argv


def test_version_is_printed():
    assert run_in_process("--version").stdout == f"vera {version('vera-node')}\n"


@pytest.mark.parametrize("arguments", [[], ["-h"]], ids=str)
def test_help_lists_every_command_by_section(arguments):
    help_text = run_in_process(*arguments).stdout
    assert re.findall(r"(?m)^(\w[\w ]+):$", help_text) == ["Options", *HELP_SECTIONS]
    assert re.findall(r"(?m)^  ([a-z][a-z-]+)  +[A-Z]", help_text) == list(COMMAND_MODULES)


def test_every_command_has_help_with_examples():
    for name in COMMAND_MODULES:
        _, examples = run_in_process(name, "--help").stdout.split("Examples:")
        assert f"vera {name}" in examples


@pytest.mark.parametrize(
    ("arguments", "command_module"),
    [
        (["status"], "status"),
        (["inbox", "--offline"], "inbox"),
        (["post", "--no-push", "hello"], "message"),
        (["hook"], "hook"),
    ],
    ids=str,
)
def test_local_command_loads_only_what_it_needs(arguments, command_module, tmp_path):
    argv = [sys.executable, "-c", PRINT_LOADED_MODULES, *arguments, "--dir", tmp_path / "node"]
    modules = set(subprocess.check_output(argv, text=True).split())
    assert "vera.node" in modules
    assert modules & {"aiohttp", "http.client", "ssl", "rich", "pydantic"} == set()
    assert modules & {"vera.policy", "vera.council", "vera.gate", "vera.governance"} == set()
    command_modules = {name for name in modules if name.startswith("vera_tools.cli.commands.")}
    assert command_modules == {f"vera_tools.cli.commands.{command_module}"}


@pytest.mark.parametrize(
    ("command_line", "expected_completions"),
    [
        ("vera verify-", ["verify-proof", "verify-attestation"]),
        ("vera inbox --unr", ["--unread"]),
        ("vera council sh", ["show"]),
        ("vera gate --config gate.toml --tls", ["--tls-cert", "--tls-key"]),
        ("vera gate in", ["init"]),
        ("vera grant --level m", ["moderator"]),
        ("vera unknown x", []),
    ],
)
def test_completion_offers_matching_values(command_line, expected_completions, monkeypatch):
    monkeypatch.setenv("_VERA_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", command_line)
    monkeypatch.setenv("COMP_CWORD", str(len(command_line.split()) - 1))
    assert run_in_process().stdout.split() == expected_completions


def test_installed_completion_works_in_bash(tmp_path):
    require_dependency(shutil.which("bash"), "bash")
    home = tmp_path / "home"
    home.mkdir()
    environment = {
        "HOME": str(home),
        "PATH": f"{PROGRAM_DIRECTORY}{os.pathsep}{os.environ['PATH']}",
        "VERA_DIR": str(tmp_path / "node"),
    }
    # The second command keeps bash as the parent process, from which typer detects the shell.
    install_argv = ["bash", "-ec", "vera --install-completion; true"]
    subprocess.run(install_argv, env=environment, check=True, capture_output=True)

    complete_argv = ["bash", "-c", COMPLETE_IN_BASH, "bash", "vera", "inbox", "--fol"]
    assert subprocess.check_output(complete_argv, env=environment, text=True) == "--follow\n"
    assert not (tmp_path / "node").exists()


@pytest.mark.slow
def test_closed_pipe_ends_command_without_traceback():
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    with open(write_fd, "wb") as closed_pipe:
        process = subprocess.run(
            [PROGRAM_DIRECTORY / "vera", "id"], stdout=closed_pipe, stderr=subprocess.PIPE
        )
    assert process.returncode == 1
    assert process.stderr == b""


@pytest.mark.slow
def test_relay_audit_prints_usage_error_as_json():
    error = json.loads(run_program("relay-audit", "--json", "--unknown", code=2).stdout)["error"]
    assert error["hint"] == "see `relay-audit --help`"


@pytest.mark.slow
def test_valid_choice_does_not_load_pydantic(tmp_path):
    arguments = ["activity", "--offline", "--format", "csv", "--dir", tmp_path / "node"]
    argv = [sys.executable, "-c", PRINT_LOADED_MODULES, *arguments]
    modules = subprocess.check_output(argv, text=True).split()
    assert "vera.activity.rendering" in modules
    assert "pydantic" not in modules
