import json

import pytest

from support.error_kinds import expect_error_kind
from support.peers import Sender
from vera import Level
from vera.trust import permits
from vera.trust.permits import InviteReceipt, Permit, PermitType
from vera.wire.envelope import verify_envelope

RELAY = Sender("relay")
SECRET = Sender("secret")
MEMBER = Sender("member")
OTHER = Sender("other")
REDEMPTION = permits.sign_redemption(SECRET.signer, MEMBER.signer, RELAY.key)
OTHER_REDEMPTION = permits.sign_redemption(OTHER.signer, OTHER.signer, RELAY.key)
INVITE = Permit(PermitType.INVITE, MEMBER.key, 1, SECRET.key, Level.POSTER, 50, RELAY.key)


def read_receipts(body, sender=RELAY):
    line = sender.sign_raw_fields(topic="vera/admission", body=body, ts=7)
    return list(permits.read_permit_records(verify_envelope(line)))


@pytest.mark.parametrize(
    "permit",
    [
        Permit(PermitType.GRANT, MEMBER.key, 1, OTHER.key, Level.ADMIN),
        Permit(PermitType.REVOKE, MEMBER.key, 2, OTHER.key),
        INVITE,
    ],
    ids=["grant", "revoke", "invite"],
)
def test_signed_permit_round_trips(permit):
    (draft,) = permits.build_permit_drafts([permits.sign_permit(MEMBER.signer, permit, 0)])
    envelope = Sender().sign_message(draft.body, draft.topic)
    assert list(permits.read_permit_records(envelope)) == [permit]


@pytest.mark.parametrize(
    ("overrides", "expected_kind"),
    [
        ({"issuedAt": "0"}, "bad_issuedAt"),
        ({"notAfter": "0"}, "bad_notAfter"),
        ({"key": None}, "no_key"),
        ({"key": MEMBER.key}, "self_grant"),
        ({"relay": None}, "bad_invite"),
        ({"notAfter": None}, "bad_invite"),
        ({"level": "admin"}, "bad_invite"),
        ({"level": "moderator"}, "bad_sig"),
    ],
)
def test_invalid_invite_is_rejected(overrides, expected_kind):
    with expect_error_kind(expected_kind):
        permits.verify_permit(permits.sign_permit(MEMBER.signer, INVITE, 0) | overrides)


@pytest.mark.parametrize("case_name", ["malformed", "tampered_level"])
def test_rejection_reasons_match_vectors(vectors, case_name):
    cases = json.loads((vectors / "agent-commons/permits.json").read_bytes())["cases"]
    (case,) = [case for case in cases if case["name"] == case_name]
    for rejection in case["rejected"]:
        with expect_error_kind(rejection["reason"]):
            permits.verify_permit(case["permits"][rejection["index"]])


def test_valid_redemption_gives_receipt():
    assert read_receipts(REDEMPTION) == [InviteReceipt(RELAY.key, SECRET.key, MEMBER.key, 7)]


def test_receipt_from_other_relay_is_ignored():
    assert read_receipts(REDEMPTION, sender=OTHER) == []


@pytest.mark.parametrize(
    "body",
    [
        OTHER_REDEMPTION | {"invite": SECRET.key},
        REDEMPTION | {"member": OTHER.key, "consent": OTHER_REDEMPTION["consent"]},
        REDEMPTION | {"consent": REDEMPTION["proof"]},
        REDEMPTION | {"member": None},
        None,
    ],
    ids=["no secret", "other member", "no consent", "no member", "not an object"],
)
def test_receipt_without_both_signatures_is_ignored(body):
    assert read_receipts(body) == []
