import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.permit_builders import (
    NOW_MS,
    build_grant,
    build_invite,
    build_multi_use_invite,
    build_name,
    build_receipt,
    build_revocation,
    member_keys,
    permit_records,
    resolve_records,
)
from vera import InputError, Level, Refused
from vera.trust.change_plan import ChangePlanner
from vera.trust.name_syntax import compute_skeleton, is_valid_name
from vera.trust.permits import InviteReceipt
from vera.trust.resolution import PermitLedger, resolve_trust
from vera.trust.shared_names import resolve_names

TWO_ADMINS = [build_grant("root", "a", Level.ADMIN), build_grant("root", "b", Level.ADMIN)]
BOB = [build_grant("root", "k"), build_name("root", "k", "bob")]
NAMED_INVITE = build_invite("root")._replace(name="bob")


def resolve_usable_names(*records):
    names = resolve_names(PermitLedger(records), resolve_records(records))
    return {key: name for key in names.assigned_names if (name := names.get_name(key))}


def create_planner(*records, issuer="root", now_ms=NOW_MS):
    return ChangePlanner(PermitLedger(records), ["root"], issuer, now_ms)


@pytest.mark.parametrize("name", ["b", "ali", "José", "Søren", "Nguyễn", "ci-1@x.y_z", "a" * 32])
def test_latin_name_is_valid(name):
    assert is_valid_name(name)


@pytest.mark.parametrize(
    "name",
    [
        *("", "a" * 33, "-b", "a b", "bob\n", "a<b", "ALL", "You", "y0u", "re1ay"),
        pytest.param("b\u043eb", id="Cyrillic letter"),
        pytest.param("\uff42ob", id="full width"),
        pytest.param("bo\u200bb", id="zero width"),
        pytest.param("Jose\u0301", id="decomposed"),
        pytest.param("a\u01c0ice", id="click letter"),
        pytest.param("a\u01c9", id="digraph"),
        pytest.param("\ud800", id="surrogate"),
    ],
)
def test_deceptive_name_is_invalid(name):
    assert not is_valid_name(name)


@pytest.mark.parametrize(
    "similar_name", ["William-O", "wi11iam-0", "vvilliarn-o", "williamo", "william._o", "wïłliam-ø"]
)
def test_similar_name_is_refused_for_another_key(similar_name):
    planner = create_planner(build_name("root", "k", "william-o"))
    with pytest.raises(InputError, match="could be taken for k"):
        planner.plan_rename("other", similar_name)
    assert planner.plan_rename("k", similar_name).permits


@pytest.mark.parametrize("name", ["Xy3k", "xy3kp9", "Xy3kP9aQ", "Xy3kP9aQ-bot"])
def test_prefix_of_member_key_is_refused(name):
    planner = create_planner(build_grant("root", "Xy3kP9aQzzz"))
    with pytest.raises(InputError, match="prefix of the key"):
        planner.plan_rename("k", name)
    assert planner.plan_rename("k", "Xy3kA").permits


def test_signed_abbreviation_of_another_member_is_unusable():
    name = build_name("root", "k", "xy3kp9aq")
    assert resolve_usable_names(name) == {"k": "xy3kp9aq"}
    assert resolve_usable_names(name, build_grant("root", "Xy3kP9aQzzz")) == {}


def test_only_admin_can_sign_name():
    assert resolve_usable_names(build_grant("root", "k"), build_name("k", "k", "bob")) == {}


def test_invalid_signed_name_is_ignored():
    assert resolve_usable_names(*BOB, build_name("root", "k", "<b>", seq=2)) == {"k": "bob"}


def test_conflicting_name_belongs_to_neither_key():
    conflict = [*TWO_ADMINS, build_name("a", "k", "bob"), build_name("b", "m", "B0b")]
    assert resolve_usable_names(*conflict) == {}
    assert resolve_usable_names(*conflict, build_revocation("root", "m")) == {"k": "bob"}
    rename = build_name("root", "m", "robert")
    assert resolve_usable_names(*conflict, rename) == {"k": "bob", "m": "robert"}


