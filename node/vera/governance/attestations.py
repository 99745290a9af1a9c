"""`AttestationService`: seals, announces, lists and verifies attestations on a node."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from vera import limits
from vera.council import attestation
from vera.council.attestation import (
    ANY_ACTION,
    Verification,
    VerificationPolicy,
    list_decisive_lines,
    seal_attestation,
)
from vera.council.decision import Decision
from vera.council.tally import Reason
from vera.directory.node_directory import NodeDirectory
from vera.errors import InputError, Refused
from vera.governance import announcements
from vera.governance.announcements import Announcement
from vera.governance.service import CouncilService
from vera.remedies import Remedy
from vera.sync.credential_check import allow_credentials
from vera.sync.results import Posted
from vera.sync.service import SyncService
from vera.system.clock import get_time_ms
from vera.wire.canonical import Json
from vera.wire.envelope import parse_envelope
from vera.wire.keys import Signer
from vera.wire.strict_json import parse_strict_json, validate_json


@dataclass(frozen=True)
class AttestResult:
    document: dict[str, Json]
    decision: Decision


def verify_attestation(
    document: dict[str, Json] | bytes | str,
    council: str,
    *,
    rule: str | None = None,
    action: Json = ANY_ACTION,
    min_epoch: int = 0,
    max_age_ms: int = limits.MAX_BALLOT_AGE_MS,
    at: int | None = None,
) -> Verification:
    """Recount an attestation, or its JSON text, offline.

    The result is true only if the attestation is valid, approved and unexpired at the time `at`.
    """
    if action is not ANY_ACTION:
        action = validate_json(action, "the action")
    try:
        if isinstance(document, bytes | str):
            parsed_document = parse_strict_json(document, "the attestation")
        else:
            parsed_document = validate_json(document, "the attestation")
    except InputError as error:
        return Verification("malformed", error.message)
    policy = VerificationPolicy(council, rule, action, min_epoch, max_age_ms)
    return attestation.verify_attestation(
        parsed_document, policy, get_time_ms() if at is None else at
    )


class AttestationService:
    def __init__(
        self, node_directory: NodeDirectory, sync_service: SyncService, councils: CouncilService
    ) -> None:
        self._node_directory = node_directory
        self._sync_service = sync_service
        self._councils = councils

    def create_attestation(
        self,
        proposal: str,
        *,
        disclose: bool = False,
        prove: bool = False,
        announce: bool = True,
        offline: bool = False,
    ) -> AttestResult:
        """Seal the current count. Unless `offline` is set, a failed sync raises its error."""
        self._node_directory.identity.load_signer()
        if not offline:
            error = self._sync_service.sync_relays().pull_error
            if error:
                error.hint = Remedy.SEAL_OFFLINE
                raise error
        decision = self._councils.get_decision(proposal)
        _check_not_ended(decision)
        self._check_revoked_voters(decision)
        document = self.seal_decision(decision, disclose=disclose, prove=prove)
        result = AttestResult(document, decision)
        if announce:
            self.announce_attestation(result, push=not offline)
        return result

    def can_seal(self, decision: Decision) -> bool:
        return self._find_sealer_key(decision) is not None

    def load_sealer(self, decision: Decision) -> Signer:
        """Return the key that seals `decision`. For one from before a rotation, it is retired."""
        key = self._find_sealer_key(decision)
        if key is None:
            raise Refused(
                "only a key that the charter lists can seal this decision", kind="not_a_member"
            )
        return self._node_directory.identity.load_signer_of(key)

    def seal_decision(
        self, decision: Decision, *, disclose: bool, prove: bool = False
    ) -> dict[str, Json]:
        """`disclose` includes a private action. `prove` includes a relay's inclusion proofs."""
        signer = self.load_sealer(decision)
        council = self._councils.find_council(decision.proposal.council)
        amendments = [
            (amendment, self._councils.action(amendment))
            for amendment in council.amendments[: decision.charter.epoch]
        ]
        action = self._read_action(decision, disclose)
        proofs = []
        if prove:
            envelopes = [parse_envelope(line) for line in list_decisive_lines(decision)]
            proofs = self._sync_service.prove_inclusion(envelopes)
        return seal_attestation(
            council.charters[0], amendments, decision, action, signer, get_time_ms(), proofs
        )

    def verify_document(self, document: Json, policy: VerificationPolicy) -> Verification:
        """Recount `document`, then apply the state of its proposal in this node's log.

        An approval under a charter that has since been replaced must not be acted on, so it counts
        as expired, unless a gate executed it in time.
        """
        verification = attestation.verify_attestation(document, policy, get_time_ms())
        decision = verification.decision
        if decision is None or not decision.approved:
            return verification
        self._copy_execution_time(decision)
        if decision.executed_at is not None or verification.expired:
            return verification
        end_reason = self._find_end_reason(decision)
        if end_reason is None:
            return verification
        return Verification(end_reason, decision.explain_reason(end_reason), decision, expired=True)

    def announce_attestation(self, result: AttestResult, *, push: bool = True) -> Posted:
        drafts = announcements.build_announcement_drafts(result.document, result.decision)
        with allow_credentials():  # Its title and reasons are in the log already.
            return self._sync_service.publish_drafts(drafts, push=push)[-1]

    def list_announcements(
        self, council: str | None = None, proposal: str | None = None, limit: int = 20
    ) -> list[Announcement]:
        """Return the valid attestations of trusted councils, newest first."""
        matches = list(islice(self._read_announcements(council, proposal), limit))
        for announcement in matches:
            self._copy_execution_time(announcement.decision)
        return sorted(matches, key=lambda announcement: -announcement.document["sealed_at"])

    def export_announcement(
        self, announcement: Announcement, *, disclose: bool = False
    ) -> dict[str, Json]:
        action = self._read_action(announcement.decision, disclose)
        return announcement.document | {"action": action}

    def _find_sealer_key(self, decision: Decision) -> str | None:
        identity, charter = self._node_directory.identity, decision.charter
        if charter.is_listed(identity.key):
            return identity.key
        action = None if decision.proposal.sealed else self._councils.action(decision)
        for key in (identity.key, *reversed(identity.retired_keys)):
            if attestation.can_seal(key, charter, decision.proposal, action):
                return key
        return None

    def _check_revoked_voters(self, decision: Decision) -> None:
        """Raise `Refused` if `decision` passes only with revoked keys, which an auditor counts."""
        if decision.count.tally.approved:
            return
        if self._councils.repository.count_ballots(decision.charter, decision.proposal).approved:
            raise Refused(
                "it passes only with the ballots of revoked keys, so no file can state its result",
                "wait for more votes, or propose it again",
                kind="voter_revoked",
            )

    def _find_end_reason(self, decision: Decision) -> Reason | None:
        repository = self._councils.repository
        council = repository.find_council(decision.proposal.council)
        if council is None:
            return None
        logged_decision = repository.get_decision(council, decision.proposal)
        if logged_decision is not None:
            with suppress(InputError, Refused):  # the proposal is not stored, or is not trusted
                return self._councils.get_decision(decision.proposal.digest).latest.end_reason
            return logged_decision.end_reason
        # The file has a later charter than the log, or a different amendment history.
        if council.is_frozen:
            return Reason.COUNCIL_FROZEN
        return Reason.SUPERSEDED if decision.charter.epoch <= council.charter.epoch else None

    def _copy_execution_time(self, decision: Decision) -> None:
        if decision.approved:
            with suppress(InputError, Refused):  # the proposal is not stored, or is not trusted
                logged_decision = self._councils.get_decision(decision.proposal.digest)
                decision.executed_at = logged_decision.executed_at

    def _read_announcements(
        self, council_query: str | None, proposal_id: str | None
    ) -> Iterator[Announcement]:
        proposal_digest = None
        if proposal_id:
            proposal_digest = self._councils.get_decision(proposal_id).proposal.digest
        if council_query:
            councils = [self._councils.find_council(council_query)]
        else:
            councils = self._councils.list_councils()
        for council in councils:
            topic = announcements.get_announcement_topic(council.id)
            senders = self._councils.repository.get_visible_senders(council, include_revoked=True)
            envelopes = self._node_directory.store.read_newest_records([topic], senders)
            yield from announcements.filter_valid_announcements(
                envelopes, council.id, self._councils.repository, proposal_digest
            )

    def _read_action(self, decision: Decision, disclose: bool) -> Json:
        if decision.proposal.sealed:
            if not disclose:
                return None
            self._node_directory.identity.load_signer()
        action = self._councils.action(decision)
        if action is None:
            raise InputError(
                f"the action of the proposal {decision.proposal.digest} has not arrived, "
                "or is private to others"
            )
        return action


def _check_not_ended(decision: Decision) -> None:
    """Raise `Refused` if an approval has an `end_reason` but would still verify offline."""
    if not decision.end_reason or not decision.count.tally.approved:
        return
    if decision.get_staleness_reason(get_time_ms()) is None:
        message = f"its file would verify, but {decision.explain_reason(decision.end_reason)}"
        raise Refused(message, "propose it again", kind=decision.end_reason.value)
