"""Reads councils, proposals and ballots from the log, through its index."""

from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

from vera.council import records, rounds
from vera.council.charter import AMEND, Charter, parse_charter
from vera.council.decision import Decision
from vera.council.lockout import list_voting_credentials
from vera.council.records import Proposal
from vera.council.tally import Ballot, Reason
from vera.directory.active_posters import select_active_posters
from vera.errors import Invalid
from vera.governance.passkey_ballot_cache import PasskeyBallotCache
from vera.governance.usability import find_unusable_credentials
from vera.log.store import Store
from vera.trust.access_policy import AccessPolicy
from vera.trust.resolution import ResolvedTrust
from vera.wire import encryption, keys
from vera.wire.canonical import Json
from vera.wire.envelope import parse_records
from vera.wire.multipart import assemble_document, get_document_topic

_MAX_PREFIX_MATCHES = 64
_EMPTY_POLICY = AccessPolicy(ResolvedTrust(), {})


@dataclass(frozen=True)
class Council:
    id: str
    charters: list[Charter]  # indexed by epoch
    amendments: list[Decision]  # the amendment at index N replaced the charter of epoch N
    is_frozen: bool

    @property
    def charter(self) -> Charter:
        return self.charters[-1]

    @property
    def name(self) -> str:
        """The name in the first charter, which the council's id commits to."""
        return self.charters[0].name

    @property
    def proposal_topics(self) -> set[str]:
        """The topics of its proposals and amendments, under every charter."""
        return {
            records.get_proposal_topic(self.id, charter.digest, rule_name)
            for charter in self.charters
            for rule_name in (*charter.rules, AMEND)
        }


