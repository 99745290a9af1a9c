"""Exhaustive search of the amendment rounds, over every order of ballots and every partial view.

A state has one row for each member, with that member's vote on each amendment. Members of one
domain are interchangeable, so their rows are sorted.
"""

from functools import cache
from itertools import combinations
from types import SimpleNamespace

import pytest

from vera.council import rounds
from vera.council.decision import Decision
from vera.council.tally import Ballot, BallotCount, Rule

SILENT = ""
BOTH_DOMAINS = Rule("1/2", ["h", "i"], True)


class CouncilModel:
    """`domains` has one letter per member. `charters` has one per amendment, in round order."""

    def __init__(self, domains, rule, charters):
        self.domains, self.rule, self.charters = domains, rule, charters
        self.electorate = {str(index): domain for index, domain in enumerate(domains)}
        self.count_amendment = cache(self.count_amendment)
        self.allows_yes_in_any_view = cache(self.allows_yes_in_any_view)

    def count_amendment(self, index, votes):
        members = zip(self.electorate.items(), votes, strict=True)
        ballots = [Ballot(key, vote, 0, domain, 0) for (key, domain), vote in members if vote]
        charter = (self.charters + "*")[index]
        proposal = SimpleNamespace(action=charter, round=index, digest=str(index))
        count = BallotCount(self.electorate, [self.rule], ballots, irrevocable=True)
        return Decision(None, proposal, count)

    def count_all(self, state):
        columns = zip(*state, strict=True)
        return [self.count_amendment(index, votes) for index, votes in enumerate(columns)]

    def allows_yes(self, state, member, index):
        amendments = self.count_all(state)
        return rounds.find_blocking_amendment(str(member), amendments[index], amendments) is None

    def allows_yes_in_any_view(self, state, member, index):
        """Return whether `allows_yes` holds if a relay withholds any subset of others' ballots."""
        if self.allows_yes(state, member, index):
            return True
        for other, row in enumerate(state):
            for hidden, vote in enumerate(row):
                if other != member and vote:
                    view = self.sort_rows(set_vote(state, other, hidden, SILENT), fixed=member)
                    if self.allows_yes_in_any_view(view, member, index):
                        return True
        return False

    def sort_rows(self, state, fixed=None):
        rows = list(state)
        for domain in set(self.domains):
            members = [
                index
                for index, name in enumerate(self.domains)
                if name == domain and index != fixed
            ]
            for member, row in zip(members, sorted(state[index] for index in members), strict=True):
                rows[member] = row
        return tuple(rows)

    def list_reachable_states(self):
        initial = ((SILENT,) * len(self.charters),) * len(self.domains)
        reached, pending = {initial}, [initial]
        while pending:
            state = pending.pop()
            for member, row in enumerate(state):
                for index in (index for index, vote in enumerate(row) if not vote):
                    may_approve = self.allows_yes_in_any_view(state, member, index)
                    for vote in ("no", "yes") if may_approve else ("no",):
                        successor = self.sort_rows(set_vote(state, member, index, vote))
                        if successor not in reached:
                            reached.add(successor)
                            pending.append(successor)
        return reached

    def list_passed_conflicts(self, state):
        passed = [amendment for amendment in self.count_all(state) if amendment.approved]
        return [
            (earlier, later)
            for earlier, later in combinations(passed, 2)
            if rounds.is_later_conflict(later, earlier)
        ]

    def can_pass_new_amendment(self, state):
        """Return whether a new amendment passes once every member that may vote yes has done so."""
        # A yes vote is not a promise for another proposal of the same charter, so if a charter
        # repeats, members first vote no on each amendment that they have not voted on.
        if len(set(self.charters)) < len(self.charters):
            state = tuple(tuple(vote or "no" for vote in row) for row in state)
        state = tuple((*row, SILENT) for row in state)
        index = len(self.charters)
        for _ in self.domains:
            for member, row in enumerate(state):
                if not row[index] and self.allows_yes(state, member, index):
                    state = set_vote(state, member, index, "yes")
        return self.count_all(state)[index].approved


def set_vote(state, member, index, vote):
    row = (*state[member][:index], vote, *state[member][index + 1 :])
    return (*state[:member], row, *state[member + 1 :])


def list_approvers(amendment):
    return {key for key in amendment.count.electorate if amendment.count.get_vote(key) == "yes"}


def list_councils():
    for size in range(1, 5):
        marks = [pytest.mark.slow] if size == 4 else []
        for required_count in range(1, size + 1):
            for charters in ("ABC", "ABA"):
                name = f"{required_count}-of-{size}-{charters}"
                yield pytest.param(
                    "h" * size, Rule(f"{required_count}/{size}"), charters, id=name, marks=marks
                )
    for domains, charters in (("hi", "ABC"), ("hhi", "ABC"), ("hhii", "AB"), ("hhhi", "AB")):
        yield pytest.param(domains, BOTH_DOMAINS, charters, id=f"{domains}-{charters}")


@pytest.mark.parametrize(("domains", "rule", "charters"), list(list_councils()))
def test_amendment_rounds_are_safe_and_live(domains, rule, charters):
    model = CouncilModel(domains, rule, charters)
    has_intersecting_quorums = 2 * rule.get_required_approvals(len(domains)) > len(domains)
    for state in model.list_reachable_states():
        for first, second in model.list_passed_conflicts(state):
            assert not has_intersecting_quorums, state
            assert list_approvers(first).isdisjoint(list_approvers(second)), state
        if not any(amendment.approved for amendment in model.count_all(state)):
            assert model.can_pass_new_amendment(state), state


def test_search_finds_conflicts_if_members_ignore_their_promises(monkeypatch):
    def find_only_earlier_amendment(member, amendment, amendments):
        blocking = find_blocking_amendment(member, amendment, amendments)
        return blocking if blocking and rounds.is_later_conflict(amendment, blocking) else None

    find_blocking_amendment = rounds.find_blocking_amendment
    monkeypatch.setattr(rounds, "find_blocking_amendment", find_only_earlier_amendment)
    model = CouncilModel("hh", Rule("1"), "AB")
    assert any(map(model.list_passed_conflicts, model.list_reachable_states()))


def test_search_finds_deadlock_if_a_yes_is_never_released(monkeypatch):
    monkeypatch.setattr(rounds, "find_promised_members", lambda *arguments: frozenset())
    model = CouncilModel("hh", Rule("1"), "AB")
    assert not model.can_pass_new_amendment((("yes", SILENT), (SILENT, "yes")))
