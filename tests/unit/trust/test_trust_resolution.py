import json
from itertools import permutations

import pytest

from support.permit_builders import (
    INVITE_EXPIRY_MS,
    NOW_MS,
    build_grant,
    build_invite,
    build_receipt,
    build_revocation,
    resolve_level_names,
    resolve_records,
)
from vera import Level
from vera.trust.access_policy import AccessPolicy
from vera.trust.permits import filter_valid_permits
from vera.trust.resolution import PermitLedger, find_next_expiry, get_invite_state, resolve_trust

INVITE = build_invite("root")
RECEIPT = build_receipt("a")
TWO_ADMINS = [build_grant("root", "a", Level.ADMIN), build_grant("root", "b", Level.ADMIN)]


def test_vectors_resolve_to_expected_levels_in_every_order(vectors):
    vector_file = json.loads((vectors / "agent-commons/permits.json").read_bytes())
    for case in vector_file["cases"]:
        for permits in permutations(filter_valid_permits(case["permits"])):
            trust = resolve_trust(PermitLedger(permits), case["roots"], vector_file["now"])
            level_names = {key: str(trust.get_level(key)) for key in trust.effective_grants}
            assert level_names == case["vera_levels"], case["name"]


def test_admin_can_revoke_poster_of_same_rank():
    level_names = resolve_level_names(
        *TWO_ADMINS, build_grant("root", "c"), build_revocation("a", "c")
    )
    assert level_names == {"a": "admin", "b": "admin"}


def test_admin_cannot_revoke_admin_of_same_rank():
    level_names = resolve_level_names(*TWO_ADMINS, build_revocation("a", "b"))
    assert level_names == {"a": "admin", "b": "admin"}


def test_lowest_level_takes_precedence_within_rank():
    grants = [build_grant("a", "c", Level.MODERATOR), build_grant("b", "c", Level.POSTER)]
    assert resolve_level_names(*TWO_ADMINS, *grants)["c"] == "poster"


def test_expired_grant_does_not_restore_older_grant():
    expired_grant = build_grant("root", "a", seq=2, not_after=NOW_MS - 1)
    assert resolve_level_names(build_grant("root", "a", seq=1), expired_grant) == {}


def test_invite_admits_its_redeemer():
    assert resolve_level_names(INVITE, RECEIPT) == {"a": "poster"}


@pytest.mark.parametrize(
    "records",
    [
        pytest.param([INVITE, build_receipt("a", INVITE_EXPIRY_MS + 1)], id="late"),
        pytest.param([INVITE, build_receipt("a", relay_key="other")], id="other relay"),
        pytest.param([INVITE, RECEIPT, build_receipt("b")], id="two redeemers"),
        pytest.param([INVITE, RECEIPT, build_revocation("root", "secret")], id="revoked"),
        pytest.param([build_invite("non-member"), RECEIPT], id="untrusted issuer"),
    ],
)
def test_invalid_redemption_admits_no_key(records):
    assert resolve_level_names(*records) == {}


def test_later_grant_overrides_invite():
    later_grant = build_grant("root", "a", Level.ADMIN, seq=2)
    assert resolve_level_names(INVITE, RECEIPT, later_grant) == {"a": "admin"}


@pytest.mark.parametrize(
    ("other_records", "now_ms", "expected_state"),
    [
        ([], INVITE_EXPIRY_MS, "open"),
        ([], INVITE_EXPIRY_MS + 1, "expired"),
        ([RECEIPT], 0, "spent"),
        ([RECEIPT, build_revocation("root", "secret")], 0, "withdrawn"),
    ],
)
def test_invite_state_follows_records(other_records, now_ms, expected_state):
    ledger = PermitLedger([INVITE, *other_records])
    assert get_invite_state(ledger, resolve_records(ledger), INVITE, now_ms) == expected_state


def test_next_expiry_is_that_of_earliest_active_grant():
    ledger = PermitLedger(
        [
            build_grant("root", "a", not_after=NOW_MS - 1),
            build_grant("root", "b", not_after=NOW_MS + 2),
            build_grant("root", "c", not_after=NOW_MS + 3),
            build_grant("non-member", "d", not_after=NOW_MS + 1),
        ]
    )
    assert find_next_expiry(ledger, resolve_records(ledger), NOW_MS) == NOW_MS + 2


def test_tree_lists_grantees_after_their_issuer():
    trust = resolve_records([*TWO_ADMINS, build_grant("b", "c")])
    assert [key for key, _ in trust.walk_tree()] == ["root", "b", "c", "a"]


def test_allow_list_overrides_grant():
    trust = resolve_records([build_grant("root", "a")])
    policy = AccessPolicy(trust, {"a": Level.OBSERVER, "c": Level.POSTER})
    assert not policy.can_post("a")
    assert policy.can_post("c")


def test_allow_list_does_not_override_revocation():
    policy = AccessPolicy(resolve_records([build_revocation("root", "b")]), {"b": Level.ADMIN})
    assert not policy.can_post("b")
