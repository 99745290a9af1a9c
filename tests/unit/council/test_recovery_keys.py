"""Recovery keys in charters, in the count and in the rounds."""

from itertools import permutations
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.councils import InMemoryCouncil
from support.error_kinds import expect_error_kind
from support.peers import Sender
from vera.council import charter_edits, rounds
from vera.council.attestation import recount_attestation
from vera.council.charter import build_charter, parse_charter
from vera.council.charter_toml import format_charter_toml, read_charter_toml
from vera.council.decision import Decision
from vera.council.tally import Ballot, Rule
from vera.errors import InputError, Invalid, Refused
from vera.governance.ballot_checks import check_amendment_ballot
from vera.trust.recovery_code import RecoveryCode
from vera.wire.config_reader import ConfigValue

SEATS = [Sender(str(index)).key for index in range(4)]
RECOVERY = Sender("recovery")
OTHER_KEY = Sender("other").key


def build_recoverable_charter(size, rule, **options):
    """The first member has the recovery key."""
    members = [{"name": f"m{index}", "key": SEATS[index], "domain": "h"} for index in range(size)]
    members[0]["recovery"] = RECOVERY.key
    return build_charter("ops", members, options.pop("proposers", []), {"deploy": rule}, **options)


def create_council(size, rule):
    council = InMemoryCouncil("h" * size)
    council.charter = council.first = build_recoverable_charter(size, rule)
    council.id = council.charter.digest
    return council


def propose_amendment(council, proposer=None):
    successor = charter_edits.replace_keys(council.charter, [SEATS[0]], OTHER_KEY)
    council.propose(successor.document, "amend", proposer=proposer)


class TestCharter:
    @pytest.mark.parametrize("key", [SEATS[0], SEATS[1], RECOVERY.key, "x", None])
    def test_shared_or_invalid_recovery_key_is_ill_formed(self, key):
        document = build_recoverable_charter(2, Rule("1")).document
        document["members"][1]["recovery"] = OTHER_KEY
        assert len(parse_charter(document).recovery_keys) == 2
        document["members"][1]["recovery"] = key
        with pytest.raises(Invalid):
            parse_charter(document)

    @pytest.mark.parametrize("field", ["proposers", "viewers"])
    def test_recovery_key_has_no_other_role(self, field):
        with pytest.raises(Invalid):
            build_recoverable_charter(1, Rule("1"), **{field: [RECOVERY.key]})

    @pytest.mark.parametrize(
        ("claims", "recorded"),
        [
            ({1: OTHER_KEY}, {0: RECOVERY.key, 1: OTHER_KEY}),
            ({0: OTHER_KEY}, {0: OTHER_KEY}),
            ({1: OTHER_KEY, 2: OTHER_KEY}, {0: RECOVERY.key}),
            ({1: RECOVERY.key, 2: SEATS[0]}, {0: RECOVERY.key}),
        ],
    )
    def test_registered_key_is_recorded_unless_it_is_shared(self, claims, recorded):
        charter = build_recoverable_charter(3, Rule("1"))
        registered = {SEATS[index]: key for index, key in claims.items()}
        result = charter_edits.record_recovery_keys(charter, registered.get, charter)
        assert result.recovery_keys == {SEATS[index]: key for index, key in recorded.items()}

    def test_key_that_the_author_chose_is_kept(self):
        charter = build_recoverable_charter(1, Rule("1"))
        assert charter_edits.record_recovery_keys(charter, lambda _: OTHER_KEY, None) == charter


