import pytest

from support.error_kinds import expect_error_kind
from support.permit_builders import (
    NOW_MS,
    build_grant,
    build_invite,
    build_receipt,
    build_revocation,
    resolve_level_names,
)
from vera import InputError, Level, Refused
from vera.trust.change_plan import ChangePlanner
from vera.trust.resolution import PermitLedger

RECORDS = [
    build_grant("root", "admin", Level.ADMIN),
    build_grant("root", "poster"),
    build_revocation("root", "revoked"),
]


def build_planner(issuer="admin", records=RECORDS):
    return ChangePlanner(PermitLedger(records), ["root"], issuer, NOW_MS)


def test_non_admin_cannot_plan_changes():
    with expect_error_kind("not_an_admin", Refused):
        build_planner("poster")


def test_planner_finds_root_of_issuer():
    assert build_planner().root == "root"


def test_revoking_root_is_refused():
    with expect_error_kind("no_effect", Refused):
        build_planner().plan_revoke("root")


def test_revoking_revoked_key_is_refused():
    with expect_error_kind("already_revoked", Refused):
        build_planner().plan_revoke("revoked")


def test_grant_overridden_by_lower_rank_is_refused():
    with expect_error_kind("no_effect", Refused):
        build_planner().plan_grant("poster", Level.MODERATOR, None)


def test_grant_to_revoked_key_is_refused():
    with expect_error_kind("revoked", Refused):
        build_planner().plan_grant("revoked", Level.POSTER, None)


def test_grant_to_issuer_is_rejected():
    with expect_error_kind("self_grant", InputError):
        build_planner().plan_grant("admin", Level.POSTER, None)


def test_admin_grant_with_expiry_is_rejected():
    with pytest.raises(InputError, match="cannot expire"):
        build_planner().plan_grant("new", Level.ADMIN, 500)


def test_admin_grant_without_expiry_takes_effect():
    plan = build_planner().plan_grant("new", Level.ADMIN, None)
    assert plan.after.get_level("new") is Level.ADMIN


def test_admin_invite_is_rejected():
    with pytest.raises(InputError, match="cannot make an admin"):
        build_planner().plan_invite("secret", Level.ADMIN, 500, "relay")


def test_revoking_admin_reissues_its_revocations_first():
    records = [*RECORDS, build_revocation("admin", "spammer")]
    plan = build_planner("root", records).plan_revoke("admin")
    assert [permit.subject for permit in plan.permits] == ["spammer", "admin"]
    assert [permit.seq for permit in plan.permits] == [2, 3]


def test_revoking_admin_demotes_its_grantees():
    records = [*RECORDS, build_grant("admin", "grantee")]
    assert build_planner("root", records).plan_revoke("admin").demoted_keys == ["grantee"]


def test_invite_of_revoked_member_cannot_be_reused_without_its_receipt():
    invite = build_invite("root")
    plan = build_planner("root", [invite, build_receipt("a")]).plan_revoke("a")
    assert resolve_level_names(invite, build_receipt("b"), *plan.permits) == {}
