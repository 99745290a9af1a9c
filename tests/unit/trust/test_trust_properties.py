"""Properties of trust resolution that hold for any history of permits."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.permit_builders import (
    NOW_MS,
    member_keys,
    permit_histories,
    permit_records,
    resolve_records,
)
from vera import Level, Refused
from vera.trust.change_plan import ChangePlanner
from vera.trust.permits import InviteReceipt
from vera.trust.resolution import PermitLedger

pytestmark = pytest.mark.parametrize(
    "example_count", [40, pytest.param(300, marks=pytest.mark.slow)]
)


def is_signed_by_authority(record, trust):
    if isinstance(record, InviteReceipt):
        return record.relay == "relay"
    return record.issuer in trust.list_admins()


def test_resolution_is_independent_of_record_order(example_count):
    @settings(max_examples=example_count)
    @given(permit_histories, st.randoms())
    def check_history(records, rng):
        duplicated_records = records * 2
        rng.shuffle(duplicated_records)
        assert resolve_records(duplicated_records) == resolve_records(records)

    check_history()


def test_records_signed_by_non_admins_change_no_level(example_count):
    @settings(max_examples=example_count)
    @given(permit_histories, st.lists(permit_records, min_size=3, max_size=15))
    def check_history(records, extra_records):
        trust = resolve_records(records)
        unauthorized_records = [
            record for record in extra_records if not is_signed_by_authority(record, trust)
        ]
        assert resolve_records(records + unauthorized_records) == trust

    check_history()


def test_revocations_survive_removal_of_their_issuer(example_count):
    @settings(max_examples=example_count)
    @given(permit_histories, member_keys.filter(lambda key: key != "root"), st.booleans())
    def check_history(records, target_key, is_demotion):
        planner = ChangePlanner(PermitLedger(records), ["root"], "root", NOW_MS)
        try:
            if is_demotion:
                plan = planner.plan_grant(target_key, Level.POSTER, None)
            else:
                plan = planner.plan_revoke(target_key)
        except Refused:
            assert target_key in resolve_records(records).revoked
            return
        new_trust = resolve_records(records + plan.permits)
        expected_level = Level.POSTER if is_demotion else Level.OBSERVER
        assert new_trust.revoked.keys() >= plan.before.revoked.keys()
        assert new_trust.get_level(target_key) is expected_level

    check_history()
