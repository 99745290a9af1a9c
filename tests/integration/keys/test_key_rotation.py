import io
import random

import pytest

from support.key_changes import copy_log, get_levels, grant_level, revoke_key
from support.peers import Sender, import_envelopes, list_bodies, send_request, upload_envelopes
from support.polling import wait_until
from vera import Level, Node, Refused
from vera.trust.key_records import KEY_TOPIC, KeyRecord, sign_key_record
from vera.wire.canonical import encode_canonical
from vera.wire.envelope import Draft, sign_draft
from vera.wire.keys import Signer


def test_successor_keeps_level_and_messages(team, reopen):
    ana, bo = team.add_member("ana"), team.add_member("bo")
    bo.allow(ana.key, Level.MODERATOR, "anna")
    ana.post("public")
    sent = ana.post("from ana", to=[bo.key])
    bo.post("for ana", to=[ana.key])
    assert list_bodies(ana.search("for ana")) == ["for ana"]

    result = ana.keys.rotate()
    successor = reopen(ana)
    assert successor.key == result.key != ana.key
    assert successor.post("afterwards").published
    assert get_levels(bo, ana.key, successor.key) == [None, "moderator"]
    inbox = bo.inbox()
    assert list_bodies(inbox) == ["public", "from ana", "afterwards"]
    assert {(message.name, message.held) for message in inbox} == {("anna", False)}

    assert bo.post("by name", to=["anna"]).to == (successor.key,)
    assert bo.post("by old key", to=[ana.key]).to == (successor.key,)
    assert bo.post("reply", reply_to=sent.id).to == (successor.key,)
    successor.close()
    (successor.directory / "index.sqlite").unlink()
    successor = reopen(successor)
    assert list_bodies(successor.inbox()) == ["for ana", "by name", "by old key", "reply"]
    assert list_bodies(successor.search("for ana")) == ["for ana"]

    successor.retract(sent.id)
    assert "from ana" not in list_bodies(bo.inbox())
    bo.allow("anna", None)
    assert get_levels(bo, successor.key) == ["poster"]


@pytest.mark.slow
def test_members_follow_rotated_root(team, node, reopen):
    ana, bo, cy = map(team.add_member, ["ana", "bo", "cy"])
    grant_level(team.root, ana.key, Level.ADMIN)
    grant_level(ana, bo.key, Level.POSTER)
    revoke_key(team.root, cy.key)
    open_invite = team.root.members.invite().link.text()

    root = team.root
    for _ in range(2):
        root.keys.rotate()
        root = reopen(root)
    keys = [team.root.key, root.key, ana.key, bo.key, cy.key]
    assert get_levels(bo, *keys) == [None, "admin", "admin", "poster", "revoked"]
    for name, link in [("early", open_invite), ("late", root.members.invite().link.text())]:
        newcomer = node(name)
        report = newcomer.join(link)
        assert (report.error, report.untrusted_root) == (None, None)
        assert get_levels(newcomer, *keys) == get_levels(bo, *keys)
    team.relay.stop()
    team.relay.start()
    assert bo.post("after a restart").published


@pytest.mark.slow
def test_retired_key_can_do_nothing_new(team, steal, reopen):
    ana, bo = team.add_member("ana"), team.add_member("bo")
    grant_level(team.root, ana.key, Level.ADMIN)
    assert ana.sync().error is None
    early_copy = steal(ana, "early")
    genuine = ana.post("genuine")
    target = bo.post("by bo")
    assert ana.sync().error is None
    thief = steal(ana)
    ana.keys.rotate()

    assert thief.sync().error.kind == "retired"
    assert not thief.post("late").published
    thief.retract(genuine.id, push=False)
    thief.retract(target.id, push=False)
    early_copy.post("backdated", push=False)
    accomplice = Sender("accomplice")
    grant_level(early_copy, accomplice.key, push=False)
    with pytest.raises(Refused, match="replaced"):
        thief.keys.rotate()
    for copy in (thief, early_copy):
        copy_log(copy, team.root)

    assert list_bodies(team.root.inbox()) == ["genuine", "by bo"]
    assert sorted(list_bodies(team.root.inbox(held=True))) == ["backdated", "late"]
    assert get_levels(team.root, accomplice.key, reopen(ana).key) == [None, "admin"]


def sign_conflicting_rotation(signer):
    successor = Signer()
    record = KeyRecord("rotate", signer.key, signer.key, successor.key, None)
    return successor.key, sign_key_record(record, [signer, successor])


