import pytest

from support.permit_builders import build_grant, resolve_records
from vera import Level
from vera.trust.access_policy import AccessPolicy
from vera.trust.effective_access import AccessChange

NO_ACCESS = AccessPolicy(resolve_records([]), {})
POSTER_TRUST = resolve_records([build_grant("root", "a")])
POSTER_ACCESS = AccessPolicy(POSTER_TRUST, {})
OVERRIDDEN_ACCESS = AccessPolicy(POSTER_TRUST, {"a": Level.OBSERVER})


@pytest.mark.parametrize("has_local_relay", [False, True])
def test_grant_changes_relay_access_only_with_local_relay(has_local_relay):
    change = AccessChange.from_policies("a", NO_ACCESS, POSTER_ACCESS, has_local_relay)
    assert change.has_relay_access_changed is has_local_relay


def test_grant_without_allow_list_entry_has_no_override():
    change = AccessChange.from_policies("a", NO_ACCESS, POSTER_ACCESS, False)
    assert change.describe_override() is None


def test_json_distinguishes_granted_level_from_effective_level():
    change = AccessChange.from_policies("a", NO_ACCESS, OVERRIDDEN_ACCESS, False)
    assert change.to_json() == {
        "agentId": "a",
        "before": None,
        "after": "observer",
        "granted": "poster",
        "may_read": True,
        "may_post": False,
    }
