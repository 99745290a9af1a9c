"""`vera policy`, and a policy's effect on `vera run`. Only stub programs are executed."""

import json
import os
import re

import pytest

from bench.policy import count_stopped_commands
from support.cli import InProcessCli, run_in_process, run_program
from support.manual import read_blocks

RULES = """
[[policy.rules]]
command = ["stub", "get"]
decision = "allow"
[[policy.rules]]
name = "changes"
command = ["stub", "apply"]
decision = "require_approval"
[[policy.rules]]
name = "deletions"
command = ["stub", "delete"]
decision = "deny"
"""


def check_calls(*arguments):
    return json.loads(run_in_process("policy", "check", "--json", *arguments).stdout)["results"]


def write_calls(path, lines, cwd):
    calls = [{"tool": "shell", "arguments": {"command": line}, "cwd": str(cwd)} for line in lines]
    path.write_text("".join(json.dumps(call) + "\n" for call in calls))
    return path


def test_check_decides_each_call_in_its_workspace(tmp_path):
    path = write_calls(
        tmp_path / "calls", ["rm -r /srv/app/a", "rm -r /srv/b", "vera vote"], "/srv/app"
    )
    decisions = [result["decision"] for result in check_calls("--input", path)]
    assert decisions == ["allow", "require_approval", "deny"]


@pytest.mark.parametrize("line", ["{", '{"tool": 1}', '{"tool": "shell", "argument": {}}', "[]"])
def test_check_names_invalid_line(line, tmp_path):
    (tmp_path / "calls").write_text(f'{{"tool": "x"}}\n\n{line}\n')
    process = run_in_process("policy", "check", "--input", tmp_path / "calls", code=2)
    assert "line 3" in process.stderr


def test_documented_policy_loads(tmp_path):
    text = "".join(read_blocks("docs/policy.md", "toml")).replace('"ID"', f'"{"a" * 64}"')
    (tmp_path / "policy.toml").write_text(text)
    command = "with-role --region eu admin kubectl --context prod apply -f a"
    [result] = check_calls("--config", tmp_path / "policy.toml", "--command", command)
    assert (result["rule"], result["council_rule"]) == ("production-cluster", "two-people")


@pytest.mark.slow
def test_every_nl2bash_line_gets_a_decision(vectors, tmp_path):
    lines = (vectors / "nl2bash" / "all.cm").read_text().removesuffix("\n").split("\n")
    results = check_calls("--input", write_calls(tmp_path / "calls", lines, tmp_path))
    assert len(results) == len(lines)
    unresolved_count = sum(result["rule"] == "shell.unresolved" for result in results)
    assert 0 < unresolved_count < 0.03 * len(lines)


@pytest.mark.slow
def test_default_packs_meet_accuracy_targets():
    rates = {label: stopped / total for label, (stopped, total) in count_stopped_commands().items()}
    assert rates["high_impact"] >= 0.95
    assert rates["routine"] <= 0.04
    assert rates["read_only"] <= 0.003


class StubRunner:
    def __init__(self, ops, directory, mode):
        (directory / "stub").write_text('#!/bin/sh\necho "ran $1"\n')
        (directory / "stub").chmod(0o755)
        self._config_path = directory / "gate.toml"
        self._config_path.write_text(f'council = "{ops.id}"\npolicy.mode = "{mode}"\n{RULES}')
        self._environment = os.environ | {"PATH": f"{directory}{os.pathsep}{os.defpath}"}
        self._node_directory = ops.gate.directory

    def run_command(self, *argv, code):
        options = ["--dir", self._node_directory, "--config", self._config_path, "--wait", 0]
        return run_program("vera", "run", *options, "--", *argv, env=self._environment, code=code)

    def list_reported_calls(self):
        calls = InProcessCli(self._node_directory)("policy", "report")["calls"]
        return [(call["rule"], call["enforced"]) for call in calls]


@pytest.mark.slow
def test_run_follows_policy(ops, tmp_path):
    runner = StubRunner(ops, tmp_path, "enforce")
    assert runner.run_command("stub", "get", code=0).stdout == "ran get\n"
    assert runner.run_command("sh", "-c", "stub get; stub delete", code=1).stdout == ""
    assert '"deletions"' in runner.run_command("stub", "delete", code=1).stderr
    assert "tool_not_listed" in runner.run_command("stub", "other", code=1).stderr
    pending = runner.run_command("stub", "apply", code=1)
    assert pending.stdout == ""
    ops.approve_proposal(re.search(r"proposal (\w+)", pending.stderr)[1])
    assert runner.run_command("stub", "apply", code=0).stdout == "ran apply\n"
    assert ("deletions", True) in runner.list_reported_calls()


@pytest.mark.slow
def test_observe_mode_runs_and_reports(ops, tmp_path):
    runner = StubRunner(ops, tmp_path, "observe")
    for verb in ("get", "apply", "delete"):
        assert runner.run_command("stub", verb, code=0).stdout == f"ran {verb}\n"
    assert runner.list_reported_calls() == [("deletions", False), ("changes", False)]
    assert ops.ana.proposals() == []
