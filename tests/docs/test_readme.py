"""The README's walk-through runs, and prints what the README and the set-up page show."""

import re
import shlex

import pytest

from support.manual import find_missing_lines, read_blocks, run_script
from support.paths import REPOSITORY_DIRECTORY
from support.polling import wait_until
from support.terminal import Terminal
from support.workstation import PASSPHRASE, Workstation
from vera_tools.protect.service import list_protections
from vera_tools.setup.hook_calls import HookCall


def run_at_terminal(command, replies_by_prompt, last_line):
    """Return the output of `command`, which must print `last_line` and exit with 0."""
    with Terminal(*shlex.split(command)[1:]) as terminal:
        for prompt, reply in replies_by_prompt.items():
            terminal.expect_output(prompt)
            terminal.type_line(reply)
        terminal.expect_output(f"{last_line}.*\n")
        assert terminal.process.wait() == 0
    return terminal.output.replace("\r\n", "\n")


def read_routine_commands():
    text = (REPOSITORY_DIRECTORY / "README.md").read_text()
    return re.findall("`(.*?)`", re.search("(?s)work as before:(.*?)just run", text)[1])


@pytest.mark.slow
def test_walkthrough_runs_as_documented(tmp_path, cleanup, monkeypatch):
    init_script, approval_script, _ = read_blocks("README.md")
    init_output, approval_output = read_blocks("README.md", "text")
    workstation = cleanup.enter_context(Workstation(tmp_path, monkeypatch))
    workstation.require_passphrase()
    workstation.install_client("claude")
    replies = {"New passphrase": PASSPHRASE, "Repeat": PASSPHRASE, "Approve it": "y"}
    output = run_at_terminal(f"{init_script} --port 0", replies, "vera console")
    assert find_missing_lines(init_output, output) == []
    assert [workstation.send_call(c).is_allowed for c in read_routine_commands()] == [True] * 3

    [protection] = list_protections(workstation.directory)
    call = cleanup.enter_context(HookCall(protection, "terraform destroy"))
    wait_until(lambda: workstation.vera("proposals", "--waiting"))
    list_command, vote_command = approval_script.splitlines()
    output = run_script(list_command, workstation.repository)
    proposal = re.search(r"(\w+) +open", output)[1]
    vote_command = re.sub(r"[0-9a-f]{8}", proposal, vote_command)

    # An agent can neither vote with the person's key nor commit anything of vera's.
    assert workstation.send_call(vote_command).is_blocked
    assert "locked" in run_script(f"{vote_command} --yes", workstation.repository, exit_code=1)
    assert workstation.run_git("status", "--porcelain") == b""
    assert not call.has_exited

    output += run_at_terminal(vote_command, {"Passphrase": PASSPHRASE, "Vote yes": "y"}, "APPROVED")
    assert find_missing_lines(approval_output, output) == []
    assert call.wait_for_reply().is_allowed

    # The first two blocks need a team; `TestTeamRelay` covers them.
    for transcript in read_blocks("docs/setup.md", "console")[2:]:
        command, _, documented_output = transcript.removeprefix("$ ").partition("\n")
        output = workstation.vera.run_text(*command.split()[1:]).stdout
        assert find_missing_lines(documented_output, output) == []


def test_outdated_output_line_is_reported():
    documented_output = "OK: 3 messages\nPosted …: published\nDone"
    actual_output = "Posted abc (seq 1): published\nOK: 14 messages\nNot Done"
    assert find_missing_lines(documented_output, actual_output) == ["Done"]
