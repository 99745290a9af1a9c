"""`vera run`. The commands are stubs that print a line or exit."""

import json
import os
import signal
import subprocess
import sys

import pytest

from support.cli import PROGRAM_DIRECTORY, run_program
from support.gates import GateHarness
from support.polling import wait_until


class GuardedCommand:
    def __init__(self, ops, config_path):
        self.ops = ops
        self.config_path = config_path
        self.options = ["--dir", ops.gate.directory, "--config", config_path]
        self.configure_tools('run = { rule = "deploy" }')

    def configure_tools(self, tools):
        self.config_path.write_text(f'council = "{self.ops.id}"\n[tools]\n{tools}')

    def run_text(self, *argv, **options):
        """Run `argv` without waiting for votes, and return the completed process."""
        return run_program("vera", "run", *self.options, "--wait", 0, "--", *argv, **options)

    def run(self, *argv, **options):
        """Like `run_text`, but return the JSON result, with the added key `stderr`."""
        arguments = ["--json", *self.options, "--wait", 0, "--", *argv]
        process = run_program("vera", "run", *arguments, **options)
        return json.loads(process.stdout) | {"stderr": process.stderr}

    def approve(self, *argv, **options):
        proposal = self.run(*argv, code=1, **options)["proposal"]
        self.ops.approve_proposal(proposal)
        return proposal

    def build_argv(self, *argv, wait_seconds=60):
        options = ["--json", *self.options, "--wait", str(wait_seconds)]
        return [PROGRAM_DIRECTORY / "vera", "run", *options, "--", *argv]

    def wait_for_proposal(self):
        [decision] = self.ops.ana.proposals(wait=60)
        return decision.proposal.digest

    def list_outcomes(self, proposal):
        return GateHarness(self.ops).list_outcomes(proposal)


@pytest.fixture
def command(shared_ops, workspace, tmp_path):
    return GuardedCommand(shared_ops, tmp_path / "gate.toml")


@pytest.fixture
def isolated_command(ops, workspace, tmp_path):
    """A command with a separate council, so `wait_for_proposal` finds no other test's proposal."""
    return GuardedCommand(ops, tmp_path / "gate.toml")


@pytest.fixture
def stub_environment(tmp_path):
    """An environment in which `echo` resolves to a stub in `tmp_path`."""
    (tmp_path / "echo").write_text("#!/bin/sh\necho stub\n")
    (tmp_path / "echo").chmod(0o755)
    return {**os.environ, "PATH": str(tmp_path)}


def test_allowed_name_runs_system_program(command):
    command.configure_tools('echo = "allow"')
    assert command.run_text("echo", "hello").stdout == "hello\n"


def test_allowed_name_does_not_cover_another_program(command, stub_environment):
    command.configure_tools('echo = "allow"')
    assert "system's own" in command.run_text("echo", env=stub_environment, code=1).stderr


@pytest.mark.slow
def test_allowed_name_falls_back_to_approval_for_another_program(command, stub_environment):
    command.configure_tools('echo = "allow"\nrun = { rule = "deploy" }')
    assert command.run("echo", env=stub_environment, code=1)["error"]["kind"] == "pending"


@pytest.mark.slow
def test_allowed_path_runs_that_program(command, stub_environment, tmp_path):
    command.configure_tools(f'"{tmp_path / "echo"}" = "allow"')
    assert command.run_text("echo", "hello", env=stub_environment).stdout == "stub\n"


@pytest.mark.slow
def test_program_rule_takes_precedence_over_allowing_any_program(command):
    command.configure_tools('echo = { rule = "deploy" }\nrun = "allow"')
    assert command.run("echo", code=1)["error"]["kind"] == "pending"


def test_unlisted_program_is_denied(command):
    command.configure_tools('other = { rule = "deploy" }')
    assert "tool_not_listed" in command.run_text("true", code=1).stderr


@pytest.mark.slow
def test_approved_command_runs_once_without_shell(command):
    argv = (sys.executable, "-c", "import sys; print(sys.argv[1]); sys.exit(7)", "$HOME; true")
    command.approve(*argv)
    assert command.run_text(*argv, code=7).stdout == "$HOME; true\n"
    assert command.run_text(*argv, code=1).stdout == ""


@pytest.mark.slow
def test_changed_working_directory_needs_a_new_approval(command, tmp_path):
    command.approve("echo", "hello")
    assert "waits for" in command.run_text("echo", "hello", code=1, cwd=tmp_path).stderr


def test_edited_script_needs_a_new_approval(command, workspace):
    approved_proposal = command.approve("sh", "deploy.sh")
    (workspace / "deploy.sh").write_text("echo swapped\n")
    result = command.run("sh", "deploy.sh", code=1)
    assert result["proposal"] != approved_proposal
    assert result["changed"] == ['file "deploy.sh"']
    assert 'file "deploy.sh"' in result["stderr"]
    (workspace / "deploy.sh").write_text("echo original\n")
    assert command.run("sh", "deploy.sh", code=0)["stderr"] == "original\n"


@pytest.mark.slow
def test_changed_variable_needs_a_new_approval(command, monkeypatch):
    monkeypatch.setenv("TARGET", "staging")
    command.approve("sh", "deploy.sh")
    monkeypatch.setenv("TARGET", "production")
    assert command.run("sh", "deploy.sh", code=1)["changed"] == ['variable "TARGET"']


def test_voters_see_the_script_but_no_value_of_a_variable(command, monkeypatch):
    voter = command.ops.ana
    monkeypatch.setenv("DEPLOY_TOKEN", "hunter2")
    decision = voter.tally(command.run("sh", "deploy.sh", code=1)["proposal"])
    rendered = voter.councils.framed(decision)
    assert "echo original" in rendered
    assert "DEPLOY_TOKEN" in rendered
    assert "hunter2" not in json.dumps(voter.councils.action(decision))


