"""Grants, revocations and trust bundles."""

import json

import pytest

from support.commons_scenario import can_post, catch_refusal_kind, grant_level, revoke_key
from support.peers import Sender, import_envelopes, list_bodies, upload_envelopes
from support.polling import wait_until
from support.terminal import Terminal
from vera import InputError, Level, StoreError
from vera.directory import node_directory, trust_cache
from vera.errors import Invalid
from vera.system.clock import get_time_ms
from vera.trust import permits

pytestmark = pytest.mark.slow


@pytest.fixture
def sender():
    return Sender()


@pytest.fixture
def offline_root(node, sender):
    """A root node that has joined no relay and has granted `Level.POSTER` to `sender`."""
    root = node()
    root.members.apply_change(root.members.plan_grant(sender.key, Level.POSTER))
    return root


@pytest.fixture
def bundle_path(vectors):
    return vectors / "agent-commons/trust-bundle.json"


def test_join_without_invite_trusts_no_root(start_relay, node, cli):
    relay = start_relay("--public")
    root_key = node("server").key
    member = node("member")
    member.join(relay.url)
    hint = cli("member")("post", "hello", code=1)["error"]["hint"]
    assert "invite" in hint
    assert f"vera grant --agent {member.key}" in hint
    cli("server")("grant", "--agent", member.key, "--level", "poster")
    cli("member")("push")

    reader = cli("reader")
    assert f"vera trust --root {root_key}" in reader.run_text("join", "--url", relay.url).stdout
    assert reader("inbox")["held"] == 1
    levels = reader("trust", "--root", root_key)["levels"]
    assert levels == {root_key: "admin", member.key: "poster"}
    assert len(reader("inbox")["messages"]) == 1


def test_revoking_admin_requires_confirmation(team, node, cli):
    admin = team.add_member("admin")
    grant_level(team.root, admin.key, Level.ADMIN)
    guest = node("guest")
    guest.join(admin.members.invite().link.text())

    error_output = cli("server").run_text("revoke", "--agent", admin.key[:10], code=2).stderr
    assert guest.key[:8] in error_output
    assert "--yes" in error_output
    for answer, expected_exit_code in (("n", 1), ("y", 0)):
        assert can_post(admin)
        with Terminal("revoke", "--agent", admin.key, "--dir", team.root.directory) as terminal:
            terminal.expect_output(r"poster -> nothing[\s\S]*\[y/N\]")
            terminal.type_line(answer)
            assert terminal.process.wait(30) == expected_exit_code
    assert cli("guest")("post", "again", code=1)["published"] is False


def test_revoking_admin_removes_its_grants_but_not_its_revocations(team, node):
    admin = team.add_member("admin")
    reader = team.add_member("reader")
    revoked_member = team.add_member("revoked")
    grant_level(team.root, admin.key, Level.ADMIN)
    revoke_key(admin, revoked_member.key)
    guest = node("guest")
    guest.join(admin.members.invite().link.text())
    guest.post("from the guest")
    assert list_bodies(reader.inbox()) == ["from the guest"]

    revoke_key(team.root, admin.key)

    assert not can_post(guest)
    assert not can_post(admin)
    assert not can_post(revoked_member)
    assert list_bodies(reader.inbox()) == []
    assert reader.trust.get_policy().is_revoked(revoked_member.key)
    assert catch_refusal_kind(reader.allow, admin.key, Level.POSTER) == "revoked"
    new_link = team.root.members.invite().link.text()
    assert catch_refusal_kind(revoked_member.join, new_link) == "revoked"


def test_open_relay_refuses_revoked_key(relay, node, sender):
    assert upload_envelopes(relay, sender.sign_messages(1)) == [None]
    revoke_key(node("server"), sender.key)
    assert upload_envelopes(relay, sender.sign_messages(1)) == ["revoked"]


def test_relay_refuses_key_after_grant_expires(start_relay, node, sender):
    relay = start_relay()
    root = node("server")
    first_envelope, second_envelope = sender.sign_messages(2)
    expires_at_ms = get_time_ms() + 4000
    grant_level(root, sender.key, expires_at_ms=expires_at_ms)
    assert upload_envelopes(relay, [first_envelope]) == [None]
    assert len(root.inbox().messages) == 1
    wait_until(lambda: get_time_ms() > expires_at_ms + 5)
    assert upload_envelopes(relay, [second_envelope]) == ["not_permitted"]
    assert root.inbox().messages == []


def test_inbox_holds_messages_after_grant_expires(node, sender, monkeypatch):
    root = node()
    expires_at_ms = get_time_ms() + 3_600_000
    root.members.apply_change(root.members.plan_grant(sender.key, Level.POSTER, expires_at_ms))
    import_envelopes(root, sender.sign_messages(1))
    assert len(root.inbox().messages) == 1
    monkeypatch.setattr(node_directory, "get_time_ms", lambda: expires_at_ms + 1)
    assert root.inbox().messages == []
    assert node().inbox().messages == []


