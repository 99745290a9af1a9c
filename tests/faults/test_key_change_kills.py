"""Kills each key command before each of its durable steps, and then repeats the command."""

import json
import subprocess
from itertools import count

import pytest

from support.cli import PROGRAM_DIRECTORY, InProcessCli
from support.faults import inject_child_fault
from support.key_changes import get_levels, grant_level
from support.peers import Sender, list_bodies
from vera import Level, Node

pytestmark = pytest.mark.slow

# A durable step is the replacement or deletion of a JSON file, or a POST request.
KILL_BEFORE_STEP = """
import os, sys
remaining_steps = {step_index}
def count_step(event, arguments):
    global remaining_steps
    is_file_step = event in ("os.rename", "os.remove") and any(
        str(argument).endswith(("identity.json", "-key.json", "-code.json"))
        for argument in arguments
    )
    if is_file_step or (event == "http.client.send" and arguments[1].startswith(b"POST")):
        if remaining_steps == 0:
            os.kill(os.getpid(), 9)
        remaining_steps -= 1
sys.addaudithook(count_step)
"""


def run_until_killed(directory, step_index, *arguments):
    """Return the command's result, or None if it was killed."""
    argv = [PROGRAM_DIRECTORY / "vera", "--dir", directory, "--json", "key", *map(str, arguments)]
    with inject_child_fault(KILL_BEFORE_STEP.format(step_index=step_index), directory.parent):
        process = subprocess.run(argv, capture_output=True, stdin=subprocess.DEVNULL, timeout=100)
    assert process.returncode in (0, -9), process.stdout + process.stderr
    return json.loads(process.stdout) if process.stdout else None


@pytest.mark.parametrize("command", ["recovery-code", "rotate", "recover"])
def test_repeated_command_finishes_after_kill(team, tmp_path, command):
    for step_index in count():
        admin = team.add_member(f"admin{step_index}")
        grant_level(team.root, admin.key, Level.ADMIN)
        grantee = Sender(f"grantee{step_index}")
        grant_level(admin, grantee.key)
        team.root.post("secret", to=[admin.key])
        directory = admin.directory
        arguments = [command]
        if command == "recover":
            code_file = tmp_path / "code.txt"
            code_file.write_text(admin.keys.create_recovery_code())
            arguments += ["--url", team.relay.url, "--code-file", code_file]

        first_result = run_until_killed(directory, step_index, *arguments)
        result = first_result or InProcessCli(directory)("key", *arguments)
        with Node(directory) as node:
            if command == "recovery-code":
                assert node.keys.plan_recovery(team.relay.url, result["recovery_code"])
            else:
                assert node.key == result["agentId"] != admin.key
            assert get_levels(team.root, node.key, grantee.key) == ["admin", "poster"]
            assert node.post("afterwards", to=[team.root.key]).published
            assert list_bodies(node.inbox()) == ["secret"]
        if first_result:
            break
    assert step_index >= 2
