"""The credentials without which a council cannot be amended, compared with a brute-force search."""

from itertools import combinations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.authenticator import SoftwareAuthenticator
from support.peers import Sender
from vera.council import lockout
from vera.council.charter import AMEND, build_charter
from vera.council.tally import Rule, apply_rule

KEYS = [Sender(str(index)).key for index in range(11)]
RULES = st.builds(
    Rule,
    threshold=st.sampled_from([1, 2, 3, "1/2", "2/3", "bft", "1"]),
    approvals_per_domain=st.dictionaries(st.sampled_from("ab"), st.integers(1, 2)),
    proposer_votes=st.booleans(),
)


@st.composite
def build_charters(draw):
    members = []
    for index, domain in enumerate(draw(st.text("abc", min_size=1, max_size=5))):
        recovery = {"recovery": KEYS[index + 5]} if draw(st.booleans()) else {}
        members.append({"name": str(index), "key": KEYS[index], "domain": domain} | recovery)
    rules = draw(st.dictionaries(st.sampled_from("xy"), RULES, min_size=1))
    return build_charter("ops", members, KEYS[10:] if draw(st.booleans()) else [], rules)


def passes_amendment(charter, approvers, proposer=None):
    rules = charter.get_rules(AMEND)
    return all(apply_rule(charter.electorate, rule, approvers, proposer).approved for rule in rules)


def search_for_amendment(charter, lost_keys):
    seats = {
        charter.find_recovered_seat(key) or key for key in {*charter.amending_keys} - lost_keys
    }
    return any(passes_amendment(charter, seats & {*charter.electorate}, seat) for seat in seats)


@pytest.mark.slow
@settings(max_examples=400, deadline=None)
@given(build_charters(), st.sets(st.sampled_from(KEYS), max_size=2))
def test_critical_keys_are_those_that_a_search_finds(charter, unusable):
    can_amend = search_for_amendment(charter, unusable)
    assert lockout.can_amend(charter, unusable) == can_amend
    expected_keys = {
        key for key in KEYS if can_amend and not search_for_amendment(charter, unusable | {key})
    }
    critical = lockout.find_critical_credentials(charter, unusable)
    assert {credential.key for credential in critical} == expected_keys


@pytest.mark.slow
@settings(max_examples=200, deadline=None)
@given(build_charters())
def test_disjoint_quorums_are_those_that_a_search_finds(charter):
    seats = set(charter.electorate)
    expected = any(
        passes_amendment(charter, group) and passes_amendment(charter, seats.difference(group))
        for size in range(len(seats))
        for group in combinations(seats, size)
    )
    assert lockout.has_disjoint_quorums(charter) == expected


@pytest.mark.parametrize(
    ("passkey_count", "has_recovery_key", "expected"),
    [(0, False, ["key"]), (1, False, ["key", "passkey"]), (2, False, ["key"]), (1, True, [])],
)
def test_sole_member(passkey_count, has_recovery_key, expected):
    member = {"name": "ana", "key": KEYS[0], "domain": "human"}
    if passkey_count:
        member["passkeys"] = [
            SoftwareAuthenticator().passkey.to_json() for _ in range(passkey_count)
        ]
    if has_recovery_key:
        member["recovery"] = KEYS[1]
    charter = build_charter("ops", [member], [], {"deploy": Rule(1)})
    critical = lockout.find_critical_credentials(charter)
    assert ["key" if credential.key else "passkey" for credential in critical] == expected
