"""Runs a scenario's conditions, each with a real charter, proposal, ballots and attestation."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from vera import limits
from vera.council import records
from vera.council.attestation import VerificationPolicy, seal_attestation, verify_attestation
from vera.council.charter import Charter, build_charter
from vera.council.charter_toml import read_name, read_threshold
from vera.council.decision import Decision
from vera.council.tally import NO, YES, Ballot, Rule
from vera.system.clock import get_time_ms
from vera.wire.canonical import Json
from vera.wire.config_reader import ConfigValue
from vera.wire.validators import compute_digest
from vera_tools.scenarios.liveness import compute_pass_probability
from vera_tools.scenarios.outcome import Outcome, read_expectations
from vera_tools.scenarios.participants import Participants

_DECISION_TYPES = ("D0", "D1", "D2", "D3", "D4")
_RULE_NAME = "rule"
_EXPECTATION_KEYS = (
    "approved",
    "reason",
    "approvals",
    "electorate_size",
    "voided_voters",
    "missing_domains",
    "verified",
    "matches_published_policy",
)
# Besides its members and ballots, a condition signs a proposal and an attestation.
_EXTRA_SIGNATURE_COUNT = 2

type _Fields = dict[str, ConfigValue]


class _Member(NamedTuple):
    domain: str
    is_eligible: bool


class _Vote(NamedTuple):
    voter: str
    is_approval: bool
    counter: int
    domain: str
    is_on_original: bool = False  # Whether it is for the proposal before its amendment.


@dataclass(frozen=True)
class _VotingPolicy:
    decision_type: str | None
    electorate: dict[str, _Member]
    rule: Rule

    def list_mismatches(self, other: _VotingPolicy) -> list[str]:
        """Return MCX's error code for each part in which `other` differs."""
        mismatches = []
        if self.decision_type != other.decision_type:
            mismatches.append("policy_decision_type_mismatch")
        if self.electorate != other.electorate:
            mismatches.append("policy_electorate_mismatch")
        if sorted(self.rule.required_domains) != sorted(other.rule.required_domains):
            mismatches.append("policy_required_domains_mismatch")
        if self.rule.threshold != other.rule.threshold:
            mismatches.append("policy_threshold_mismatch")
        if self.rule.require_domain_assent != other.rule.require_domain_assent:
            mismatches.append("policy_require_domain_assent_mismatch")
        return mismatches


