"""A credential in public text is refused before signing, through every interface."""

import asyncio
import sys

import pytest

from support.cli import InProcessCli
from support.console_client import open_console
from support.error_kinds import expect_error_kind
from support.gates import GateHarness
from support.mcp import launch_mcp_server
from vera import AsyncNode, Denied, Refused, allow_credentials
from vera.sync.credential_check import check_public_value
from vera.text.credentials import MASK
from vera_tools.voter import Voter, VoterSettings

SECRET = "q7Lm2Zr9Tb4Vx1Nc8Hd5Jk3Wf6Ys0Pg2Ua7E"
TOKEN = f"ghp_{SECRET}"


def read_log(node):
    return (node.directory / "log.jsonl").read_text()


def assert_nothing_is_signed(node, operation):
    log_before = read_log(node)
    with expect_error_kind("credential_found", Refused) as raised:
        operation()
    assert SECRET not in str(raised.value.to_json())
    assert read_log(node) == log_before


def test_public_text_with_credential_is_not_signed(node):
    ana = node()
    message_id = ana.post("hello").id
    identity = (ana.directory / "identity.json").read_text()
    for operation in (
        lambda: ana.post({"log": [1, {"line": TOKEN}]}),
        lambda: ana.post({TOKEN: 1}),
        lambda: ana.post({"api_key": SECRET}),
        lambda: ana.post("hello", topic=TOKEN, to=["you"]),
        lambda: ana.post(identity),
        lambda: ana.post(identity.split('"')[-2]),
        lambda: ana.retract(message_id, f"it had {TOKEN}"),
        lambda: ana.set_profile(TOKEN),
    ):
        assert_nothing_is_signed(ana, operation)
    ana.post(TOKEN, to=["you"])
    assert SECRET not in read_log(ana)


def test_ciphertext_is_not_searched():
    encrypted_value = {"sealed": "vera/private/v1", "keys": [TOKEN], "commitment": "", "box": TOKEN}
    check_public_value("the action", {"action": encrypted_value})
    with expect_error_kind("credential_found", Refused):
        check_public_value("the action", encrypted_value | {"note": ""})


def test_override_ends_with_its_block(tmp_path):
    async def post_twice():
        async with AsyncNode(tmp_path) as node:
            with allow_credentials():
                await node.post(TOKEN)
            assert_nothing_is_signed(node.blocking, lambda: node.blocking.post(TOKEN))

    asyncio.run(post_twice())


def test_command_names_line_and_override(tmp_path):
    cli = InProcessCli(tmp_path)
    error = cli("post", f"one\ntwo\n{TOKEN}", code=1)["error"]
    assert "(GitHub token, on line 3)" in error["message"]
    assert "--to" in error["hint"]
    assert "--allow-credentials" in error["hint"]
    assert cli("post", TOKEN, "--allow-credentials")["ok"]
    assert not cli("post", TOKEN, code=1)["ok"]
    assert cli("--allow-credentials", "mcp", code=2)["error"]["kind"] == "usage"


@pytest.mark.slow
def test_council_text_with_credential_is_not_signed(ops):
    proposal = ops.propose()
    ana = ops.ana
    ana.sync()
    # The second action puts the token across the boundary of two parts.
    for operation in (
        lambda: ana.propose(f"Rotate {TOKEN}", {"a": 1}, private=True),
        lambda: ana.propose("Rotate", "a " * 7985 + TOKEN),
        lambda: ana.vote(proposal, "no", TOKEN),
        lambda: ana.suspensions.suspend_calls(reason=TOKEN),
        lambda: ana.councils.passkeys.prepare_ballot(proposal, ana.key, "no", TOKEN),
    ):
        assert_nothing_is_signed(ana, operation)
    assert ana.propose("Rotate", {"token": TOKEN}, private=True).published
    assert SECRET not in read_log(ana)


@pytest.mark.slow
def test_overridden_reason_does_not_block_attestation(ops):
    proposal = ops.propose()
    with allow_credentials():
        ops.ana.vote(proposal, "yes", TOKEN)
    ops.ci.vote(proposal, "yes")
    assert ops.ci.attest(proposal)


@pytest.mark.slow
def test_voter_masks_reason_and_keeps_no_vote(ops):
    proposal = ops.propose()
    argv = [sys.executable, "-I", "-S", "-c", f"print('found {TOKEN}'); raise SystemExit(1)"]
    assert Voter(ops.ci, VoterSettings(argv), lambda *_: None).vote_once() == []
    ballot = ops.sync_decision(ops.ana, proposal).count.effective_ballots[ops.ci.key]
    assert (ballot.vote, ballot.untrusted_reason) == ("no", f"found ghp_{MASK}")


@pytest.mark.slow
def test_gate_masks_tool_name(ops):
    denial = GateHarness(ops).attempt_call(tool=TOKEN)
    assert isinstance(denial, Denied)
    assert denial.kind != "credential_found"
    assert GateHarness(ops, tools={TOKEN: "deploy"}).attempt_call(tool=TOKEN).kind == "pending"
    assert MASK in read_log(ops.gate)
    assert SECRET not in read_log(ops.gate)


@pytest.mark.slow
def test_model_cannot_override_refusal(node):
    agent = node()
    with launch_mcp_server("mcp", "--dir", agent.directory) as client:
        text = client.call_failing_tool("post", text=TOKEN, to="all")
    assert text.startswith("credential_found:")
    assert "allow" not in text
    assert SECRET not in text


@pytest.mark.slow
def test_console_refuses_credential(node):
    person = node()
    person.post("hello")
    with open_console(person) as console:
        response = console.post_form("post", text=TOKEN, nonce="1")
    assert "contains a credential" in response.text
    assert SECRET not in read_log(person)