@pytest.mark.slow
def test_redirected_standard_input_is_bound(command, workspace):
    def run_script(code):
        with open("deploy.sh") as script:
            return command.run("sh", code=code, input=None, stdin=script)

    command.ops.approve_proposal(run_script(1)["proposal"])
    (workspace / "deploy.sh").write_text("echo swapped\n")
    assert run_script(1)["changed"] == ['file "/dev/stdin"']


@pytest.mark.slow
def test_script_edited_during_the_vote_does_not_run(isolated_command, workspace, ops):
    argv = isolated_command.build_argv("sh", "deploy.sh")
    with subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        first_proposal = isolated_command.wait_for_proposal()
        (workspace / "deploy.sh").write_text("echo swapped\n")
        ops.approve_proposal(first_proposal)
        ops.ana.vote(isolated_command.wait_for_proposal(), "no")
        assert b"swapped" not in process.stderr.read()
    assert isolated_command.list_outcomes(first_proposal) == []


@pytest.mark.slow
@pytest.mark.parametrize(("prefix", "expected"), [([], []), (["nohup"], ["succeeded"])])
def test_command_whose_parent_exited_starts_only_under_nohup(
    isolated_command, ops, prefix, expected
):
    launcher = "import subprocess, sys; subprocess.Popen(sys.argv[1:]); sys.stdin.read()"
    argv = [sys.executable, "-c", launcher, *prefix, *isolated_command.build_argv("true")]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        proposal = isolated_command.wait_for_proposal()
        parent.stdin.close()
        wait_until(lambda: parent.poll() is not None)
        ops.approve_proposal(proposal)
        parent.stdout.read()
    assert isolated_command.list_outcomes(proposal) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "exit_code", "expected"),
    [
        ("#!/bin/sh\nexit 3", 3, ["failed"]),
        ("#!/bin/sh\nkill -9 $$", 137, ["unknown"]),
        ("\0", 2, []),
    ],
)
def test_outcome_is_failed_only_for_an_exit_code(command, workspace, script, exit_code, expected):
    (workspace / "stub").write_text(script)
    (workspace / "stub").chmod(0o755)
    proposal = command.approve("./stub")
    command.run("./stub", code=exit_code)
    assert command.list_outcomes(proposal) == expected


def test_standing_capability_does_not_bind_files(command, open_gate):
    gate = open_gate(upstream={"run": "command"}, tools={"run": "deploy"})
    limits = {"argv": {"equals": ["true"]}, "program": {"any": True}, "cwd": {"any": True}}
    gate.grant_standing_capability(limits, holder=gate.node.key, tool="run", uses=1)
    assert command.run("true", code=0)["ran"]


@pytest.mark.slow
def test_piped_standard_input_is_bound(command):
    command.approve("sh", input=b"echo original")
    assert command.run("sh", input=b"echo swapped", code=1)["changed"] == ['file "/dev/stdin"']
    assert command.run("sh", input=b"echo original", code=0)["stderr"].endswith("original\n")


@pytest.mark.slow
def test_pipe_that_has_not_ended_is_forwarded_unbound(isolated_command, ops):
    argv = isolated_command.build_argv("cat")
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(argv, bufsize=0, **pipes) as process:
        process.stdin.write(b"before ")
        proposal = isolated_command.wait_for_proposal()
        assert "has not ended" in ops.ana.councils.framed(ops.ana.tally(proposal))
        ops.approve_proposal(proposal)
        _, stderr = process.communicate(b"after")
    assert stderr == b"before after"


@pytest.mark.slow
def test_output_redirected_into_a_bound_directory_is_not_a_change(isolated_command, ops):
    argv = isolated_command.build_argv("true", ".", wait_seconds=0)
    with open("run.log", "a") as log:
        assert subprocess.call(argv, stdin=subprocess.DEVNULL, stdout=log) == 1
        ops.approve_proposal(isolated_command.wait_for_proposal())
        assert subprocess.call(argv, stdin=subprocess.DEVNULL, stdout=log) == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("signal_number", "state"), [(signal.SIGINT, "ended"), (signal.SIGTERM, "open")]
)
def test_only_sigint_withdraws_waiting_call(isolated_command, signal_number, state):
    ops = isolated_command.ops
    with subprocess.Popen(
        isolated_command.build_argv("echo"),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        # A shell's background job inherits an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        proposal = isolated_command.wait_for_proposal()
        process.send_signal(signal_number)
    assert process.returncode == 128 + signal_number
    assert ops.sync_decision(ops.ana, proposal).get_state(0) == state


@pytest.mark.slow
def test_timed_approval_covers_unchanged_script_until_suspension(isolated_command, workspace):
    command, ops = isolated_command, isolated_command.ops
    call = command.run("sh", "deploy.sh", code=1)["proposal"]
    for voter in (ops.ana, ops.ci):
        approval, _ = voter.timed_approvals.approve_similar_calls(call)
    for _ in range(3):
        assert command.run_text("sh", "deploy.sh").stdout == "original\n"
    assert command.list_outcomes(approval.id) == ["succeeded"] * 2

    ops.bot.suspensions.suspend_calls()
    assert command.run("sh", "deploy.sh", code=1)["error"]["kind"] == "council_suspended"
    ops.bot.suspensions.resume_calls()
    (workspace / "deploy.sh").write_text("echo changed\n")
    assert command.run("sh", "deploy.sh", code=1)["error"]["kind"] == "pending"
