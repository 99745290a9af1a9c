"""The text that commands print without --json."""

import json
import re

import pytest

from support.peers import Sender, encode_ndjson

KEY = Sender().key


def test_tally_lists_votes_by_domain(council, vera):
    proposal = council.propose()
    council.ci.sync()
    council.ci.vote(proposal, "yes")
    council.bot.vote(proposal, "abstain")
    stdout = vera("bot").run_text("tally", proposal).stdout
    assert re.search(r"(?m)^DOMAIN +NEEDS +APPROVED +REFUSED +MISSING +ABSTAINED$", stdout)
    assert re.search(r"(?m)^infra +1 +ci +- +- +-$", stdout)
    assert re.search(r"(?m)^agent +0 +- +- +bot2 +bot$", stdout)
    assert "\nOPEN: " in stdout


@pytest.mark.parametrize(
    ("options", "expected_exit_code", "expected_prefix"),
    [
        ([], 0, "APPROVED: 2 of 4 approve"),
        pytest.param(
            ["--at", "2200-01-01T00:00:00Z"], 1, "APPROVED BUT NOT FRESH", marks=pytest.mark.slow
        ),
    ],
)
def test_verify_attestation_states_outcome(
    council, vera, options, expected_exit_code, expected_prefix
):
    proposal = council.propose()
    council.approve_proposal(proposal)
    attestation = vera("ci").run_text("attest", proposal, "--out", "-").stdout.encode()
    arguments = ("verify-attestation", "-", "--council", council.id, *options)
    process = vera("auditor").run_text(*arguments, input=attestation, code=expected_exit_code)
    assert process.stdout.startswith(expected_prefix)


def test_verify_attestation_reports_malformed_file(vera):
    arguments = ("verify-attestation", "-", "--council", "a" * 64)
    assert vera().run_text(*arguments, input=b"{", code=1).stdout == "NOT VALID\n"


def test_inclusion_proof_needs_relay_key_outside_joined_node(shared_relay, vera):
    message_id = vera()("post", "logged", "--url", shared_relay.url)["id"]
    proof = vera().run_text("proof", message_id, "--out", "-").stdout.encode()
    assert vera().run_text("verify-proof", "-", input=proof).stdout.startswith("Proven: ")
    assert vera("other")("verify-proof", "-", input=proof, code=2)["error"]["kind"] == "no_pin"
    assert vera("other")("verify-proof", "-", f"--key={shared_relay.key}", input=proof)["valid"]


def test_fork_proof_names_sender(vera):
    envelopes = [Sender().sign_message("first"), Sender().sign_message("second")]
    vera()("import", "--in", "-", input=encode_ndjson(envelopes))
    proof = vera().run_text("proof", "--fork", KEY, "--out", "-").stdout.encode()
    stdout = vera("other").run_text("verify-proof", "-", input=proof).stdout
    assert f"the sender {KEY} signed two histories" in stdout


def test_verify_lists_altered_line(vera):
    vera()("post", "hello, bob")
    log_path = vera().directory / "log.jsonl"
    log_path.write_bytes(log_path.read_bytes().replace(b"bob", b"eve"))
    stdout = vera().run_text("verify", code=1).stdout
    assert stdout.startswith("FAILED: ")
    assert re.search(r"(?m)^ERROR +LINE +DETAIL\naltered +1 ", stdout)


def test_repair_leaves_valid_log_unchanged(vera):
    vera()("post", "hello")
    assert vera().run_text("repair").stdout == "The log is valid; nothing was changed.\n"


def test_scenario_adds_liveness_column(vera):
    stdout = vera().run_text("scenario", "section-15.4", "--liveness", "0.9").stdout
    assert re.search(r"(?m)^CONDITION +YES +RESULT +POLICY +LIVENESS$", stdout)
    assert stdout.endswith("Every expectation holds.\n")


def test_mcp_config_prints_command_for_separate_directory(vera, tmp_path):
    agent_directory = tmp_path / "node-agents" / "cursor"
    stdout = vera().run_text("mcp", "config", "cursor").stdout
    assert f"Its directory is {agent_directory}\n" in stdout
    assert json.dumps(str(agent_directory)) in stdout


@pytest.mark.slow
class TestMembership:
    @pytest.fixture
    def member(self, team, vera):
        """An admin named `lead`, who has invited one other key."""
        lead = team.add_member("lead")
        vera("server")("grant", "--agent", lead.key, "--level", "admin", "--name", "lead")
        lead.sync()
        vera("guest")("join", vera("lead")("invite")["link"])
        team.root.sync()
        return lead

    def test_trust_indents_grants_under_issuer(self, member, vera):
        stdout = vera("server").run_text("trust").stdout
        assert re.search(rf"(?m)^\+- {re.escape(member.key)} lead +admin +granted$", stdout)
        assert re.search(rf"(?m)^ +\+- {re.escape(vera('guest').key)} +poster +invited", stdout)

    def test_revoke_lists_indirectly_affected_keys(self, member, vera):
        stdout = vera("server").run_text("revoke", "--agent", "lead", "--yes").stdout
        assert "This also affected 1 other key:" in stdout

    def test_revoke_without_terminal_needs_yes(self, member, vera):
        stderr = vera("server").run_text("revoke", "--agent", "lead", code=2).stderr
        assert "This would also affect 1 other key:" in stderr
        assert vera("server")("trust")["revoked"] == []