class ConditionRunner:
    def __init__(self, scenario_fields: _Fields, participants: Participants, bundle: str) -> None:
        self._participants = participants
        self._bundle = bundle
        self._default_proposal = scenario_fields["proposal"]
        self._default_decision_type = scenario_fields["decision_type"].read_choice(_DECISION_TYPES)
        electorates = scenario_fields["electorates"].read_entries()
        self._electorates = {name: _read_electorate(entry) for name, entry in electorates.items()}
        rules = scenario_fields["rules"].read_entries()
        self._rules = {name: _read_rule(entry) for name, entry in rules.items()}
        self._published_policy = None
        policy_table = scenario_fields["published_policy"]
        if policy_table.value is not None:
            policy_fields = policy_table.read_table("electorate", "rule", decision_type=None)
            self._published_policy = self._read_policy(policy_fields)

    def run_condition(self, condition: ConfigValue) -> Outcome:
        fields = condition.read_table(
            "name",
            "electorate",
            "rule",
            label=None,
            decision_id=None,
            proposal=None,
            amend=None,
            note=None,
            decision_type=self._default_decision_type,
            approve=[],
            reject=[],
            ballots=[],
            expect={},
        )
        name = fields["name"].read_text()
        policy = self._read_policy(fields)
        expected = read_expectations(fields["expect"], _EXPECTATION_KEYS)
        votes = list(_read_votes(fields, policy.electorate))
        signature_count = len(policy.electorate) + len(votes) + _EXTRA_SIGNATURE_COUNT
        self._participants.reserve_signatures(signature_count)

        charter = self._build_charter(policy)
        actions = self._build_actions(fields, name)
        decision = self._run_vote(charter, actions, votes)
        now = get_time_ms()
        recorder = self._participants.recorder
        attestation = seal_attestation(charter, [], decision, actions[-1], recorder, now)

        matches_published_policy = None
        policy_errors = []
        if published_policy := self._published_policy:
            if published_policy.decision_type is None:
                published_policy = replace(published_policy, decision_type=charter.name)
            policy_errors = published_policy.list_mismatches(policy)
            is_valid = _is_valid_under(attestation, self._build_charter(published_policy), now)
            matches_published_policy = is_valid and not policy_errors

        tally = decision.count.tally
        required_domains = dict.fromkeys(policy.rule.required_domains)
        missing_domains = [domain for domain in required_domains if domain in tally.missing_domains]
        actual = {
            "name": name,
            "label": fields["label"].read_optional_text(name),
            **decision.result,
            "threshold": policy.rule.threshold,
            "voided_voters": sorted(charter.names[key] for key in decision.count.void_ballots),
            "missing_domains": missing_domains,
            "verified": _is_valid_under(attestation, charter, now),
            "matches_published_policy": matches_published_policy,
            "policy_errors": policy_errors,
            "council": charter.digest,
            "attestation": attestation,
        }
        return Outcome(
            actual, expected, partial(compute_pass_probability, charter.electorate, tally.rule)
        )

    def _read_policy(self, fields: _Fields) -> _VotingPolicy:
        """Read a policy, whose electorate and rule are each either inline or a name."""
        decision_type = None
        if fields["decision_type"].value is not None:
            decision_type = fields["decision_type"].read_choice(_DECISION_TYPES)
        if isinstance(fields["electorate"].value, str):
            electorate = self._electorates[fields["electorate"].read_choice(self._electorates)]
        else:
            electorate = _read_electorate(fields["electorate"])
        if isinstance(fields["rule"].value, str):
            rule = self._rules[fields["rule"].read_choice(self._rules)]
        else:
            rule = _read_rule(fields["rule"])
        return _VotingPolicy(decision_type, electorate, rule)

    def _build_charter(self, policy: _VotingPolicy) -> Charter:
        members = []
        for name, member in policy.electorate.items():
            if member.is_eligible:
                key = self._participants.signers[name].key
                members.append({"name": name, "key": key, "domain": member.domain})
        charter_name = policy.decision_type or self._default_decision_type
        proposers = [self._participants.recorder.key]
        return build_charter(charter_name, members, proposers, {_RULE_NAME: policy.rule})

    def _build_actions(self, fields: _Fields, condition_name: str) -> list[Json]:
        """Return the original action, followed by the amended one if there is an `amend`."""
        has_own_proposal = fields["proposal"].value is not None
        tables = [fields["proposal"] if has_own_proposal else self._default_proposal]
        if fields["amend"].value is not None:
            tables.append(fields["amend"])
        proposal: dict[str, Json] = {"enforcement_bundle_hash": self._bundle}
        versions = []
        for table in tables:
            if not table.read_entries():
                table.raise_invalid("it must not be empty")
            proposal = proposal | table.value
            table.make_child("expires_at", proposal.get("expires_at")).read_integer(1)
            versions.append(proposal)
        decision_id = fields["decision_id"].read_optional_text(condition_name)
        return [
            records.build_action({"decision_id": decision_id, "proposal": version}, private=False)
            for version in versions
        ]

    def _run_vote(self, charter: Charter, actions: list[Json], votes: list[_Vote]) -> Decision:
        """Propose each action, sign the ballots, and count them for the last proposal."""
        proposals = [self._sign_proposal(charter, action) for action in actions]
        ballots = []
        for vote in votes:
            proposal = proposals[0] if vote.is_on_original else proposals[-1]
            ballots.append(self._sign_ballot(proposal, vote))
        return Decision.from_ballots(charter, proposals[-1], ballots)

    def _sign_proposal(self, charter: Charter, action: Json) -> records.Proposal:
        expires = get_time_ms() + limits.DEFAULT_PROPOSAL_LIFETIME_MS
        title = "A scenario's condition"
        draft = records.build_proposal_draft(
            charter.digest, charter, _RULE_NAME, title, compute_digest(action), None, expires
        )
        envelope = self._participants.sign_record(self._participants.recorder, draft)
        return records.parse_proposal(envelope, envelope.fields)

    def _sign_ballot(self, proposal: records.Proposal, vote: _Vote) -> tuple[str, Ballot]:
        choice = YES if vote.is_approval else NO
        draft = records.build_ballot_draft(proposal.digest, choice, vote.counter, vote.domain)
        envelope = self._participants.sign_record(self._participants.signers[vote.voter], draft)
        envelope_fields = envelope.fields
        return records.parse_ballot(records.verify_record(envelope_fields), envelope_fields)


