"""Lineages of unsigned key records, whose keys are short names."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.permit_builders import NOW_MS, build_grant, build_revocation, permit_histories
from vera import Level
from vera.trust.access_policy import AccessPolicy
from vera.trust.key_lineage import Lineage, find_conflict_reason, resolve_lineages
from vera.trust.key_records import CarriedKeyRecord, KeyRecord, KeyRecordType
from vera.trust.resolution import PermitLedger, resolve_trust
from vera.trust.succession import Successions


def build_commitment(key, recovery_key="R", first="a"):
    return KeyRecord(KeyRecordType.COMMIT, first, key, key, recovery_key)


def build_rotation(key, successor, recovery_key=None, counter=0, first="a"):
    return KeyRecord(KeyRecordType.ROTATE, first, key, successor, recovery_key, counter)


def build_recovery(successor, counter=1, signer="R", next_key="R", first="a"):
    return KeyRecord(KeyRecordType.RECOVER, first, signer, successor, next_key, counter)


def carry_records(checked, unchecked=()):
    return [
        *(CarriedKeyRecord(record, "relay") for record in checked),
        *(CarriedKeyRecord(record, "non-member") for record in unchecked),
    ]


def resolve_policy(carried_records, permits, allowed=None):
    successions = Successions.from_lineages(resolve_lineages(carried_records, ["relay"]))
    ledger = PermitLedger(successions.rewrite_records(permits))
    trust = resolve_trust(ledger, [successions.get_current_key("root")], NOW_MS)
    return AccessPolicy(trust, allowed or {}, successions)


def list_posters(checked, unchecked=(), permits=()):
    """Return the posters other than the root and placeholders. The root makes `a` an admin."""
    permits = [build_grant("root", "a", Level.ADMIN), *permits]
    policy = resolve_policy(carry_records(checked, unchecked), permits)
    return policy.posters - {"root"} - policy.successions.placeholder_keys


COMMITMENT = build_commitment("a")
THEFT = build_rotation("a", "thief", "R")


@pytest.mark.parametrize(
    ("checked", "unchecked", "expected"),
    [
        pytest.param([build_rotation("a", "b")], [], {"b"}, id="rotation"),
        pytest.param([], [build_rotation("a", "b")], {"b"}, id="rotation-from-a-file"),
        pytest.param([COMMITMENT, THEFT], [], {"thief"}, id="theft"),
        pytest.param([COMMITMENT, THEFT, build_recovery("b")], [], {"b"}, id="recovery"),
        pytest.param(
            [COMMITMENT, THEFT, build_rotation("a", "other", "R"), build_recovery("b")],
            [],
            {"b"},
            id="recovery-after-two-thefts",
        ),
        pytest.param(
            [COMMITMENT, build_recovery("b"), build_rotation("b", "c", "R", 1)],
            [],
            {"c"},
            id="rotation-after-recovery",
        ),
        pytest.param([COMMITMENT], [build_recovery("x", signer="S")], {"a"}, id="wrong-code"),
        pytest.param(
            [COMMITMENT, build_recovery("a", next_key="S")],
            [build_recovery("x", 2), build_recovery("y", 1)],
            {"a"},
            id="replaced-code",
        ),
        pytest.param(
            [build_rotation("a", "b")], [build_rotation("a", "x")], {"b"}, id="second-rotation"
        ),
        pytest.param(
            [build_rotation("a", "b")],
            [COMMITMENT, build_recovery("x")],
            {"b"},
            id="commitment-by-a-retired-key",
        ),
        pytest.param(
            [build_rotation("a", "b")],
            [build_rotation("z", "a", first="z")],
            {"b"},
            id="retired-key-joins-another-lineage",
        ),
        pytest.param([], [build_rotation("x", "y")], {"a"}, id="non-member-names-the-lineage"),
        pytest.param(
            [build_rotation("a", "b"), build_rotation("a", "x")], [], set(), id="dishonest-relay"
        ),
        pytest.param(
            [build_rotation("a", "b"), COMMITMENT, build_recovery("x")],
            [],
            set(),
            id="dishonest-relay-and-late-commitment",
        ),
        pytest.param([build_rotation("a", "b"), build_rotation("b", "a")], [], set(), id="cycle"),
    ],
)
def test_level_goes_to_expected_key(checked, unchecked, expected):
    assert list_posters(checked, unchecked) == expected


@pytest.mark.parametrize("revoked_key", ["a", "thief", "b"])
def test_revocation_of_any_key_survives_recovery(revoked_key):
    records = [COMMITMENT, THEFT, build_recovery("b")]
    assert list_posters(records, permits=[build_revocation("root", revoked_key)]) == set()


def test_retired_key_cannot_attach_revoked_key_to_its_lineage():
    checked = [COMMITMENT, build_recovery("b")]
    permits = [build_revocation("root", "thief")]
    assert list_posters(checked, [THEFT], permits) == {"b"}


def test_only_successor_permits_count():
    permits = [build_grant("a", "old"), build_grant("b", "new"), build_revocation("a", "new")]
    assert list_posters([build_rotation("a", "b")], permits=permits) == {"b", "new"}


def test_contested_admin_revocations_stay_in_force():
    records = [build_rotation("a", "b"), build_rotation("a", "x")]
    permits = [build_grant("root", "c"), build_grant("root", "d"), build_revocation("b", "c")]
    assert list_posters(records, permits=permits) == {"d"}


@pytest.mark.parametrize(
    ("allowed", "expected"),
    [
        ({"a": Level.POSTER}, Level.POSTER),
        ({"a": Level.ADMIN, "b": Level.OBSERVER}, Level.OBSERVER),
        ({"a": Level.OBSERVER, "c": Level.POSTER}, Level.POSTER),
    ],
)
def test_successor_inherits_allow_list_entry(allowed, expected):
    records = carry_records([build_rotation("a", "b"), build_rotation("b", "c")])
    policy = resolve_policy(records, [], allowed)
    assert [policy.get_level(key) for key in "abc"] == [Level.OBSERVER, Level.OBSERVER, expected]


_keys = st.sampled_from(["root", "a", "b", "c", "d", "e"])
_first_keys = st.sampled_from(["root", "a", "a", "b"])
_recovery_keys = st.sampled_from(["R", "S"])
_key_records = st.one_of(
    st.builds(build_commitment, _keys, _recovery_keys, _first_keys),
    st.builds(
        build_rotation, _keys, _keys, st.none() | _recovery_keys, st.integers(0, 1), _first_keys
    ).filter(lambda record: record.signer != record.successor),
    st.builds(
        build_recovery, _keys, st.integers(1, 2), _recovery_keys, _recovery_keys, _first_keys
    ),
)
_carried_records = st.builds(
    CarriedKeyRecord, _key_records, st.sampled_from(["relay", "non-member"])
)


@settings(max_examples=150)
@given(st.lists(_carried_records, max_size=10), permit_histories, st.randoms())
def test_policy_is_independent_of_arrival_order(carried_records, permits, rng):
    expected = resolve_policy(carried_records, permits)
    rng.shuffle(carried_records)
    rng.shuffle(permits)
    policy = resolve_policy(carried_records, permits)
    assert policy.successions == expected.successions
    assert (policy.levels, policy.trust.revoked) == (expected.levels, expected.trust.revoked)
    assert not any(map(policy.is_member, policy.successions.current_keys))


def generate_honest_history(rng):
    """Return records that a relay would accept in turn, and the keys that they leave unusable."""
    lineage = Lineage.from_first_key("a")
    records = []
    for index in range(rng.randint(1, 6)):
        key, recovery_key, count = lineage.current_key, lineage.recovery_key, lineage.recovery_count
        options = [build_rotation(key, f"key{index}", recovery_key, count)]
        if recovery_key is None:
            options.append(build_commitment(key, f"code{index}"))
        else:
            options.append(build_recovery(f"key{index}", count + 1, recovery_key, recovery_key))
            options.append(build_recovery(key, count + 1, recovery_key, f"code{index}"))
        records.append(rng.choice(options))
        assert find_conflict_reason(lineage, records[-1]) is None
        lineage = resolve_lineages(carry_records(records), ["relay"])["a"]
    used_keys = {key for record in records for key in record.signing_keys}
    return records, lineage, sorted(used_keys - {lineage.current_key, lineage.recovery_key})


@pytest.mark.parametrize("seed", range(3))
def test_leaked_former_keys_cannot_change_lineage(seed):
    rng = random.Random(seed)
    for _ in range(150):
        records, lineage, leaked_keys = generate_honest_history(rng)
        keys = [*leaked_keys, "x", "y", "z"]
        forgeries = []
        for _ in range(6):
            signer, successor, recovery_key = rng.sample(keys, 3)
            first, counter = rng.choice(["a", "a", "x"]), rng.randint(0, 3)
            forgeries += [
                build_commitment(signer, recovery_key, first),
                build_rotation(signer, successor, rng.choice([None, "R"]), counter, first),
                build_recovery(successor, counter + 1, signer, recovery_key, first),
            ]
        forgeries = rng.sample(forgeries, 6)
        assert all(find_conflict_reason(lineage, forgery) for forgery in forgeries)
        assert resolve_lineages(carry_records(records, forgeries), ["relay"])["a"] == lineage