class TestCount:
    def test_recovery_key_passes_an_amendment_over_the_no_of_its_seat(self):
        council = create_council(2, Rule("1"))
        propose_amendment(council, RECOVERY)
        ballots = [council.sign_ballot(0, "no"), council.sign_ballot(1)]
        assert not council.count_ballots(ballots).approved
        ballots.append(council.sign_ballot(RECOVERY, domain="h"))
        assert recount_attestation(council.seal_attestation(ballots), council.id).approved
        with expect_error_kind("unknown_sealer"):
            recount_attestation(council.seal_attestation(ballots, RECOVERY), council.id)

    def test_seat_counts_once(self):
        council = create_council(2, Rule("1"))
        propose_amendment(council)
        ballots = [council.sign_ballot(0), council.sign_ballot(RECOVERY, domain="h")]
        assert council.count_ballots(ballots).count.tally.approvals == 1

    def test_recovery_key_has_no_part_in_an_ordinary_proposal(self):
        council = create_council(1, Rule("1")).propose(proposer=RECOVERY)
        assert not council.proposal.is_valid_under(council.id, council.charter)
        assert not council.count_ballots([council.sign_ballot(RECOVERY, domain="h")]).approved

    def test_seat_is_the_proposer_of_its_recovery_key(self):
        council = create_council(2, Rule(1, proposer_votes=False))
        propose_amendment(council, RECOVERY)
        ballots = [council.sign_ballot(0), council.sign_ballot(RECOVERY, domain="h")]
        assert not council.count_ballots(ballots).approved


class RoundModel:
    """Rival amendments in round order. A thief has the first seat's key."""

    def __init__(self, size, rule, amendment_count=3):
        self.charter = build_recoverable_charter(size, rule)
        self.proposals = []
        self.ballots = []
        for _ in range(amendment_count):
            self.propose(SEATS[0])

    def propose(self, proposer):
        index = len(self.proposals)
        fields = {"digest": str(index), "action": index, "round": index, "proposer": proposer}
        self.proposals.append(SimpleNamespace(rule="amend", is_amendment=True, **fields))
        return index

    def count_all(self, ballots=None):
        ballots = self.ballots if ballots is None else ballots
        return [Decision.from_ballots(self.charter, item, ballots) for item in self.proposals]

    def sign(self, key, index, vote):
        seq = len(self.ballots) + 1
        self.ballots.append((str(index), Ballot(key, vote, 0, "h", 0, digest=str(seq), seq=seq)))

    def sign_if_allowed(self, key, index, vote, visible_ballots=None):
        amendments = self.count_all(visible_ballots)
        seat, recovery_key = (SEATS[0], key) if key == RECOVERY.key else (key, None)
        try:
            check_amendment_ballot(amendments[index], amendments, seat, vote, recovery_key)
        except Refused:
            return False
        self.sign(key, index, vote)
        return True

    def list_passed(self):
        return [index for index, item in enumerate(self.count_all()) if item.approved]


# A signer's index (-1 for the recovery key), an amendment, a vote, and whether it sees all ballots.
STEPS = st.lists(
    st.tuples(
        st.integers(-1, 3), st.integers(0, 2), st.sampled_from(["yes", "yes", "no"]), st.booleans()
    ),
    min_size=4,
    max_size=24,
)


def run_steps(model, steps, *, stop_at_pass=False):
    for signer_index, index, vote, sees_all in steps:
        if stop_at_pass and model.list_passed():
            return
        key = RECOVERY.key if signer_index < 0 else SEATS[signer_index]
        if key == SEATS[0]:
            model.sign(key, index, vote)
        elif key == RECOVERY.key or key in model.charter.electorate:
            own_ballots = [item for item in model.ballots if item[1].voter == key]
            model.sign_if_allowed(key, index, vote, None if sees_all else own_ballots)