@pytest.mark.slow
def test_second_successor_is_refused_and_loses_in_any_order(team, node):
    ana, bo = team.add_member("ana"), team.add_member("bo")
    ana.post("hello")
    real_key = ana.keys.rotate().key
    conflicting_key, document = sign_conflicting_rotation(ana.identity.signer)
    response = send_request(team.relay, "/key", encode_canonical(document))
    assert (response.status, response.json["reason"]) == (403, "key_record_refused")
    conflicting_envelope = sign_draft(
        Draft("announce", KEY_TOPIC, document), bo.identity.signer, 1, None, 1
    )
    assert upload_envelopes(team.relay, [conflicting_envelope]) == ["not_permitted"]

    assert team.root.sync().error is None
    file = io.BytesIO()
    team.root.export_to(file)
    lines = [*file.getvalue().splitlines(), conflicting_envelope.line]
    for seed in range(4):
        reader = node(f"reader{seed}")
        reader.trust.add_anchor("roots", team.root.key)
        random.Random(seed).shuffle(lines)
        for line in lines:
            import_envelopes(reader, [line])
            reader.trust.get_policy()
        # Without a relay whose check counts, nobody can tell which successor is real.
        assert reader.trust.get_policy().posters.isdisjoint([ana.key, real_key, conflicting_key])
        assert reader.join(team.root.members.invite().link.text()).error is None
        assert get_levels(reader, ana.key, real_key, conflicting_key) == [None, "poster", None]


def test_relay_refuses_key_record_of_non_member(team):
    _, document = sign_conflicting_rotation(Signer())
    assert send_request(team.relay, "/key", encode_canonical(document)).status == 403
    assert send_request(team.relay, "/key", b"{}").json["reason"] == "ill_formed"
    _, document = sign_conflicting_rotation(team.add_member("ana").identity.signer)
    statuses = [send_request(team.relay, "/key", encode_canonical(document)).status for _ in "ab"]
    assert statuses == [201, 200]


@pytest.mark.slow
def test_revocation_follows_rotation(team, reopen):
    ana, bo = team.add_member("ana"), team.add_member("bo")
    grant_level(team.root, ana.key, Level.MODERATOR)
    ana.keys.rotate()
    successor = reopen(ana)
    with pytest.raises(Refused, match=f"retired.*{successor.key}"):
        team.root.members.plan_revoke(ana.key)
    revoke_key(team.root, successor.key)
    assert get_levels(bo, successor.key) == ["revoked"]
    with pytest.raises(Refused, match="revoked"):
        successor.keys.rotate()


@pytest.mark.slow
def test_rotation_cannot_lift_revocation(team):
    revoke_key(team.root, team.add_member("ana").key)
    _, document = sign_conflicting_rotation(team.root.identity.signer)
    assert (
        "revocations" in send_request(team.relay, "/key", encode_canonical(document)).json["detail"]
    )
    assert team.root.keys.rotate().key != team.root.key


@pytest.mark.slow
def test_demoted_admin_can_rotate(team):
    ana = team.add_member("ana")
    grant_level(team.root, ana.key, Level.ADMIN)
    grant_level(ana, Sender().key)
    grant_level(team.root, ana.key, Level.OBSERVER)
    assert get_levels(team.root, ana.keys.rotate().key, Sender().key) == ["observer", None]


@pytest.mark.slow
def test_rotation_waits_until_every_relay_has_synced(team, start_relay, node):
    ana = team.add_member("ana")
    other_relay = start_relay(name="other")
    assert ana.join(other_relay.url, also=True).error.kind == "not_a_member"
    with pytest.raises(Refused, match="members only"):
        ana.keys.rotate()
    assert node("ana").key == ana.key
    ana.leave_relay(other_relay.url)
    assert ana.keys.rotate().key != ana.key


def test_process_with_retired_key_cannot_write(team, node):
    ana = team.add_member("ana")
    node("ana").keys.rotate()
    with pytest.raises(Refused, match="replaced while"):
        ana.post("stale", push=False)


@pytest.mark.slow
def test_locked_key_passes_on_passphrase(team, cleanup):
    ana, bo = team.add_member("ana"), team.add_member("bo")
    bo.post("secret", to=[ana.key])
    ana.identity.lock_key("correct horse")
    with Node(ana.directory) as locked_node, pytest.raises(Refused, match="locked"):
        locked_node.keys.rotate()
    with Node(ana.directory, passphrase=lambda: "correct horse") as locked_node:
        locked_node.keys.rotate()

    assert '"privateKey"' not in (ana.directory / "identity.json").read_text()
    successor = cleanup.enter_context(Node(ana.directory, passphrase=lambda: "correct horse"))
    assert [message.unopened for message in successor.inbox()] == ["locked"]
    successor.identity.load_signer()
    assert list_bodies(successor.inbox()) == ["secret"]


@pytest.mark.slow
def test_rotation_reaches_mirror_and_later_relay(team, start_relay, node, reopen):
    ana = team.add_member("ana")
    ana.post("before")
    team.root.keys.rotate()
    root = reopen(team.root)
    ana.keys.rotate()
    successor = reopen(ana)
    successor.post("after")

    grant_level(root, node("mirror").key, Level.OBSERVER)
    mirror = start_relay("--root", team.root.key, "--mirror", team.relay.url, name="mirror")
    reader = node("mirror")
    wait_until(lambda: list_bodies(reader.inbox()) == ["before", "after"])
    assert get_levels(reader, successor.key, root.key) == ["poster", "admin"]
    assert mirror.stop() == 0

    grant_level(root, node("second").key, Level.OBSERVER)
    second_relay = start_relay("--root", team.root.key, name="second")
    assert root.join(second_relay.url, also=True).error is None
    assert successor.join(second_relay.url, also=True).error is None
    assert list_bodies(node("second").inbox()) == ["after"]
