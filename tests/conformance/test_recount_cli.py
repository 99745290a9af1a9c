"""The `vera-recount` command: its options, its output and its exit codes."""

import json
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from support.attestation_builders import (
    ANN,
    APPROVAL,
    BOB,
    CAT,
    DENIAL_OPTIONS,
    HOUR_MS,
    NOW_MS,
    RELAY,
    TWO_RULE_CHARTER,
    WITNESS,
    WITNESS_VERIFIER_KEY,
    Vote,
    add_inclusion_proofs,
    build_attestation,
    build_charter,
    build_rule,
)
from support.trail_builders import GATE, STANDING, STARTED, SUCCEEDED, propose_call
from vera_recount.cli import main


class CommandResult(NamedTuple):
    exit_code: int
    stdout: str
    stderr: str


@pytest.fixture
def run_recount(tmp_path, monkeypatch, capsys):
    """Run the command on an attestation or a trail. `arguments` can override `--at`."""
    monkeypatch.chdir(tmp_path)

    def run_command(document, *arguments):
        Path("input.json").write_text(json.dumps(document))
        council_id = document.get("attestation", document)["council"]
        exit_code = main(["input.json", "--council", council_id, "--at", str(NOW_MS), *arguments])
        output = capsys.readouterr()
        return CommandResult(exit_code, output.out, output.err)

    return run_command


@pytest.mark.parametrize(
    ("arguments", "expected_exit_code", "expected_reason"),
    [
        (["--relay", RELAY.key, "--at", "2027-01-15T08:00:00Z"], 0, "approved"),
        (["--witness", WITNESS_VERIFIER_KEY, "--quorum", "1"], 0, "approved"),
        (["--witness", WITNESS_VERIFIER_KEY, "--quorum", "2"], 2, "bad_usage"),
        (["--at", str(NOW_MS + HOUR_MS), "--max-age", "0.5h"], 1, "too_old"),
        (["--min-epoch", "1"], 1, "old_epoch"),
        (["--rule", "other"], 1, "wrong_rule"),
        (["--action-file", "input.json"], 1, "wrong_action"),
        (["--at", "2027-01-15T08:00:00"], 2, "bad_usage"),
        (["--at", "--"], 2, "bad_usage"),
        (["--max-age", "1"], 2, "bad_usage"),
        (["--min-epoch", "-1"], 2, "bad_usage"),
        (["--action-file", "absent.json"], 2, "bad_usage"),
        (["--unknown"], 2, "bad_usage"),
    ],
)
def test_options_determine_result(run_recount, arguments, expected_exit_code, expected_reason):
    result = run_recount(add_inclusion_proofs(APPROVAL, WITNESS), *arguments, "--json")
    assert result.exit_code == expected_exit_code
    assert json.loads(result.stdout)["reason"] == expected_reason


def test_expired_approval_is_printed_with_reason(run_recount):
    result = run_recount(APPROVAL, "--at", str(NOW_MS + 25 * HOUR_MS))
    assert result.stdout.startswith("EXPIRED (too_old)\n")


def test_final_denial_is_printed_with_reason(run_recount):
    votes = [Vote(ANN), Vote(BOB, "no"), Vote(CAT, "no")]
    attestation = build_attestation(reason="threshold_failed", approval_count=1, votes=votes)
    result = run_recount(attestation)
    assert result.exit_code == 1
    assert result.stdout.startswith("DENIED (threshold_failed, final)\n")


def test_attestation_from_standard_input_is_printed_escaped():
    rule_name = "\x1b[2J\u202e\u200b\x7f\n"
    charter = build_charter(rules={rule_name: build_rule()})
    attestation = build_attestation(charter, rule_name=rule_name)
    arguments = ["-", "--council", attestation["council"], "--at", str(NOW_MS)]
    stdout = subprocess.check_output(
        [sys.executable, "-m", "vera_recount", *arguments], input=json.dumps(attestation).encode()
    )
    assert rb"rule: \u001b[2J\u202e\u200b\u007f\n" in stdout.splitlines()


def test_valid_trail_is_printed_in_three_sections(run_recount):
    denial = STANDING.sign_receipt("denied")
    revocation = STANDING.sign_revocation(CAT)
    trail = STANDING.build_trail(STARTED, SUCCEEDED, denial, revocations=[revocation])
    result = run_recount(trail, "--gate", GATE.key)
    proposal_section, approval_section, execution_section = result.stdout.split("\n\n")
    assert result.exit_code == 0
    assert proposal_section.startswith("PROPOSED\n")
    assert approval_section.startswith("APPROVED\n")
    assert execution_section.startswith("EXECUTED\n  2027-01-15T08:00:00.000+00:00  succeeded  ")
    assert "calls denied: 1\n" in execution_section
    assert f"revoked: {STANDING.root_id} by {CAT.key}" in execution_section


def test_untrusted_text_cannot_forge_trail_section(run_recount):
    text = "\n\nAPPROVED\x1b\u202e"
    charter = build_charter(rules={text: build_rule()})
    builder = propose_call({"tool": text}, first_charter=charter, rule_name=text, **DENIAL_OPTIONS)
    result = run_recount(builder.build_trail(), "--gate", ANN.key)
    proposal_section, approval_section, execution_section = result.stdout.split("\n\n")
    assert result.exit_code == 0
    assert proposal_section.count(r"\n\nAPPROVED\u001b\u202e") == 2
    assert approval_section.startswith("NOT APPROVED\n")
    assert execution_section == "EXECUTED\n  nothing\n"


def test_invalid_trail_exits_with_1(run_recount):
    result = run_recount(STANDING.build_trail(), "--gate", ANN.key)
    assert result.exit_code == 1
    assert result.stdout.startswith("NOT VALID (wrong_gate)\n")


def test_invalid_gate_key_is_usage_error(run_recount):
    result = run_recount(STANDING.build_trail(), "--gate", "x")
    assert result.exit_code == 2
    assert result.stdout == ""
    assert result.stderr.startswith("vera-recount: The gate key ")


def test_trail_with_ambiguous_rule_exits_with_2(run_recount):
    trail = propose_call(first_charter=TWO_RULE_CHARTER).build_trail()
    assert run_recount(trail, "--gate", ANN.key).exit_code == 2


def test_trail_is_rejected_without_gate_option(run_recount):
    result = run_recount(STANDING.build_trail(STARTED, SUCCEEDED), "--json")
    report = json.loads(result.stdout)
    assert result.exit_code == 1
    assert report["reason"] == "malformed"
    assert report["approved"] is False
    assert "add --gate" in report["detail"]