def test_no_peer_gives_itself_access(relay, node, sender):
    peer = node("peer")
    root = node("server")
    peer.join(relay.url, root=peer.key)
    grant_level(peer, sender.key, Level.ADMIN)
    forged_permit = permits.Permit("grant", root.key, 1, peer.key, Level.ADMIN)
    forged_document = permits.sign_permit(peer.node_directory.signer, forged_permit, 1)
    malformed_document = 5
    drafts = permits.build_permit_drafts([forged_document, malformed_document])
    peer.sync_service.publish_drafts(drafts)
    root.sync()
    assert root.trust.get_policy().levels == {root.key: Level.ADMIN}


def test_trust_is_not_resolved_again_for_new_messages(offline_root, node, sender, monkeypatch):
    offline_root.inbox()
    monkeypatch.setattr(trust_cache, "resolve_trust", None)
    monkeypatch.setattr(permits, "verify_permit", None)
    import_envelopes(offline_root, sender.sign_messages(3))
    assert len(offline_root.inbox().messages) == 3
    assert len(node().inbox().messages) == 3


def test_altered_trust_cache_is_ignored(offline_root, node, sender):
    import_envelopes(offline_root, sender.sign_messages(3))
    offline_root.inbox()
    cache_path = offline_root.directory / "trust.cache"
    content = cache_path.read_bytes()
    assert sender.key.encode() in content
    cache_path.write_bytes(content.replace(sender.key.encode(), Sender("other").key.encode()))
    assert len(node().inbox().messages) == 3


def test_revocation_by_other_instance_applies_at_once(offline_root, node, sender):
    import_envelopes(offline_root, sender.sign_messages(1))
    assert len(offline_root.inbox().messages) == 1
    members = node().members
    members.apply_change(members.plan_revoke(sender.key))
    assert offline_root.inbox().messages == []


@pytest.mark.parametrize("file_name", ["trust.json", "permits.json"])
@pytest.mark.parametrize("content", ["", "{", '"x"', '{"root": ["x"]}'])
def test_malformed_trust_file_is_store_error(node, file_name, content):
    reader = node()
    (reader.directory / file_name).write_text(content)
    with pytest.raises(StoreError, match=file_name):
        reader.inbox()


def test_removed_operator_is_no_longer_anchor(node, sender):
    trust = node().trust
    trust.add_anchor("operators", sender.key)
    trust.remove_anchor(sender.key)
    with pytest.raises(InputError, match="neither a root nor an operator"):
        trust.remove_anchor(sender.key)


def test_adopted_bundle_applies_only_under_trusted_root(offline_root, node, sender):
    bundle = offline_root.members.bundles.export_trust_bundle()
    reader = node("reader")
    assert reader.members.bundles.adopt_permits(bundle, "bundle").untrusted_roots == [
        offline_root.key
    ]
    assert not reader.trust.get_policy().can_post(sender.key)
    reader.members.bundles.adopt_permits(bundle["permits"], "bundle", offline_root.key)
    assert reader.trust.get_policy().can_post(sender.key)


def test_bundle_with_altered_permit_is_invalid(offline_root, node):
    bundle_text = json.dumps(offline_root.members.bundles.export_trust_bundle())
    altered_bundle = json.loads(bundle_text.replace("poster", "admin"))
    with pytest.raises(Invalid, match=r"permits\[0\]"):
        node("reader").members.bundles.adopt_permits(altered_bundle, "bundle")


def test_bundle_without_permits_is_input_error(node):
    with pytest.raises(InputError, match="contains no permits"):
        node().members.bundles.adopt_permits({"permits": []}, "bundle")


def test_admin_publishes_adopted_permits_once(team, sender):
    permit = permits.Permit("grant", team.root.key, 1, sender.key, Level.POSTER)
    documents = [permits.sign_permit(team.root.node_directory.signer, permit, get_time_ms())]
    assert team.root.members.bundles.adopt_permits(documents, "bundle").posted.published
    assert team.root.members.bundles.adopt_permits(documents, "bundle").posted is None


def test_adopt_command_does_not_trust_bundle_root(bundle_path, cli):
    [root_key] = json.loads(bundle_path.read_bytes())["roots"]
    result = cli()("adopt", "--bundle", bundle_path)
    assert result["added"] == 3
    assert result["untrusted_roots"] == [root_key]
    assert list(cli()("trust")["levels"]) == [cli().key]
    assert cli()("adopt", "--bundle", bundle_path, "--root", root_key)["known"] == 3


def test_exported_bundle_reproduces_levels(bundle_path, cli, tmp_path):
    [root_key] = json.loads(bundle_path.read_bytes())["roots"]
    cli()("adopt", "--bundle", bundle_path, "--root", root_key)
    levels = cli()("trust", "--out", tmp_path / "exported.json")["levels"]
    assert sorted(levels.values()) == ["admin", "admin", "moderator", "poster"]
    cli("copy")("adopt", "--bundle", tmp_path / "exported.json", "--root", root_key)
    assert cli("copy")("trust")["levels"] == levels


def test_adopt_command_names_altered_permit(bundle_path, cli, tmp_path):
    altered_path = tmp_path / "altered.json"
    altered_path.write_text(bundle_path.read_text().replace("moderator", "admin"))
    assert "permits[2]" in cli()("adopt", "--bundle", altered_path, code=1)["error"]["message"]
