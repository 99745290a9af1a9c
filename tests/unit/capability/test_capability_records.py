"""Parsing of receipts, and of the actions that grant a capability."""

import pytest

from support.councils import NOW_MS, InMemoryCouncil, sign_record
from support.peers import Sender
from vera.capability.enforcer import ReceiptEvent
from vera.capability.receipts import get_receipt_topic, parse_receipt
from vera.capability.records import build_call_action, parse_capability
from vera.errors import Invalid
from vera.wire.envelope import Draft

DIGEST = "a" * 64
GATE_KEY = InMemoryCouncil().members[0].key  # The member that signs each proposal.
OTHER_KEY = Sender("other").key
RECEIPT_BODY = {
    "event": "started",
    "reason": "allowed",
    "caller": OTHER_KEY,
    "tool": "send",
    "arguments": DIGEST,
    "bundle": DIGEST,
    "chain": [DIGEST],
    "use": None,
}
CALL_ACTION = build_call_action(GATE_KEY, {}, OTHER_KEY, "send", {})
STANDING_ACTION = {
    "kind": "vera/capability",
    "gate": GATE_KEY,
    "bundle": DIGEST,
    "holder": OTHER_KEY,
    "tool": "send",
    "arguments": {},
    "uses": 2,
    "expires": NOW_MS,
}


def parse_receipt_body(body):
    envelope = sign_record(Sender(), Draft("announce", get_receipt_topic(DIGEST), body))
    return parse_receipt(envelope, envelope.fields)


def parse_action(action, *, private):
    return parse_capability(InMemoryCouncil().propose(action, private=private).proposal, action)


def test_well_formed_receipt_is_parsed():
    assert parse_receipt_body(RECEIPT_BODY).event is ReceiptEvent.STARTED


@pytest.mark.parametrize(
    "overrides",
    [
        {"event": "other"},
        {"event": []},
        {"event": "failed"},
        {"event": "denied", "nonce": "0" * 32},
        {"reason": 1},
        {"caller": "name"},
        {"bundle": "abc"},
        {"chain": DIGEST},
        {"chain": ["b" * 64]},
        {"use": DIGEST},
        {"nonce": "abc"},
        {"ballots": ["abc"]},
    ],
)
def test_malformed_receipt_is_rejected(overrides):
    with pytest.raises(Invalid):
        parse_receipt_body(RECEIPT_BODY | overrides)


def test_call_action_grants_capability_only_if_private():
    assert parse_action(CALL_ACTION, private=True).uses == 1
    assert parse_action(CALL_ACTION, private=False) is None


def test_standing_action_grants_capability_only_if_public():
    assert parse_action(STANDING_ACTION, private=False).uses == 2
    assert parse_action(STANDING_ACTION, private=True) is None


@pytest.mark.parametrize(
    "overrides",
    [{"gate": OTHER_KEY}, {"caller": "name"}, {"tool": 1}, {"arguments": []}, {"extra": 1}],
)
def test_malformed_call_action_grants_nothing(overrides):
    assert parse_action(CALL_ACTION | overrides, private=True) is None


@pytest.mark.parametrize(
    "overrides",
    [{"uses": 0}, {"uses": 10_001}, {"holder": "name"}, {"bundle": "a"}, {"arguments": {"x": {}}}],
)
def test_malformed_standing_action_grants_nothing(overrides):
    assert parse_action(STANDING_ACTION | overrides, private=False) is None