class CouncilRepository:
    def __init__(
        self,
        store: Store,
        get_policy: Callable[[], AccessPolicy] = lambda: _EMPTY_POLICY,
        own_key: str | None = None,
        list_invited_keys: Callable[[], Iterable[str]] = tuple,
    ) -> None:
        self._store = store
        self._get_policy = get_policy
        self._own_key = own_key
        self._list_invited_keys = list_invited_keys
        # Keyed by the digest and the sender of the document that contains the charter.
        self._cached_charters: dict[tuple[str, str | None], Charter] = {}
        self._passkey_ballots = PasskeyBallotCache(store)

    def find_council(self, council_id: str) -> Council | None:
        """Follow the amendments from the first charter. Return None if that is not in the log."""
        first_charter = self._load_charter(council_id, None, parse_charter)
        if first_charter is None or first_charter.epoch != 0:
            return None
        charters = [first_charter]
        amendments: list[Decision] = []
        while passed_amendments := self._find_passed_amendments(council_id, charters[-1]):
            adoption = self._select_adopted_amendment(passed_amendments)
            if adoption is None:
                return Council(council_id, charters, amendments, is_frozen=True)
            amendment, successor = adoption
            amendments.append(amendment)
            charters.append(successor)
        return Council(council_id, charters, amendments, is_frozen=False)

    def get_visible_senders(self, council: Council, *, include_revoked: bool = False) -> set[str]:
        """Return the keys whose records are listed. See `spec/council.md`, The wildcard."""
        senders = {key for charter in council.charters for key in charter.amending_keys}
        if any(charter.has_wildcard for charter in council.charters):
            policy = self._get_policy()
            senders |= select_active_posters(self._store, policy)
            if self._own_key is not None:
                senders.add(self._own_key)
            if include_revoked:
                senders.update(policy.trust.revoked)
                senders.update(self._list_invited_keys())  # A CI job's key expires.
                for key in policy.successions.tips:
                    if key in policy.former_posters or policy.get_current_key(key) in senders:
                        senders.add(key)
        return senders

    def list_amendments(self, council_id: str, charter: Charter) -> list[Decision]:
        topic = records.get_proposal_topic(council_id, charter.digest, AMEND)
        envelopes = self._store.read_topic_records([topic], 0, charter.amending_keys)
        return [
            self.count_ballots(charter, proposal)
            for proposal in parse_records(envelopes, records.parse_proposal)
            if proposal.is_valid_under(council_id, charter)
        ]

    def list_competing_amendments(self, amendment: Decision) -> list[Decision]:
        """Return every amendment of the same charter, with absent members as having promised."""
        absent_seats = self._find_absent_seats(amendment.charter)
        return [
            replace(other, promised_members=absent_seats)
            for other in self.list_amendments(amendment.proposal.council, amendment.charter)
        ]

    def find_successor(self, amendment: Decision) -> Charter | None:
        """Return the charter that `amendment` proposes, if it is stored and valid."""
        proposal = amendment.proposal
        charter = self._load_charter(
            proposal.action,
            proposal.proposer,
            lambda action: records.parse_successor(action, proposal, amendment.charter),
        )
        # A cached charter was checked against the amendment that loaded it first.
        if charter is None or not charter.is_successor_of(amendment.charter):
            return None
        return charter

    def find_proposals(self, id_prefix: str) -> list[Proposal]:
        entries = self._store.query_index(
            lambda index: list(islice(index.find_by_id(id_prefix), _MAX_PREFIX_MATCHES))
        )
        return list(parse_records(self._store.read_records(entries), records.parse_proposal))

    def get_decision(self, council: Council, proposal: Proposal) -> Decision | None:
        """Count `proposal`. Return None if it is valid under no charter of `council`."""
        for charter in council.charters:
            if proposal.is_valid_under(council.id, charter):
                break
        else:
            return None
        # A passed amendment must stay passed, so revocation does not change its count.
        policy = self._get_policy()
        revoked_keys = (
            () if proposal.is_amendment else set(filter(policy.is_revoked, charter.electorate))
        )
        decision = self.count_ballots(charter, proposal, revoked=revoked_keys)
        decision.is_proposer_admitted = (
            proposal.is_amendment
            or charter.is_listed(proposal.proposer)
            or proposal.proposer == self._own_key
            or policy.can_post(proposal.proposer)
        )
        if council.is_frozen:
            decision.end_reason = Reason.COUNCIL_FROZEN
        elif charter is not council.charter:
            adopted_action = council.amendments[charter.epoch].proposal.action
            is_adopted = proposal.is_amendment and proposal.action == adopted_action
            if not (is_adopted and decision.approved):
                decision.end_reason = Reason.SUPERSEDED
        elif proposal.is_amendment:
            decision.promised_members = self._find_members_unable_to_approve(decision)
        return decision

    def list_decisions(self, council: Council, unexpired_at: int | None) -> Iterator[Decision]:
        """Yield the council's decisions in reverse log order."""
        for proposal in self.list_proposals(council, unexpired_at):
            decision = self.get_decision(council, proposal)
            if decision is not None:
                yield decision

    def list_proposals(self, council: Council, unexpired_at: int | None) -> Iterator[Proposal]:
        """Yield proposals in reverse log order, without validating or counting them."""
        topics = council.proposal_topics
        senders = self.get_visible_senders(council, include_revoked=unexpired_at is None)
        envelopes = self._store.read_newest_records(topics, senders, unexpired_at)
        yield from parse_records(envelopes, records.parse_proposal)

    def count_ballots(
        self,
        charter: Charter,
        proposal: Proposal,
        other_count: Decision | None = None,
        before: int | None = None,
        *,
        only_digests: Container[str] | None = None,
        revoked: Container[str] = (),
    ) -> Decision:
        """Count the log's ballots on `proposal`, together with those of `other_count`.

        A logged ballot counts only if its position is less than `before` and its digest is in
        `only_digests`. Either filter is disabled if it is None.
        """
        ballots: list[tuple[str, Ballot]] = []
        if other_count is not None:
            ballots = [(proposal.digest, ballot) for ballot in other_count.count.decisive_ballots]
        topic = records.get_ballot_topic(proposal.digest)
        voters = [*charter.electorate, *charter.recovery_keys.values()]
        envelopes = self._store.read_topic_records([topic], 0, voters, before)
        if only_digests is not None:
            envelopes = (
                envelope for envelope in envelopes if envelope.digest.hex() in only_digests
            )
        ballots.extend(parse_records(envelopes, records.parse_ballot))
        if charter.passkeys:
            ballots.extend(
                (proposal.digest, ballot)
                for ballot in self._passkey_ballots.list_ballots(charter, proposal, before)
                if only_digests is None or ballot.digest in only_digests
            )
        return Decision.from_ballots(charter, proposal, ballots, revoked)

    def read_action(self, decision: Decision, recipient: keys.Signer | None) -> Json:
        """Return the action with its salt.

        Returns None if it is not stored, is not the proposed one, or is private and `recipient`
        cannot decrypt it.
        """
        proposal = decision.proposal
        action = self.read_document(proposal.sealed or proposal.action, proposal.proposer)
        try:
            if proposal.sealed:
                if recipient is None:
                    return None
                recipients = decision.charter.recipients
                action = encryption.decrypt_value(action, proposal.proposer, recipients, recipient)
            if proposal.is_amendment:
                records.parse_successor(action, proposal, decision.charter)
            records.parse_action_value(action, proposal)
        except Invalid:
            return None
        return action

    def read_document(self, digest: str, sender: str | None) -> Json:
        """Assemble the multipart document with `digest`, from `sender` or else from any key."""
        senders = [sender] if sender else None
        envelopes = self._store.read_topic_records([get_document_topic(digest)], 0, senders)
        return assemble_document(digest, envelopes)

    def _find_passed_amendments(self, council_id: str, charter: Charter) -> list[Decision]:
        amendments = self.list_amendments(council_id, charter)
        passed_amendments = [amendment for amendment in amendments if amendment.approved]
        if not _has_conflict(passed_amendments):
            return passed_amendments
        # Without this recount, a key of an earlier epoch could freeze the council with a late yes.
        signers = [*(charter.electorate.keys() - charter.passkeys), *charter.recovery_keys.values()]
        ordered_keys = set(filter(self._store.has_linear_chain, signers))
        absent_seats = self._find_absent_seats(charter)
        return rounds.resolve_conflict(amendments, ordered_keys, absent_seats) or passed_amendments

    def _select_adopted_amendment(
        self, passed_amendments: list[Decision]
    ) -> tuple[Decision, Charter] | None:
        """Return an amendment with its charter. None means that the council is frozen."""
        if _has_conflict(passed_amendments):
            return None
        for amendment in passed_amendments:
            successor = self.find_successor(amendment)
            if successor is not None:
                return amendment, successor
        return None

    def _find_members_unable_to_approve(self, amendment: Decision) -> frozenset[str]:
        amendments = self.list_amendments(amendment.proposal.council, amendment.charter)
        absent_seats = self._find_absent_seats(amendment.charter)
        return rounds.find_promised_members(
            replace(amendment, promised_members=absent_seats), amendments
        )

    def _find_absent_seats(self, charter: Charter) -> frozenset[str]:
        """Return the members from whom a relay accepts no further ballot on an amendment."""
        unusable = find_unusable_credentials(charter, self._get_policy())
        return frozenset(
            seat
            for seat in charter.electorate
            if not list_voting_credentials(charter, seat, unusable)
        )

    def _load_charter(
        self, digest: str, sender: str | None, parse_document: Callable[[Json], Charter]
    ) -> Charter | None:
        cache_key = digest, sender
        if cache_key not in self._cached_charters:
            with suppress(Invalid):
                document = self.read_document(digest, sender)
                self._cached_charters[cache_key] = parse_document(document)
        return self._cached_charters.get(cache_key)


def _has_conflict(amendments: list[Decision]) -> bool:
    return len({amendment.proposal.action for amendment in amendments}) > 1