def _is_valid_under(attestation: Json, charter: Charter, now: int) -> bool:
    return verify_attestation(attestation, VerificationPolicy(charter.digest), now).valid


def _read_electorate(electorate: ConfigValue) -> dict[str, _Member]:
    """Read a table of voter ids by domain, or a list of members."""
    entries: list[tuple[ConfigValue, _Member]] = []
    if isinstance(electorate.value, dict):
        for domain, voter_ids in electorate.read_entries().items():
            for voter_id in voter_ids.read_items():
                entries.append((voter_id, _Member(read_name(voter_ids, domain), is_eligible=True)))
    else:
        for item in electorate.read_items():
            fields = item.read_table("voter_id", "domain", eligible=True)
            member = _Member(read_name(fields["domain"]), fields["eligible"].read_boolean())
            entries.append((fields["voter_id"], member))
    if not 0 < len(entries) <= limits.MAX_COUNCIL_MEMBERS:
        electorate.raise_invalid(
            f"it must have from 1 to {limits.MAX_COUNCIL_MEMBERS:,} members, not {len(entries):,}"
        )
    members: dict[str, _Member] = {}
    for voter_id, member in entries:
        name = read_name(voter_id)
        if name in members:
            voter_id.raise_invalid("this voter is listed twice")
        members[name] = member
    return members


def _read_rule(table: ConfigValue) -> Rule:
    fields = table.read_table("threshold", required_domains=[], require_domain_assent=True)
    required_domains = [read_name(item) for item in fields["required_domains"].read_items()]
    threshold = read_threshold(fields["threshold"])
    return Rule(threshold, required_domains, fields["require_domain_assent"].read_boolean())


def _read_votes(condition_fields: _Fields, electorate: dict[str, _Member]) -> Iterator[_Vote]:
    for list_name in ("approve", "reject"):
        for item in condition_fields[list_name].read_items():
            voter = item.read_choice(electorate)
            domain = electorate[voter].domain
            yield _Vote(voter, is_approval=list_name == "approve", counter=0, domain=domain)
    has_amendment = condition_fields["amend"].value is not None
    for item in condition_fields["ballots"].read_items():
        yield _read_ballot(item, electorate, has_amendment=has_amendment)


def _read_ballot(
    table: ConfigValue, electorate: dict[str, _Member], *, has_amendment: bool
) -> _Vote:
    fields = table.read_table("voter", "approve", sequence=0, domain=None, cast_on="current")
    voter = fields["voter"].read_text()
    has_domain = fields["domain"].value is not None
    if not has_domain and voter not in electorate:
        table.raise_invalid("`domain` is required for a voter who is not in the electorate")
    is_on_original = fields["cast_on"].read_choice(("current", "original")) == "original"
    if is_on_original and not has_amendment:
        fields["cast_on"].raise_invalid('"original" is valid only in a condition with `amend`')
    return _Vote(
        voter=voter,
        domain=read_name(fields["domain"]) if has_domain else electorate[voter].domain,
        is_approval=fields["approve"].read_boolean(),
        counter=fields["sequence"].read_integer(),
        is_on_original=is_on_original,
    )
