"""Cards, history, time-limited approvals and suspensions, in the console and in the terminal."""

import json
import re

import pytest

from support.cli import InProcessCli, run_in_process
from support.gates import GateHarness
from support.terminal import Terminal
from vera import limits

TOKEN = "ghp_" + "aB3dE6gH9jK2mN5pQ8sT1vW4yZ7cF0hJ3kL6"


@pytest.fixture(scope="module")
def proposals(council, gate):
    ran = gate.approve_call(to="ran")
    assert gate.attempt_call(to="ran") == "ran"
    refused = gate.propose_call(to="refused")
    council.ana.vote(refused, "no")
    unanswered = council.propose("unanswered", lifetime_ms=1)
    secret = gate.propose_call(council.bot2, to="secret", note=TOKEN)
    council.ana.sync()
    return {"ran": ran, "refused": refused, "unanswered": unanswered, "secret": secret}


def list_history(console, proposals, query):
    digests = re.findall(r'id="row-(\w+)"', console.get_page(f"history?{query}").body)
    return {name for name, digest in proposals.items() if digest in digests}


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("outcome=ran", {"ran"}),
        ("outcome=refused", {"refused"}),
        ("outcome=unanswered", {"unanswered"}),
        ("agent=BOT2", {"secret"}),
        ("agent=bot2&outcome=ran", set()),
        ("until=2001-01-01", set()),
        ("since=9999-12-31", set()),
        ("since=2001-01-01&until=9999-12-31", {"ran", "refused", "unanswered", "secret"}),
    ],
)
def test_history_is_filtered(console, proposals, query, expected):
    assert list_history(console, proposals, query) == expected


def test_history_names_the_voters(console, proposals):
    assert re.search("approved by (ana, ci|ci, ana)", console.read_text("history?outcome=ran"))
    assert "refused by ana" in console.read_text("history?outcome=refused")


def test_history_search_continues_after_its_limit(console, proposals, monkeypatch):
    monkeypatch.setattr(limits, "MAX_HISTORY_SCAN_DECISIONS", 1)
    assert "outcome=ran&amp;skip=1" in console.get_page("history?outcome=ran").body


def test_date_filter_is_not_subject_to_the_scan_limit(console, proposals, monkeypatch):
    monkeypatch.setattr(limits, "MAX_HISTORY_SCAN_DECISIONS", 1)
    assert "No decision matches" in console.read_text("history?until=2001-01-01")


def test_unknown_nested_path_leads_to_an_error_page_with_working_links(console):
    assert console.get_page("history/a/").headers["Location"] == "../../not-found"
    assert console.get_page("not-found").status == 404


def test_id_prefix_opens_the_card(console, proposals):
    response = console.get_page(f"history?id={proposals['ran'][:8]}")
    assert response.headers["Location"] == f"decision?id={proposals['ran']}"


@pytest.mark.parametrize(
    ("query", "expected_text"),
    [("id=00000000", "no proposal here"), ("since=x", "must be a date"), ("outcome=x", "one of")],
)
def test_bad_filter_is_explained_on_the_page(console, query, expected_text):
    assert expected_text in console.read_text(f"history?{query}")


def test_page_has_a_credential_only_when_revealed(console, proposals):
    path = f"decision?id={proposals['secret']}"
    for masked_path in (path, "", "history"):
        assert TOKEN not in console.read_text(masked_path)
    assert TOKEN in console.read_text(f"{path}&reveal=1")


def test_terminal_has_a_credential_only_when_revealed(council, proposals):
    arguments = ("tally", proposals["secret"], "--dir", council.ana.directory)
    masked_output = run_in_process(*arguments).stdout
    assert TOKEN not in masked_output
    assert "--reveal" in masked_output
    assert TOKEN in run_in_process(*arguments, "--reveal").stdout


def test_proposal_list_has_the_summary(council, proposals):
    output = run_in_process("proposals", "--dir", council.ana.directory).stdout
    assert 'asks to call: send to="refused"' in output
    assert TOKEN not in output


