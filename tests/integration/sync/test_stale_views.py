"""Membership and witness checks when a node's view is out of date, replayed or restored."""

import pytest

from support.malicious_relay import MaliciousRelay
from support.peers import Sender, import_envelopes, send_request
from support.polling import wait_until
from support.servers import StubServer
from support.sync_scenarios import back_up_relay, restore_relay
from vera import Level, Refused, limits
from vera.admission.examiner import Examiner
from vera.errors import Invalid
from vera.sync.client.connection import Connection
from vera.system.clock import get_time_ms
from vera.transparency.checkpoint import Quorum
from vera.trust import admission_records, permits
from vera.wire import authorization, discovery, keys
from vera.wire.signed_notes import WITNESS_SIGNATURE_TYPE, Verifier

pytestmark = pytest.mark.slow


def grant_level(issuer, key, level, expires_at=None):
    return issuer.members.apply_change(issuer.members.plan_grant(key, level, expires_at))


def revoke_key(issuer, key):
    return issuer.members.apply_change(issuer.members.plan_revoke(key))


def test_admin_is_revoked_only_after_its_revocations_are_synced(team):
    admin, member = team.add_member("admin"), team.add_member("member")
    grant_level(team.root, admin.key, Level.ADMIN)
    revoke_key(admin, member.key)
    team.relay.stop()
    with pytest.raises(Refused, match="cannot remove admin"):
        team.root.members.plan_revoke(admin.key)
    team.relay.start()
    assert member.key in team.root.members.plan_revoke(admin.key).reissued_revocations


def test_commands_do_not_trust_copied_discovery_document(team, cli):
    member, run_command = team.add_member("member"), cli("member")
    document = send_request(team.relay, discovery.PATH).body
    with StubServer(lambda request: (200, document)) as server:
        assert run_command("audit", server.url, code=1)["error"]["kind"] == "not_a_member"
        assert "another address" in run_command.run_text("pull", "--url", server.url, code=1).stderr
    assert not any(authorization.HEADER in request.headers for request in server.requests)
    assert [relay.url for relay in member.relays.list_relays()] == [team.relay.url]
    assert run_command("audit", team.relay.url)["ok"]


def test_sync_does_not_move_relay_to_copied_discovery_document(node):
    member = node()
    with MaliciousRelay() as relay, StubServer(relay.respond) as copy:
        member.join(relay.url)
        with pytest.raises(Refused, match="another address"):
            member.sync(copy.url)
    assert [joined.url for joined in member.relays.list_relays()] == [relay.url]


def test_relay_without_public_url_accepts_only_signatures_for_own_addresses(team):
    def fetch_status(signed_url):
        header = authorization.sign_request(
            team.root.node_directory.signer,
            team.relay.key,
            signed_url,
            authorization.READ_SCOPE,
            get_time_ms(),
        )
        return send_request(team.relay, "/log", None, {authorization.HEADER: header}).status

    assert fetch_status("http://localhost:1") == 200
    assert fetch_status("http://a.test") == 401


def test_invited_member_can_join_second_relay(team, start_relay):
    member = team.add_member("member")
    second_relay = start_relay("--private", "--root", team.root.key, name="second")
    assert team.root.join(second_relay.url, also=True).error is None
    assert member.join(second_relay.url, also=True).error is None


def test_accept_restores_lost_invite_receipt(team, node):
    first_link = team.root.members.invite().link.text()
    second_link = team.root.members.invite().link.text()
    back_up_relay(team.relay)
    node("early").join(first_link)
    team.root.sync()
    restore_relay(team.relay)
    node("late").join(second_link)
    assert team.root.accept_relay().refused == 0
    with pytest.raises(Refused, match="has been used"):
        node("third").join(first_link)


def test_new_root_option_replaces_previous_root(start_relay, node):
    old_root, new_root = node("old"), node("new")
    relay = start_relay("--private", "--root", old_root.key)
    relay.stop()
    relay.options += ("--root", new_root.key)
    relay.start()
    assert not old_root.join(relay.url).pulled
    assert new_root.join(relay.url).pulled
    assert grant_level(new_root, old_root.key, Level.POSTER).published


