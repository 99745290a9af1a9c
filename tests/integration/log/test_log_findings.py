"""Gaps, forks and invalid signatures that a sender caused. They are findings, not errors."""

import pytest

from support.log_edits import append_unsigned_envelope
from support.peers import Sender, import_envelopes, list_problem_kinds

GAP_SENDER_KEY = Sender("gap").key
FORK_SENDER_KEY = Sender("fork").key


def list_finding_kinds(node):
    return [finding.kind for finding in node.verify().findings.items]


@pytest.fixture(scope="module")
def complete_chain():
    return Sender("gap").sign_messages(5)


@pytest.fixture
def reader(node, complete_chain):
    """A node with seq 2 and 5 of `complete_chain`, and with another sender's fork at seq 2."""
    fork_sender = Sender("fork")
    common_ancestor = fork_sender.sign_message("ancestor")
    first_branch = fork_sender.sign_message("first branch")
    fork_sender.continue_from(common_ancestor)
    second_branch = fork_sender.sign_message("second branch")
    reader = node()
    import_envelopes(
        reader, [complete_chain[1], complete_chain[4], common_ancestor, first_branch, second_branch]
    )
    return reader


def test_verify_reports_irregular_chains_as_findings(reader):
    report = reader.verify()
    findings = report.findings.sort_by_line()
    assert report.ok
    assert [(finding.kind, finding.sender, finding.seq) for finding in findings] == [
        ("gap", GAP_SENDER_KEY, 1),
        ("gap", GAP_SENDER_KEY, 3),
        ("fork", FORK_SENDER_KEY, 2),
    ]


def test_peers_reports_irregular_chains(reader):
    gap_peer, fork_peer, *_ = reader.peers()
    assert gap_peer.missing == 3
    assert gap_peer.forked_at is None
    assert fork_peer.missing == 0
    assert fork_peer.forked_at == 2


def test_inbox_marks_messages_of_forked_sender(reader):
    messages = reader.inbox(held=True).messages
    assert [message.forked for message in messages] == [False, False, True, True, True]


def test_import_of_missing_envelopes_clears_gap(reader, complete_chain):
    import_envelopes(reader, complete_chain)
    assert list_finding_kinds(reader) == ["fork"]


@pytest.mark.parametrize("is_reversed", [False, True])
def test_mismatched_prev_is_fork(node, is_reversed):
    reader = node()
    sender = Sender()
    lines = [sender.sign_message().line, sender.sign_raw_fields(seq=2, prev="0" * 64)]
    if is_reversed:
        lines.reverse()
    for line in lines:
        import_envelopes(reader, [line])
    assert list_finding_kinds(reader) == ["fork"]
    assert reader.peers()[0].forked_at == 2


def test_invalid_signature_is_accepted_only_with_successor(node):
    reader = node()
    sender = Sender()
    unsigned_envelope = append_unsigned_envelope(sender)
    assert import_envelopes(reader, [unsigned_envelope]).rejected == 1
    assert import_envelopes(reader, [unsigned_envelope, sender.sign_message()]).accepted == 2
    report = reader.verify()
    assert report.ok
    assert list_problem_kinds(report.findings) == [("vouched_bad_signature", 1)]
