import pytest

from support.permit_builders import (
    NOW_MS,
    build_grant,
    build_multi_use_invite,
    build_name,
    build_receipt,
    build_revocation,
    resolve_level_names,
    resolve_records,
)
from vera import InputError, Level, limits
from vera.errors import Invalid
from vera.trust.change_plan import ChangePlanner
from vera.trust.permits import Permit, sign_permit, verify_permit
from vera.trust.resolution import PermitLedger, find_next_expiry, get_invite_state
from vera.trust.shared_names import format_invite_names
from vera.wire.keys import Signer
from vera.wire.signed_documents import sign_document

INVITE = build_multi_use_invite("root")
RECEIPTS = [build_receipt("a", 45, use=1), build_receipt("b", 50, use=2)]
ISSUER = Signer(bytes(32))
KEY = Signer(bytes([1]) * 32).key
SIGNABLE_INVITE = Permit("invite", ISSUER.key, 1, KEY, 1, 9, KEY, "ci", 3, 60, 20)


def sign_with_fields(permit, **fields):
    document = sign_permit(ISSUER, permit, 0) | fields
    del document["sig"]
    return sign_document(ISSUER, document)


def plan_invite(records, name="ci", uses=2):
    planner = ChangePlanner(PermitLedger(records), ["root"], "root", 0)
    [permit] = planner.plan_invite("new", Level.POSTER, 50, "relay", name, uses, 60).permits
    return permit


def test_key_expires_after_its_own_redemption():
    ledger = PermitLedger([INVITE, *RECEIPTS])
    trust = resolve_records(ledger)
    assert [trust.effective_grants[key].not_after for key in "ab"] == [105, 110]
    assert find_next_expiry(ledger, trust, NOW_MS) == 105


@pytest.mark.parametrize(("redeemed_at_ms", "expected_levels"), [(39, {}), (40, {"a": "poster"})])
def test_expired_key_has_no_level(redeemed_at_ms, expected_levels):
    assert resolve_level_names(INVITE, build_receipt("a", redeemed_at_ms)) == expected_levels


def test_repeated_receipt_does_not_extend_key():
    assert resolve_level_names(INVITE, build_receipt("a", 10), build_receipt("a", 50)) == {}


@pytest.mark.parametrize("use", [0, 3, -1])
def test_receipt_outside_use_count_admits_no_key(use):
    assert set(resolve_level_names(INVITE, *RECEIPTS, build_receipt("c", use=use))) == {"a", "b"}


def test_use_with_two_keys_admits_neither():
    assert set(resolve_level_names(INVITE, *RECEIPTS, build_receipt("c", use=2))) == {"a"}


def test_single_use_invite_ignores_use_numbers():
    assert resolve_level_names(INVITE._replace(uses=0, key_lifetime_ms=0), *RECEIPTS) == {}


def test_expired_use_does_not_hide_earlier_grant():
    records = [build_grant("root", "a", Level.OBSERVER), INVITE._replace(seq=2)]
    assert resolve_level_names(*records, build_receipt("a", 10)) == {"a": "observer"}


def test_withdrawal_removes_every_key():
    assert resolve_level_names(INVITE, *RECEIPTS, build_revocation("root", "secret")) == {}


@pytest.mark.parametrize(("receipt_count", "expected_state"), [(1, "open"), (2, "spent")])
def test_invite_is_spent_by_its_last_use(receipt_count, expected_state):
    ledger = PermitLedger([INVITE, *RECEIPTS[:receipt_count]])
    assert get_invite_state(ledger, resolve_records(ledger), INVITE, 0) == expected_state


def test_next_invite_continues_numbering():
    assert format_invite_names(plan_invite([INVITE], "CI")) == "CI-3 to CI-4"


def test_invite_is_refused_if_one_of_its_names_is_taken():
    with pytest.raises(InputError, match="ci-2 could be taken for k"):
        plan_invite([build_name("root", "k", "ci2")])


@pytest.mark.parametrize(
    ("name", "uses"), [("ci", 0), ("ci", limits.MAX_INVITE_USES + 1), ("a" * 30, 10), ("", 1)]
)
def test_invalid_invite_is_refused(name, uses):
    with pytest.raises(InputError):
        plan_invite([], name, uses)


@pytest.mark.parametrize(
    "permit",
    [
        SIGNABLE_INVITE,
        Permit("invite", ISSUER.key, 1, KEY, 1, 9, KEY, "bob"),
        Permit("name", ISSUER.key, 1, ISSUER.key, name="alice"),
        Permit("name", ISSUER.key, 1, KEY),
    ],
)
def test_copy_by_another_issuer_has_same_content(permit):
    successor = Signer()
    copy = verify_permit(sign_permit(ISSUER, permit, 0))._replace(issuer=successor.key)
    assert verify_permit(sign_permit(successor, copy, 0)) == permit._replace(issuer=successor.key)


@pytest.mark.parametrize(
    "fields",
    [{"uses": 0}, {"uses": "3"}, {"uses": 10_001}, {"keyLifetime": None}, {"nameOffset": -1}],
)
def test_malformed_multi_use_invite_is_invalid(fields):
    with pytest.raises(Invalid, match="bad_invite"):
        verify_permit(sign_with_fields(SIGNABLE_INVITE, **fields))


def test_use_fields_of_single_use_invite_are_ignored():
    permit = verify_permit(sign_with_fields(SIGNABLE_INVITE, type="invite", name=["x"]))
    assert permit == Permit("invite", ISSUER.key, 1, KEY, 1, 9, KEY)


def test_redemptions_are_reused_until_a_receipt_is_added():
    ledger = PermitLedger([INVITE, RECEIPTS[0]])
    redemptions = ledger.get_redemptions(INVITE)
    ledger.extend([RECEIPTS[0]])
    assert ledger.get_redemptions(INVITE) is redemptions
    ledger.extend([RECEIPTS[1]])
    assert ledger.get_redeemers(INVITE) == {"a", "b"}


def test_selected_records_include_the_invite_of_a_key_and_its_revocation():
    expected_records = {INVITE, RECEIPTS[0], build_revocation("root", "secret")}
    ledger = PermitLedger([*expected_records, RECEIPTS[1], build_grant("root", "b", Level.POSTER)])
    assert set(ledger.select_records({"a"})) == expected_records
