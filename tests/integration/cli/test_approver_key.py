"""A key with a seat in the domain `human` is locked before it is used."""

import json

import pytest

from support.councils import build_charter_toml
from support.faults import WRONG_CLOCK, inject_child_fault
from support.mcp import launch_mcp_server
from support.terminal import Terminal

PASSPHRASE = "correct horse"


@pytest.fixture(autouse=True)
def require_locked_keys(monkeypatch):
    monkeypatch.delenv("VERA_ALLOW_UNLOCKED")


@pytest.fixture(
    params=[
        pytest.param("create", marks=pytest.mark.slow),
        pytest.param("trust", marks=pytest.mark.slow),
        "vote",
    ]
)
def command(request, council, tmp_path):
    """The arguments of a command that uses a council seat."""
    if request.param == "create":
        charter_path = tmp_path / "next.toml"
        charter_path.write_text(build_charter_toml(council.seats))
        return "council", "create", "--file", charter_path
    if request.param == "trust":
        return "council", "trust", council.id
    return "vote", council.propose(), "yes", "--yes"


def is_locked(node):
    return "privateKey" not in json.loads((node.directory / "identity.json").read_text())


def test_command_is_refused_without_a_passphrase(council, vera, command):
    original_log = council.relay.log.read_bytes()
    error = vera("ana")(*command, code=1)["error"]
    assert error["kind"] == "key_unlocked"
    assert "--yes" not in str(error)
    assert "VERA_ALLOW_UNLOCKED" not in str(error)
    assert council.relay.log.read_bytes() == original_log


def test_command_locks_key_with_passphrase_file(council, vera, command, passphrase_file):
    vera("ana")(*command, "--passphrase-file", passphrase_file)
    assert is_locked(council.ana)


def test_command_leaves_key_of_another_domain_unlocked(council, vera, command):
    vera("ci")(*command)
    assert not is_locked(council.ci)


def test_environment_variable_disables_locking(council, vera, monkeypatch):
    monkeypatch.setenv("VERA_ALLOW_UNLOCKED", "1")
    assert vera("ana")("vote", council.propose(), "yes", "--yes")["published"]
    assert not is_locked(council.ana)


def test_vote_without_terminal_suggests_no_bypass(council, vera):
    process = vera("ci").run_text("vote", council.propose(), "yes", code=2)
    assert "--yes" not in process.stderr


def test_console_does_not_start_with_unlocked_approver_key(council, cli):
    assert cli("ana")("console", "--port", 0, code=1)["error"]["kind"] == "key_unlocked"


@pytest.mark.slow
def test_model_cannot_vote_with_approver_key(council):
    with launch_mcp_server("mcp", "--dir", council.ana.directory, "--vote", council.id) as client:
        error_text = client.call_failing_tool("vote", proposal=council.propose(), vote="yes")
    assert "key_unlocked" in error_text


@pytest.mark.slow
def test_terminal_prompts_for_new_passphrase(council):
    with Terminal("--dir", council.ana.directory, "vote", council.propose(), "yes") as terminal:
        terminal.expect_output("New passphrase")
        terminal.type_line(PASSPHRASE)
        terminal.expect_output("Repeat")
        terminal.type_line(PASSPHRASE)
        terminal.expect_output(r"Vote yes\?")
        terminal.type_line("y")
        terminal.expect_output("Voted yes")
    assert is_locked(council.ana)


@pytest.mark.parametrize(
    ("skew_minutes", "expects_warning"),
    [(10, True), pytest.param(0, False, marks=pytest.mark.slow)],
)
def test_voter_is_warned_only_of_clock_skew(council, cli, tmp_path, skew_minutes, expects_warning):
    proposal = council.propose()
    with inject_child_fault(WRONG_CLOCK.format(minutes=skew_minutes), tmp_path):
        stderr = cli("ci").run_text("vote", proposal, "yes", "--yes").stderr
    assert ("s ahead of that of" in stderr) == expects_warning


@pytest.mark.slow
def test_mismatched_new_passphrase_is_requested_again(node):
    owner = node()
    with Terminal("--dir", owner.directory, "lock") as terminal:
        terminal.expect_output("New passphrase")
        terminal.type_line(PASSPHRASE)
        terminal.expect_output("Repeat")
        terminal.type_line("mistyped")
        terminal.expect_output(r"do not match.\s+New passphrase")
    assert not is_locked(owner)