@pytest.mark.slow
class TestProperties:
    @settings(max_examples=300, deadline=None)
    @given(STEPS)
    def test_thief_and_recovery_key_pass_no_conflicting_amendments_under_bft(self, steps):
        model = RoundModel(4, Rule("bft"))
        run_steps(model, steps)
        assert len(model.list_passed()) <= 1

    @settings(max_examples=300, deadline=None)
    @given(STEPS, st.sampled_from([(2, "1"), (3, "2/3"), (3, "1"), (4, "bft")]))
    def test_owner_replaces_the_seat_whatever_the_thief_has_signed(self, steps, council):
        size, threshold = council
        model = RoundModel(size, Rule(threshold))
        run_steps(model, [step for step in steps if step[0] >= 0], stop_at_pass=True)
        if model.list_passed():
            return
        replacement = model.propose(RECOVERY.key)
        model.sign(SEATS[0], replacement, "no")
        assert model.sign_if_allowed(RECOVERY.key, replacement, "yes")
        for key in SEATS[1:size]:
            for index in range(replacement):
                model.sign_if_allowed(key, index, "no")
        for key in SEATS[1:size]:
            assert model.sign_if_allowed(key, replacement, "yes")
        assert model.list_passed() == [replacement]

    @settings(max_examples=200, deadline=None)
    @given(STEPS, st.randoms())
    def test_result_is_independent_of_arrival_order(self, steps, random):
        model = RoundModel(3, Rule("2/3"))
        for signer_index, index, vote, _ in steps:
            model.sign([*SEATS, RECOVERY.key][signer_index], index, vote)

        def compute_result(ballots):
            amendments = model.count_all(ballots)
            adopted = rounds.resolve_conflict(amendments, {*SEATS, RECOVERY.key})
            standing_ballots = [item.count.effective_ballots for item in amendments]
            return standing_ballots, [item.proposal.digest for item in adopted]

        shuffled_ballots = random.sample(model.ballots, len(model.ballots))
        assert compute_result(shuffled_ballots) == compute_result(model.ballots)

    @settings(max_examples=300, deadline=None)
    @given(STEPS, STEPS)
    def test_leaked_keys_with_linear_chains_never_displace_an_amendment(self, steps, later_steps):
        model = RoundModel(3, Rule("2/3"))
        for signer_index, index, vote, _ in steps:
            if not model.list_passed():
                model.sign_if_allowed(SEATS[signer_index % 3], index, vote)
        if not (passed := model.list_passed()):
            return
        for signer_index, index, vote, _ in later_steps:
            model.sign(SEATS[signer_index % 3], index, vote)
        adopted = rounds.resolve_conflict(model.count_all(), SEATS)
        assert [item.proposal.round for item in adopted] == passed


def test_member_does_not_complete_an_amendment_that_a_recovery_key_contradicts():
    model = RoundModel(3, Rule("2/3"), 1)
    model.sign(SEATS[0], 0, "yes")
    replacement = model.propose(RECOVERY.key)
    assert model.sign_if_allowed(RECOVERY.key, replacement, "yes")
    assert not model.sign_if_allowed(SEATS[1], 0, "yes")
    for key in SEATS[1:3]:
        assert not model.list_passed()
        model.sign(key, replacement, "no")
    assert model.sign_if_allowed(SEATS[1], 0, "yes")


@pytest.mark.parametrize("signers", list(permutations([SEATS[0], RECOVERY.key])))
def test_neither_key_of_a_seat_displaces_what_the_other_passed(signers):
    model = RoundModel(1, Rule("1"), 2)
    for index, key in enumerate(signers):
        model.sign(key, index, "yes")
    assert len(rounds.resolve_conflict(model.count_all(), signers)) == 2


def test_late_yes_of_an_absent_member_displaces_nothing():
    model = RoundModel(3, Rule("2/3"), 2)
    for seat_index, index in ((0, 0), (1, 1), (0, 1), (2, 0)):
        model.sign(SEATS[seat_index], index, "yes")
    assert len(rounds.resolve_conflict(model.count_all(), SEATS)) == 1
    assert len(rounds.resolve_conflict(model.count_all(), SEATS, {SEATS[2]})) == 2


class TestCharterFile:
    def read_charter(self, recovery_key):
        toml = "\n".join(format_charter_toml(build_recoverable_charter(2, Rule("1"))))
        config = ConfigValue.from_toml(toml.replace(RECOVERY.key, recovery_key), "ops.toml")
        return read_charter_toml(config, str)

    def test_recovery_key_survives_a_round_trip(self):
        assert self.read_charter(RECOVERY.key).recovery_keys == {SEATS[0]: RECOVERY.key}

    def test_key_of_a_member_is_refused(self):
        with pytest.raises(InputError, match="appears elsewhere"):
            self.read_charter(SEATS[1])

    def test_code_is_refused_and_not_repeated(self):
        code = RecoveryCode().format_text()
        with pytest.raises(InputError, match="never the recovery code") as raised:
            self.read_charter(code)
        assert code not in raised.value.message
