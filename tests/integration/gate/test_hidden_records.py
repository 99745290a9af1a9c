"""A gate starts no call while a record that would stop it may be out of its view."""

import pytest

from support.erasure import sign_erasure
from support.gates import GateHarness
from support.peers import Sender, upload_envelopes
from vera import Level

pytestmark = pytest.mark.slow


@pytest.fixture
def root(ops, node):
    root = node("server")
    ops.gate.trust.add_anchor("roots", root.key)
    return root


def post_and_erase(relay, sender, before_erasure=lambda: None):
    """To a node without the line, this looks like a relay that hides any line with its own key."""
    envelope = sender.sign_message()
    upload_envelopes(relay, [envelope])
    before_erasure()
    upload_envelopes(relay, [sign_erasure(sender, envelope)])
    return envelope


def test_provisional_tombstone_stops_calls_until_admin_confirms(ops, root):
    gate = GateHarness(ops)
    gate.approve_call(n=1)
    envelope = post_and_erase(ops.relay, Sender("stranger"))
    assert ops.gate.sync().error is None

    denial = gate.attempt_call(n=1)
    assert (denial.kind, gate.effects) == ("stale_view", [])
    assert envelope.id in denial.message

    assert root.erase(envelope.id).error is None
    assert gate.attempt_call(n=1) == "ran"


def test_provisional_tombstone_counts_once_root_is_pinned(ops, node):
    gate = GateHarness(ops)
    gate.approve_call(n=1)
    gate.approve_call(n=2)
    post_and_erase(ops.relay, Sender("stranger"))
    assert gate.attempt_call(n=1) == "ran"
    ops.gate.trust.add_anchor("roots", node("server").key)
    assert gate.attempt_call(n=2).kind == "stale_view"


def test_erasure_by_member_or_of_known_line_stops_no_call(ops, root):
    gate = GateHarness(ops)
    gate.approve_call(n=1)
    member = Sender("member")
    root.members.apply_change(root.members.plan_grant(member.key, Level.POSTER))
    post_and_erase(ops.relay, member)
    post_and_erase(ops.relay, Sender("stranger"), before_erasure=ops.gate.sync)
    assert gate.attempt_call(n=1) == "ran"


def test_suspension_at_minority_of_relays_is_not_published(ops, start_relay):
    others = [start_relay("--open", name=name) for name in ("second", "third")]
    for relay in others:
        assert ops.ana.join(relay.url, also=True).error is None
        relay.stop()
    assert ops.ana.post("a message needs one relay").published

    posted = ops.ana.suspensions.suspend_calls()
    assert (posted.published, posted.sync.error.kind) == (False, "unreachable")
    assert "1 of 3 relays" in posted.sync.error.message

    others[0].start()
    posted = ops.ana.suspensions.suspend_calls()
    assert (posted.published, posted.sync.error) == (True, None)