def test_expiry_does_not_release_name():
    records = [build_grant("root", "k", not_after=NOW_MS - 1), build_name("root", "k", "bob")]
    assert resolve_usable_names(*records, build_name("root", "m", "bob")) == {}


def test_revoked_key_keeps_name_until_it_is_reused():
    records = [*BOB, build_revocation("root", "k")]
    assert resolve_usable_names(*records) == {"k": "bob"}
    plan = create_planner(*records).plan_rename("m", "bob")
    assert resolve_usable_names(*records, *plan.permits) == {"m": "bob"}


def test_withdrawn_invite_names_only_revoked_key():
    records = [NAMED_INVITE, build_receipt("k")]
    assert resolve_usable_names(*records) == {"k": "bob"}
    assert resolve_usable_names(*records, build_revocation("root", "secret")) == {}
    revocations = create_planner(*records).plan_revoke("k").permits
    assert resolve_usable_names(*records, *revocations) == {"k": "bob"}


def test_open_invite_reserves_its_name():
    with pytest.raises(InputError, match="reserved by an open invite"):
        create_planner(NAMED_INVITE, now_ms=0).plan_rename("k", "Bob")
    assert create_planner(NAMED_INVITE, now_ms=NOW_MS).plan_rename("k", "Bob").permits


def test_admin_renames_key_that_admin_of_same_rank_named():
    records = [*TWO_ADMINS, build_name("a", "k", "bob", seq=90)]
    plan = create_planner(*records, issuer="b").plan_rename("k", "robert")
    assert resolve_usable_names(*records, *plan.permits) == {"k": "robert"}


@pytest.mark.parametrize(
    "name_permit", [build_name("root", "k", "bob"), build_name("a", "k", "bob", seq=2**53 - 2)]
)
def test_rename_that_cannot_take_precedence_is_refused(name_permit):
    with pytest.raises(Refused, match="takes precedence"):
        create_planner(*TWO_ADMINS, name_permit, issuer="b").plan_rename("k", "robert")


def test_root_name_outranks_later_name_of_lower_admin():
    assert resolve_usable_names(*TWO_ADMINS, *BOB, build_name("a", "k", "x", seq=9)) == {"k": "bob"}


def test_removed_name_is_available():
    records = [*BOB, *create_planner(*BOB).plan_rename("k", None).permits]
    assert resolve_usable_names(*records) == {}
    assert create_planner(*records).plan_rename("m", "bob").permits


_names = st.sampled_from(["bob", "B0b", "ci-1", "ann", ""])
_invite_keys = st.sampled_from(["s", "t"])
_issuers = st.sampled_from(["root", "root", "a", "b"])
_named_records = st.one_of(
    permit_records,
    st.builds(build_name, _issuers, member_keys, _names, st.integers(1, 2)),
    st.builds(build_multi_use_invite, _issuers, _invite_keys, st.integers(1, 2)),
    st.builds(
        InviteReceipt,
        st.just("relay"),
        _invite_keys,
        member_keys,
        st.sampled_from([10, 45]),
        st.integers(1, 3),
    ),
)


@settings(max_examples=60)
@given(st.lists(_named_records, min_size=8, max_size=20), st.randoms(use_true_random=True))
def test_resolution_is_independent_of_arrival_order(records, random):
    def resolve(ordered_records):
        ledger = PermitLedger()
        # A set would hide the order of arrival, so the ledger gets lists in its place.
        for record in ordered_records:
            if isinstance(record, InviteReceipt):
                ledger._receipts.setdefault((record.relay, record.invite), []).append(record)
            else:
                ledger._permits_by_issuer.setdefault(record.issuer, []).append(record)
        trust = resolve_trust(ledger, ["root"], NOW_MS)
        return trust, resolve_names(ledger, trust)

    records = [*TWO_ADMINS, *records]
    trust, names = resolve(records)
    assert resolve(records[::-1]) == (trust, names)
    assert resolve(random.sample(records, len(records))) == (trust, names)
    usable_names = list(filter(None, map(names.get_name, names.assigned_names)))
    assert len(set(map(compute_skeleton, usable_names))) == len(usable_names)
