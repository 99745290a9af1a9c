"""Nodes that join several relays, and relays that mirror each other."""

import pytest

from support.malicious_relay import MaliciousRelay
from support.peers import (
    Sender,
    encode_ndjson,
    forge_envelope,
    list_bodies,
    send_request,
    upload_envelopes,
)
from support.polling import read_metric, wait_until
from support.sync_scenarios import allow_senders
from vera import Level

pytestmark = pytest.mark.slow


def read_sorted_lines(relay):
    return sorted(relay.log.read_bytes().splitlines())


def restart_with_options(relay, *options):
    relay.stop()
    relay.options = [*relay.options, *options]
    relay.start()


def is_mirror_healthy(mirror, source):
    return read_metric(mirror, "vera_mirror_ok", url=source.url) == 1


def upload_fork(first_relay, second_relay):
    """Upload a different second message of one sender to each relay, and return that sender."""
    sender = Sender("forked")
    common_envelope, first_branch = sender.sign_messages(2)
    sender.continue_from(common_envelope)
    upload_envelopes(first_relay, [common_envelope, first_branch])
    upload_envelopes(second_relay, [common_envelope, sender.sign_message("second branch")])
    return sender


def test_node_with_two_relays_tolerates_outage_of_one(relay, start_relay, node, cli):
    second_relay = start_relay("--open", name="second")
    writer = node("writer")
    reader = allow_senders(node("reader"), writer)
    for member in (writer, reader):
        member.join(relay.url)
        member.join(second_relay.url, also=True)
    writer.post("before the outage")

    relay.stop()
    process = cli("writer").run_text("post", "during the outage")
    assert ": published" in process.stdout
    assert f"warning: cannot reach {relay.url}" in process.stderr
    inbox = reader.inbox()
    assert inbox.error is None
    assert list_bodies(inbox) == ["before the outage", {"text": "during the outage"}]

    relay.start()
    writer.sync()
    assert read_sorted_lines(relay) == read_sorted_lines(second_relay)
    assert len(reader.inbox().messages) == 2


def test_audit_proves_fork_across_two_relays(relay, start_relay, cli, tmp_path):
    second_relay = start_relay("--open", name="second")
    sender = upload_fork(relay, second_relay)
    output = cli()("audit", relay.url, second_relay.url, "--evidence", tmp_path / "evidence")
    [fork] = [finding for finding in output["findings"] if finding["kind"] == "fork"]
    assert fork["fault"] == "sender"
    assert cli()("verify-proof", fork["proof"])["key"] == sender.key


def test_mutual_mirrors_deliver_both_branches_of_fork(relay, start_relay, node, cli, tmp_path):
    second_relay = start_relay("--open", name="second")
    forked_sender = upload_fork(relay, second_relay)
    honest_sender = Sender("honest")
    upload_envelopes(relay, honest_sender.sign_messages(3))
    restart_with_options(relay, "--mirror", second_relay.url)
    restart_with_options(second_relay, "--mirror", relay.url)
    upload_envelopes(second_relay, Sender("late").sign_messages(2))
    wait_until(lambda: len(read_sorted_lines(relay)) == 8)
    wait_until(lambda: read_sorted_lines(second_relay) == read_sorted_lines(relay))

    node().join(relay.url)
    cli()("proof", f"--fork={forked_sender.key}", "--out", tmp_path / "fork.json")
    assert cli("verifier")("verify-proof", tmp_path / "fork.json")["seq"] == 2
    cli()("proof", f"--fork={honest_sender.key}", "--out", tmp_path / "none.json", code=1)


def test_mirror_copies_only_authentic_envelopes_up_to_two_branches(start_relay, cleanup):
    branches = [Sender().sign_message(index) for index in range(4)]
    authentic = Sender("honest").sign_message()
    forged = forge_envelope(authentic, body="forged")
    source = cleanup.enter_context(MaliciousRelay([*branches, forged, authentic]))
    mirror = start_relay("--open", "--mirror", source.url)
    expected_log = encode_ndjson([*branches[:2], authentic])
    wait_until(lambda: send_request(mirror, "/log").body == expected_log)
    wait_until(lambda: is_mirror_healthy(mirror, source))


def test_mirror_stops_at_rewritten_source_until_accepted(start_relay, cleanup):
    *initial_log, later_envelope = Sender().sign_messages(4)
    source = cleanup.enter_context(MaliciousRelay(initial_log))
    mirror = start_relay("--open", "--mirror", source.url)
    wait_until(lambda: len(read_sorted_lines(mirror)) == 3)
    wait_until(lambda: is_mirror_healthy(mirror, source))

    source.log = [*reversed(initial_log), later_envelope]
    wait_until(lambda: not is_mirror_healthy(mirror, source))
    assert len(read_sorted_lines(mirror)) == 3
    assert list(mirror.directory.glob("relay/evidence/*.json"))

    restart_with_options(mirror, "--accept", source.url)
    wait_until(lambda: later_envelope.line in read_sorted_lines(mirror))


def test_mirror_copies_earlier_messages_of_newly_allowed_key(relay, start_relay, node):
    allowed_sender, other_sender = Sender("allowed"), Sender("other")
    allow_senders(node("mirror"), allowed_sender)
    allowed_envelope = allowed_sender.sign_message()
    upload_envelopes(relay, [*other_sender.sign_messages(2), allowed_envelope])
    mirror = start_relay("--public", "--mirror", relay.url, name="mirror")
    wait_until(lambda: read_sorted_lines(mirror) == [allowed_envelope.line])
    allow_senders(node("mirror"), other_sender)
    wait_until(lambda: read_sorted_lines(mirror) == read_sorted_lines(relay))


def start_team_mirror(team, start_relay, mirror_node, access_option):
    plan = team.root.members.plan_grant(mirror_node.key, Level.OBSERVER)
    team.root.members.apply_change(plan)
    options = (access_option, f"--root={team.root.key}", "--mirror", team.relay.url)
    return start_relay(*options, name=mirror_node.directory.name)


def test_private_mirror_replaces_stopped_relay(team, start_relay, node):
    member, mirror_node = team.add_member("member"), node("mirror")
    member.post("before the outage")
    mirror = start_team_mirror(team, start_relay, mirror_node, "--private")
    wait_until(lambda: read_sorted_lines(mirror) == read_sorted_lines(team.relay))
    team.relay.stop()
    member.join(mirror.url, also=True)
    assert member.post("after the outage").published
    assert list_bodies(mirror_node.inbox()) == ["before the outage", "after the outage"]


def test_public_mirror_does_not_copy_private_relay(team, start_relay, node):
    team.add_member("member").post("confidential")
    mirror = start_team_mirror(team, start_relay, node("mirror"), "--public")
    wait_until((mirror.directory / "relay" / "state.sqlite").exists)
    assert read_sorted_lines(mirror) == []
    assert not is_mirror_healthy(mirror, team.relay)
