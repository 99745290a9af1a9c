"""`SyncService.publish_as`: envelopes of a key that is not the node's own."""

import pytest

from support.error_kinds import expect_error_kind
from vera.errors import Refused, Unreachable
from vera.trust.levels import Level
from vera.wire.envelope import Draft
from vera.wire.keys import Signer

pytestmark = pytest.mark.slow

DRAFT = Draft("announce", "vera/document/0", {})


def grant_level(team, key, level):
    team.root.members.apply_change(team.root.members.plan_grant(key, level))


def test_chain_continues_from_another_directory(relay, node):
    signer = Signer()
    first, second = node("first"), node("second")
    for item in (first, second):
        item.join(relay.url)
    assert [posted.seq for posted in first.sync_service.publish_as(signer, [DRAFT] * 2)] == [1, 2]
    [posted] = second.sync_service.publish_as(signer, [DRAFT])
    assert (posted.seq, posted.published) == (3, True)
    assert second.node_directory.store.has_linear_chain(signer.key)


def test_private_relay_authenticates_the_signer_and_not_the_node(team):
    member = team.add_member("member")
    signer = Signer()
    grant_level(team, signer.key, Level.POSTER)
    team.root.members.apply_change(team.root.members.plan_revoke(member.key))
    assert member.sync().error
    assert member.sync_service.publish_as(signer, [DRAFT])[0].published


def test_refused_envelope_is_not_stored(team):
    signer = Signer()
    grant_level(team, signer.key, Level.OBSERVER)
    with expect_error_kind("not_permitted", Refused):
        team.root.sync_service.publish_as(signer, [DRAFT])
    grant_level(team, signer.key, Level.POSTER)
    assert team.root.sync_service.publish_as(signer, [DRAFT])[0].seq == 1


def test_nothing_is_signed_while_any_relay_is_unread(relay, start_relay, node):
    signer = Signer()
    first, second = node("first"), node("second")
    first.join(relay.url)
    second.join(relay.url)
    second.join(start_relay("--open", name="other").url, also=True)
    first.sync_service.publish_as(signer, [DRAFT])
    relay.stop()
    with pytest.raises(Unreachable):
        second.sync_service.publish_as(signer, [DRAFT])
    relay.start()
    assert second.sync_service.publish_as(signer, [DRAFT])[0].seq == 2
