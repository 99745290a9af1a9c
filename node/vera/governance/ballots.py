"""`BallotService`: checks and signs this key's ballots."""

import os
from contextlib import AbstractContextManager

from vera.council import records
from vera.council.decision import Decision
from vera.council.tally import YES
from vera.directory.identity import Identity
from vera.directory.node_directory import NodeDirectory
from vera.governance import ballot_checks
from vera.governance.decisions import DecisionReader
from vera.governance.repository import CouncilRepository
from vera.sync.results import Posted
from vera.sync.service import SyncService
from vera.system import files
from vera.system.clock import get_time_ms
from vera.wire.keys import Signer


def is_key_exposed(identity: Identity) -> bool:
    """Return whether a key is stored unencrypted, and its owner has not opted out of the lock."""
    return not identity.is_locked and os.environ.get("VERA_ALLOW_UNLOCKED") != "1"


def get_next_counter(decision: Decision, seat: str) -> int:
    previous_ballot = decision.count.effective_ballots.get(seat)
    return previous_ballot.counter + 1 if previous_ballot else 0


class BallotService:
    def __init__(
        self,
        node_directory: NodeDirectory,
        sync_service: SyncService,
        repository: CouncilRepository,
        decisions: DecisionReader,
    ) -> None:
        self._node_directory = node_directory
        self._sync_service = sync_service
        self._repository = repository
        self._decisions = decisions

    def check_ballot(
        self,
        decision: Decision,
        vote: str,
        passkey_seat: str | None = None,
        recovery_signer: Signer | None = None,
    ) -> None:
        """Raise `Refused` if the voter must not sign `vote`, or if it would not count.

        The voter is a passkey of `passkey_seat`, or `recovery_signer`, or else this node's key.
        """
        decision = decision.latest
        is_amendment = decision.proposal.is_amendment
        seat = passkey_seat or self._find_seat(decision, recovery_signer)
        policy = self._node_directory.get_policy()
        is_revoked = policy.is_revoked(seat)
        if is_amendment and (passkey_seat or recovery_signer):
            # These must be able to replace the seat's retired key.
            is_revoked = policy.is_revoked(policy.get_current_key(seat))
        ballot_checks.check_voter(decision, seat, is_revoked=is_revoked)
        if recovery_signer is None:
            uses_passkey = passkey_seat is not None
            ballot_checks.check_signing_method(decision, seat, uses_passkey=uses_passkey)
        elif not is_amendment:
            ballot_checks.refuse_ballot("not_a_member", "a recovery key votes only on amendments")
        ballot_checks.check_deadline(decision, vote, get_time_ms())
        if vote == YES and not self._decisions.is_action_readable(decision):
            ballot_checks.refuse_ballot(
                "action_unreadable", "the action has not arrived, or is not the one proposed"
            )
        if is_amendment:
            amendments = self._repository.list_competing_amendments(decision)
            recovery_key = recovery_signer.key if recovery_signer else None
            ballot_checks.check_amendment_ballot(decision, amendments, seat, vote, recovery_key)

    def cast_vote(
        self,
        proposal: str,
        vote: str,
        reason: str | None = None,
        *,
        push: bool = True,
        recovery_signer: Signer | None = None,
    ) -> Posted:
        """Vote with this node's key, or on an amendment with a seat's `recovery_signer`."""
        if recovery_signer is None:
            self._node_directory.identity.load_signer()
        sync_report = self._sync_service.sync_relays(push=False) if push else None
        with self.lock_ballots():
            decision = self._decisions.get_decision(proposal, sync_report).latest
            self.check_ballot(decision, vote, recovery_signer=recovery_signer)
            return self.publish_ballot(decision, vote, reason, recovery_signer, push=push)

    def lock_ballots(self) -> AbstractContextManager[object]:
        """Without the lock, two processes could use one counter, which would void this voter."""
        return files.acquire_file_lock(self._node_directory.path / "council.lock")

    def publish_ballot(
        self,
        decision: Decision,
        vote: str,
        reason: str | None,
        recovery_signer: Signer | None,
        *,
        push: bool = True,
    ) -> Posted:
        """Count `decision`, call `check_ballot` and call this, all within `lock_ballots`."""
        seat = self._find_seat(decision, recovery_signer)
        # An amendment's count ignores counters, and a thief's could be too high to increment.
        counter = 0 if recovery_signer else get_next_counter(decision, seat)
        domain = decision.charter.electorate[seat]
        draft = records.build_ballot_draft(decision.proposal.digest, vote, counter, domain, reason)
        if recovery_signer:
            return self._sync_service.publish_as(recovery_signer, [draft])[0]
        return self._sync_service.publish_drafts([draft], push=push)[0]

    def _find_seat(self, decision: Decision, recovery_signer: Signer | None) -> str:
        if recovery_signer is None:
            return self._node_directory.key
        return ballot_checks.find_recovered_seat(decision.charter, recovery_signer)
