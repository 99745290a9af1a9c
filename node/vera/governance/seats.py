"""`SeatService`: the amendments that add, remove or replace one key, with this key's own yes."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from vera import limits
from vera.council import charter_edits, records
from vera.council.charter import Charter
from vera.council.charter_toml import read_name
from vera.council.decision import Decision, DecisionState
from vera.council.tally import YES
from vera.directory.node_directory import NodeDirectory
from vera.errors import InputError, Refused
from vera.governance.ballots import BallotService
from vera.governance.councils import CouncilRegistry
from vera.governance.discovery import Provenance, find_recoverable_councils
from vera.governance.proposals import ProposalService
from vera.governance.repository import Council
from vera.remedies import Remedy
from vera.sync.results import Posted
from vera.sync.service import SyncService
from vera.system.clock import get_time_ms
from vera.text.escaping import escape_untrusted, quote_untrusted
from vera.wire.canonical import Json
from vera.wire.config_reader import ConfigValue
from vera.wire.keys import Signer, abbreviate_key
from vera.wire.validators import compute_digest

# A retired key cannot propose again, so its successor gets the longest time to collect votes.
_REPLACEMENT_LIFETIME_MS = limits.MAX_PROPOSAL_LIFETIME_MS


@dataclass(frozen=True)
class SeatAmendment:
    council_id: str
    council_name: str  # untrusted text
    proposal: str | None = None  # the amendment's id; None if none could be proposed
    has_passed: bool = False
    problem: str | None = None  # why there is no amendment, or why it lacks the proposer's yes
    is_trusted: bool = True  # whether this node trusts the council
    charter: Charter | None = None  # the proposed one

    def to_json(self) -> dict[str, Json]:
        return {
            "council": self.council_id,
            "name": escape_untrusted(self.council_name),
            "proposal": self.proposal,
            "passed": self.has_passed,
            "problem": self.problem,
            "trusted": self.is_trusted,
        }

    def format_summary(self) -> str:
        """Return one escaped line."""
        parts = []
        if self.proposal:
            state = "has passed" if self.has_passed else "waits for votes"
            parts.append(f"the amendment {self.proposal[:16]} {state}")
        if self.problem:
            parts.append(self.problem)
        if not self.is_trusted:
            parts.append(f"this node does not trust its id, {self.council_id}")
        return f"Council {quote_untrusted(self.council_name)}: {'; '.join(parts)}"


class SeatService:
    def __init__(
        self,
        node_directory: NodeDirectory,
        sync_service: SyncService,
        councils: CouncilRegistry,
        proposals: ProposalService,
        ballots: BallotService,
    ) -> None:
        self._node_directory = node_directory
        self._sync_service = sync_service
        self._councils = councils
        self._repository = councils.repository
        self._proposals = proposals
        self._ballots = ballots

    def replace_seats(
        self, old_keys: Collection[str], new_key: str, recovery_signer: Signer | None = None
    ) -> list[SeatAmendment]:
        """Propose to put `new_key` wherever a trusted council's charter has one of `old_keys`.

        A repetition returns the same amendments. A relay's failure is raised; an obstacle in one
        council is that result's `problem`. If `new_key` is in `old_keys`, the amendment only
        records its present recovery key.

        With `recovery_signer`, that key signs, and the councils are those in the log whose charter
        records it. See `spec/council.md`, Replacing a seat, for those that become trusted.
        """
        self._sync_relays()
        if recovery_signer is None:
            provenances = [(item, Provenance.TRUSTED) for item in self._councils.list_councils()]
        else:
            provenances = find_recoverable_councils(
                self._node_directory, self._repository, {*old_keys, new_key}, recovery_signer.key
            )
        results = []
        for council, provenance in provenances:
            if provenance is Provenance.TRUSTED:
                self._councils.trust(council.id)
            if result := self._replace_seat(council, old_keys, new_key, recovery_signer):
                results.append(replace(result, is_trusted=provenance is Provenance.TRUSTED))
        return results

    def add_member(
        self, council: str | None, key: str, name: str, domain: str, *, vote: bool = True
    ) -> SeatAmendment:
        """Propose a seat for `key`, which is a full key or a name. `vote` adds this key's yes."""
        active_council = self._councils.find_active_council(council, sync=True)
        name = read_name(ConfigValue(name, "the member's name"))
        domain = read_name(ConfigValue(domain, "the member's domain"))
        key = self._councils.find_charter_key(key)
        self._check_key_is_usable(key)
        successor = charter_edits.add_member(active_council.charter, name, key, domain)
        title = f"Add the member {quote_untrusted(name)}"
        return self._amend_charter(active_council, successor, title, vote=vote)

    def remove_member(
        self, council: str | None, member: str, *, vote: bool = True
    ) -> SeatAmendment:
        """Propose to remove a member, viewer or proposer, given as for `find_seat`."""
        active_council = self._councils.find_active_council(council, sync=True)
        charter = active_council.charter
        seat = self.find_seat(charter, member)
        successor = charter_edits.remove_seat(charter, seat)
        title = f"Remove {_format_seat(charter, seat)}"
        return self._amend_charter(active_council, successor, title, vote=vote)

    def replace_member(
        self,
        council: str | None,
        member: str,
        new_key: str | None = None,
        recovery_signer: Signer | None = None,
        *,
        vote: bool = True,
    ) -> SeatAmendment:
        """Propose `new_key` for the seat `member`; by default, the successor of its key.

        If the key has no successor, the amendment only records its present recovery key. With the
        seat's own `recovery_signer`, it also removes the seat's passkeys.
        """
        active_council = self._councils.find_active_council(council, sync=True)
        charter = active_council.charter
        seat = self.find_seat(charter, member)
        if seat not in charter.named_keys:
            raise InputError(f"{_format_seat(charter, seat)} has no key to replace")
        policy = self._node_directory.get_policy()
        successor_key = policy.get_current_key(seat)
        key = self._councils.find_charter_key(new_key) if new_key else successor_key
        self._check_key_is_usable(key)
        is_own_recovery = recovery_signer and recovery_signer.key == charter.recovery_keys.get(seat)
        successor = charter_edits.replace_keys(
            charter,
            [seat],
            key,
            keep_passkeys=key == successor_key and not is_own_recovery,
            keep_recovery_key=key == successor_key,
        )
        title = f"Update the keys of {_format_seat(charter, seat)}"
        return self._amend_charter(active_council, successor, title, recovery_signer, vote=vote)

    def find_seat(self, charter: Charter, member: str) -> str:
        """Resolve a member's name in `charter`, or else a key, a key's name or a member's id."""
        seats = [*charter.electorate, *charter.viewers, *charter.proposers]
        for seat in seats:
            if member in (seat, charter.names.get(seat)):
                return seat
        policy = self._node_directory.get_policy()
        key = self._node_directory.lookup.find_key(member, for_authority=False)
        for seat in seats:
            if policy.get_current_key(seat) == policy.get_current_key(key):
                return seat
        raise InputError(
            f"{quote_untrusted(member)} is not in the charter",
            Remedy.SHOW_COUNCIL,
            kind="not_a_member",
        )

    def _replace_seat(
        self,
        council: Council,
        old_keys: Collection[str],
        new_key: str,
        recovery_signer: Signer | None,
    ) -> SeatAmendment | None:
        charter = council.charter
        replaced_keys = set(old_keys)
        recovered_seat = recovery_signer and charter.find_recovered_seat(recovery_signer.key)
        if recovered_seat and recovered_seat != new_key:
            replaced_keys.add(recovered_seat)  # A thief may have put an unrelated key there.
        if replaced_keys.isdisjoint(charter.named_keys):
            adoption = next(_list_adoptions(council, new_key), None)
            if (
                adoption is None
                and recovery_signer
                and _was_recovery_key_removed(council, recovery_signer.key)
            ):
                problem = "an amendment has removed this seat and its recovery key"
                return SeatAmendment(council.id, council.name, problem=problem)
            return adoption

        policy = self._node_directory.get_policy()
        # Before a rotation takes effect, only this node's old key resolves to the recovery key.
        candidates = map(policy.get_recovery_key, (new_key, self._node_directory.key))
        recovery_key = next(filter(None, candidates), None)
        try:
            # A thief may have enrolled a passkey, and with one the new key could not vote.
            keep_passkeys = recovered_seat in (None, new_key)
            successor = charter_edits.replace_keys(
                charter, replaced_keys, new_key, keep_passkeys=keep_passkeys
            )
            successor = charter_edits.record_recovery_keys(
                successor, lambda key: recovery_key if key == new_key else None, charter
            )
            if not charter_edits.has_changes(charter, successor):
                return None
            if council.is_frozen:
                raise InputError("it is frozen")
            self._proposals.check_amender(charter, recovery_signer)
        except (InputError, Refused) as error:
            return SeatAmendment(council.id, council.name, problem=error.message)
        title = f"Replace a key with {abbreviate_key(new_key)}"
        return self._propose_once(
            council, successor, title, recovery_signer, _REPLACEMENT_LIFETIME_MS, vote=True
        )

    def _amend_charter(
        self,
        council: Council,
        successor: Charter,
        title: str,
        recovery_signer: Signer | None = None,
        *,
        vote: bool,
    ) -> SeatAmendment:
        successor = self._councils.record_recovery_keys(successor, council.charter)
        if not charter_edits.has_changes(council.charter, successor):
            raise InputError("this amendment would change nothing", kind="no_change")
        self._sync_relays()
        lifetime_ms = limits.DEFAULT_PROPOSAL_LIFETIME_MS
        return self._propose_once(
            council, successor, title, recovery_signer, lifetime_ms, vote=vote
        )

    def _propose_once(
        self,
        council: Council,
        successor: Charter,
        title: str,
        recovery_signer: Signer | None,
        lifetime_ms: int,
        *,
        vote: bool,
    ) -> SeatAmendment:
        """Propose `successor` unless an open amendment has it, and add the signer's yes."""
        signer_key = recovery_signer.key if recovery_signer else self._node_directory.key
        if recovery_signer is None:
            self._node_directory.identity.load_signer()
        decision = self._find_open_amendment(council, successor, signer_key)
        if decision is None:
            posted = self._proposals.publish_amendment(
                council, successor, title, lifetime_ms, recovery_signer=recovery_signer
            )
            _check_published(posted)
            decision = self._count_amendment(council, posted.digest)
        digest = decision.proposal.digest
        has_seat = recovery_signer or signer_key in council.charter.electorate
        problem = self._add_yes(council, digest, recovery_signer) if vote and has_seat else None
        has_passed = self._count_amendment(council, digest).approved
        return SeatAmendment(
            council.id, council.name, digest, has_passed, problem, charter=successor
        )

    def _add_yes(self, council: Council, digest: str, recovery_signer: Signer | None) -> str | None:
        """Vote yes, unless the signer has voted. Return why that is not allowed, or None."""
        signer_key = recovery_signer.key if recovery_signer else self._node_directory.key
        with self._ballots.lock_ballots():
            decision = self._count_amendment(council, digest)
            if any(ballot.signer == signer_key for ballot in decision.count.ballots):
                return None
            try:
                self._ballots.check_ballot(decision, YES, recovery_signer=recovery_signer)
            except Refused as error:
                return error.message
            _check_published(self._ballots.publish_ballot(decision, YES, None, recovery_signer))
        return None

    def _find_open_amendment(
        self, council: Council, successor: Charter, proposer: str
    ) -> Decision | None:
        action_digest = compute_digest(records.build_action(successor.document, private=False))
        for amendment in reversed(self._repository.list_amendments(council.id, council.charter)):
            proposal = amendment.proposal
            if (proposal.action, proposal.proposer) == (action_digest, proposer):
                decision = self._count_amendment(council, proposal.digest)
                if decision.get_state(get_time_ms()) is DecisionState.OPEN:
                    return decision
        return None

    def _count_amendment(self, council: Council, digest: str) -> Decision:
        """Count a stored amendment. Unlike `get_decision`, this accepts an untrusted council."""
        [proposal] = self._repository.find_proposals(digest)
        latest_council = self._repository.find_council(council.id) or council
        decision = self._repository.get_decision(latest_council, proposal)
        if decision is None:
            raise Refused("the council's history changed during the amendment", Remedy.SHOW_COUNCIL)
        return decision

    def _check_key_is_usable(self, key: str) -> None:
        if self._node_directory.get_policy().is_revoked(key):
            raise InputError(f"{key} is revoked or retired, so it could not vote", kind="revoked")

    def _sync_relays(self) -> None:
        # The push completes an interrupted call, whose records may still be in the outbox.
        if error := self._sync_service.sync_relays().pull_error:
            raise error


def _list_adoptions(council: Council, key: str) -> Iterator[SeatAmendment]:
    """Yield the passed amendments that added `key` to the charter, newest first."""
    adoptions = list(zip(council.amendments, council.charters[1:], strict=True))
    for amendment, charter in reversed(adoptions):
        if key in charter.named_keys and key not in amendment.charter.named_keys:
            digest = amendment.proposal.digest
            yield SeatAmendment(council.id, council.name, digest, has_passed=True, charter=charter)


def _was_recovery_key_removed(council: Council, recovery_key: str) -> bool:
    *earlier, current = [item.find_recovered_seat(recovery_key) for item in council.charters]
    return any(earlier) and current is None


def _format_seat(charter: Charter, seat: str) -> str:
    return f"the member {quote_untrusted(charter.names[seat])}" if seat in charter.names else seat


def _check_published(posted: Posted) -> None:
    if not posted.published and posted.sync.error:
        raise posted.sync.error