@pytest.mark.parametrize(
    ("changes", "expected_text"),
    [({}, "A valid trail: approved, and 1 call ran"), ({"receipts": []}, "Not valid")],
)
def test_dropped_trail_gets_a_verdict(council, console, proposals, changes, expected_text):
    trail = council.ana.trails.export_trail(proposals["ran"])
    assert expected_text in console.upload_file("verify", json.dumps(trail | changes)).text


@pytest.mark.slow
def test_oversized_file_gets_an_error_page(console):
    response = console.upload_file("verify", " " * (limits.MAX_USER_FILE_BYTES + 1))
    assert "larger than 16 MiB" in response.text


def test_tally_names_the_missing_domain(council, console):
    proposal = council.propose("two domains")
    for voter in (council.bot, council.bot2, council.ana):
        voter.vote(proposal, "yes")
    text = console.read_text(f"decision?id={proposal}")
    assert "3 approvals; still needs 1 approval from infra" in text


@pytest.mark.slow
def test_timed_approval_covers_calls_until_revoked(council, console, gate):
    proposal = gate.propose_call(to="timed", note="a")
    council.ana.sync()
    assert "exactly these arguments" in console.read_text(f"decision?id={proposal}")
    assert 'any value of "note"' in console.read_text(f"decision?id={proposal}&vary_0=1")
    response = console.post_form("approve-similar", proposal=proposal, vary_0="1")
    approval = re.search(r"id=(\w+)", response.headers["Location"])[1]
    frame = council.ci.councils.framed(council.sync_decision(council.ci, approval))
    assert '| what: send to="timed" [ANY note]' in frame
    council.ci.vote(approval, "yes")
    assert gate.attempt_call(to="timed", note="b") == "ran"
    council.ana.sync()
    assert "Running without a vote" in console.read_text()
    console.post_form("revoke-approval", proposal=approval)
    assert gate.attempt_call(to="timed", note="c") != "ran"
    assert "Running without a vote" not in console.read_text()


@pytest.mark.slow
def test_vote_command_shows_the_scope_before_signing(council, gate):
    proposal = gate.propose_call(to="terminal", note="x\n" * 100)
    arguments = ("vote", proposal, "yes", "--for", "30m", "--dir", council.ci.directory)
    with Terminal(*arguments) as terminal:
        terminal.expect_output(r"(?s)In short:.*to=\"terminal\".*exactly these.*calls like it\?")
    assert council.ci.key not in council.ci.tally(proposal).count.effective_ballots
    result = json.loads(run_in_process(*arguments, "--yes", "--json").stdout)
    assert result["approval"]["state"] == "open"


@pytest.mark.slow
def test_locked_node_lists_timed_approval_only_with_passphrase(ops, tmp_path):
    proposal = GateHarness(ops).propose_call(to="locked")
    vera = InProcessCli(ops.ci.directory)
    vera("vote", proposal, "yes", "--for", "30m", "--yes")
    passphrase_path = tmp_path / "passphrase"
    passphrase_path.write_text("correct horse")
    vera("lock", "--passphrase-file", passphrase_path)

    assert "approvals are not listed" in vera.run_text("capability", "list").stderr
    unlocked = vera.run_text("capability", "list", "--passphrase-file", passphrase_path, "--json")
    assert (len(json.loads(unlocked.stdout)["capabilities"]), unlocked.stderr) == (1, "")


@pytest.mark.parametrize("arguments", [("no", "--for", "30m"), ("yes", "--vary", "to")])
def test_vote_command_refuses_contradictory_options(council, proposals, arguments):
    directory = council.ci.directory
    run_in_process("vote", proposals["secret"], *arguments, "--yes", "--dir", directory, code=2)


def test_suspension_stops_an_approved_call_until_resumed(council, console, gate):
    gate.approve_call(to="suspended")
    console.post_form("suspend", council=council.id, reason="an incident")
    assert "an incident" in console.read_text()
    assert gate.attempt_call(to="suspended") != "ran"
    console.post_form("resume", council=council.id)
    assert "is suspended" not in console.read_text()
    assert gate.attempt_call(to="suspended") == "ran"