def test_node_without_root_signs_no_permit(node):
    member = node()
    with MaliciousRelay() as relay:
        member.join(relay.url)
        with pytest.raises(Refused, match="no configured root"):
            member.members.plan_revoke(Sender().key)


def record_granted_application(relay, operator, applicant, request_id):
    request = {"requestId": request_id, "joinKey": applicant.key}
    challenge = {"requestId": request_id, "challenge": {"windowMs": 99_999}}
    bind = admission_records.sign_bind(applicant.node_directory.signer, request_id)
    verdict = admission_records.sign_verdict(
        operator.node_directory.signer, request_id, "granted", applicant.key
    )
    with Connection(relay.url, operator.node_directory.identity) as connection:
        connection.send_post("/admission/request", admission_records.add_stamp(request))
        connection.send_post("/admission/challenge", challenge, signed=True)
        connection.send_post("/admission/bind", admission_records.add_stamp(bind))
        connection.send_post("/admission/verdict", verdict, signed=True)


def test_verdict_of_revoked_operator_is_rejected(team, node):
    operator, applicant = team.add_member("operator"), node("applicant")
    root_directory = team.root.node_directory
    root_directory.trust_files.add_trust_anchor("operators", operator.key)
    request_id = "A" * 20
    record_granted_application(team.relay, operator, applicant, request_id)
    with team.root.sync_service.open_connection(team.relay.url) as connection:
        assert Examiner(root_directory, connection).get_passed_key(request_id) == applicant.key
        revoke_key(team.root, operator.key)
        with pytest.raises(Invalid, match="not a trusted operator"):
            Examiner(root_directory, connection).get_passed_key(request_id)


def test_pull_requires_recent_cosignature_of_recent_size(node, monkeypatch):
    witness = keys.Signer()
    verifier = Verifier("w", WITNESS_SIGNATURE_TYPE, witness.key)
    reader = node()
    reader.node_directory.trust_files.require_witnesses(Quorum.from_keys([str(verifier)]))

    def cosign_checkpoint(checkpoint, timestamp_seconds):
        relay.witnessed = [checkpoint.note.add_signature(witness, verifier, timestamp_seconds)]

    with MaliciousRelay() as relay:
        empty_checkpoint = relay.checkpoint
        relay.log = Sender().sign_messages(3)
        cosign_checkpoint(empty_checkpoint, get_time_ms() // 1000)
        assert reader.join(relay.url).error is None
        assert reader.sync().error is None

        later_ms = get_time_ms() + 2 * limits.MAX_WITNESS_AGE_MS
        monkeypatch.setattr("vera.sync.session.get_time_ms", lambda: later_ms)
        cosign_checkpoint(empty_checkpoint, later_ms // 1000)
        assert not reader.sync().pulled
        cosign_checkpoint(relay.checkpoint, later_ms // 1000)
        assert reader.sync().pulled
        cosign_checkpoint(relay.checkpoint, 2**62)  # Dated in the far future.
        assert not reader.sync().pulled


def test_invite_without_effect_is_not_spent(team, node):
    newcomer = node("newcomer")
    link = team.root.members.invite().link.text()
    expires_at = get_time_ms() + 300
    grant_level(team.root, newcomer.key, Level.POSTER, expires_at)
    wait_until(lambda: get_time_ms() > expires_at)
    with pytest.raises(Refused, match="override the invite"):
        newcomer.join(link)
    assert node("other").join(link).error is None


def test_encryption_to_revoked_key_is_refused(team):
    member, revoked_member = team.add_member("member"), team.add_member("revoked")
    question = team.root.post("question", to=[member.key, revoked_member.key])
    revoke_key(team.root, revoked_member.key)
    member.sync()
    assert member.post("answer", reply_to=question.id).to == (team.root.key,)
    with pytest.raises(Refused, match="was revoked"):
        member.post("answer", to=[revoked_member.key])


def test_receipt_from_unknown_key_does_not_invalidate_trust_cache(node):
    reader, sender = node(), Sender()
    cached_trust = reader.node_directory.get_policy().trust
    receipt = permits.sign_redemption(keys.Signer(), sender.signer, sender.key)
    import_envelopes(reader, [sender.sign_message(receipt, topic=permits.RECEIPT_TOPIC)])
    assert reader.node_directory.get_policy().trust is cached_trust
