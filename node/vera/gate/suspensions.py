"""`SuspensionService`, which is `node.suspensions`: stops and resumes a council's guarded calls."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from vera import limits
from vera.capability import suspension as records
from vera.capability.suspension import SuspensionRecord
from vera.council import passkeys
from vera.council.charter import Charter
from vera.council.decision import Decision, DecisionState
from vera.directory.accepted_history import AcceptedHistory
from vera.directory.node_directory import NodeDirectory
from vera.errors import InputError, Invalid, Refused
from vera.framing.frames import build_frame
from vera.framing.tagging import detect_tags
from vera.governance.repository import Council
from vera.governance.service import CouncilService
from vera.log.index import Extent
from vera.sync.credential_check import check_public_value
from vera.sync.results import Posted
from vera.sync.service import SyncService
from vera.system.clock import get_time_ms
from vera.text.escaping import escape_untrusted
from vera.trust.succession import Successions
from vera.wire.canonical import Json
from vera.wire.envelope import Envelope, parse_records
from vera.wire.validators import compute_digest


@dataclass(frozen=True)
class Suspension:
    id: str
    council: str
    epoch: int  # Of the charter that it names.
    member: str  # The seat in the current charter.
    member_name: str  # A peer's text.
    untrusted_reason: str | None = field(repr=False)
    ts: int  # A claim, for display only.

    def to_json(self) -> dict[str, Json]:
        return {
            "suspension": self.id,
            "council": self.council,
            "member": self.member,
            "name": escape_untrusted(self.member_name),
            "at": self.ts,
            "framed": frame_suspensions([self]),
        }


@dataclass(frozen=True)
class ResumeResult:
    lifted: list[Suspension]  # This key's own suspensions.
    remaining: list[Suspension]
    proposals: list[str]  # The open proposals that would lift `remaining`.
    posted: Posted | None  # The last record that was signed.


class _CachedSuspensions(NamedTuple):
    """The suspensions in the log prefix `extent` that their members have not lifted."""

    charter_digest: str
    successions: Successions
    extent: Extent
    suspensions: list[Suspension]


def get_challenge(statement: Json) -> bytes:
    """Return the WebAuthn challenge with which a passkey signs `statement`."""
    return bytes.fromhex(compute_digest(statement))


def frame_suspensions(suspensions: list[Suspension]) -> str:
    """Return the members' names and reasons, framed as untrusted data."""
    fields = [
        ("suspension", f"{item.member_name}: {item.untrusted_reason or 'no reason was given'}")
        for item in suspensions[: limits.MAX_REPORTED_REFUSALS]
    ]
    frame_id = compute_digest([item.id for item in suspensions])[:32]
    header_lines = [f"the members who suspended council {suspensions[0].council[:16]}, and why"]
    return build_frame(frame_id, header_lines, detect_tags([text for _, text in fields]), fields)


class SuspensionService:
    def __init__(
        self, node_directory: NodeDirectory, sync_service: SyncService, councils: CouncilService
    ) -> None:
        self._node_directory = node_directory
        self._sync_service = sync_service
        self._councils = councils
        self._repository = councils.repository
        self._caches: dict[str, _CachedSuspensions] = {}

    def list_suspensions(self, council_id: str | None = None) -> list[Suspension]:
        """Return the suspensions in force, of one council or of all trusted ones. Does not sync."""
        store = self._node_directory.store
        suspensions = []
        for trusted_id in [council_id] if council_id else self._councils.list_trusted_ids():
            topics = [records.get_suspension_topic(trusted_id)]
            if next(store.read_topic_records(topics, 0), None) is None:
                continue
            if council := self._repository.find_council(trusted_id):
                for suspension in self._list_unresumed(council):
                    if not self._is_lifted_by_vote(council, suspension):
                        suspensions.append(suspension)
        return suspensions

    def suspend_calls(self, council: str | None = None, reason: str | None = None) -> Posted:
        """Suspend with this node's key. Gates obey once the result is `published`."""
        self._sync_service.sync_relays(push=False)
        return self.publish_statement(
            self.prepare_suspend(council, self._node_directory.key, reason)
        )

    def resume_calls(self, council: str | None = None) -> ResumeResult:
        """Lift this key's suspensions, and propose to lift all others."""
        if error := self._sync_service.sync_relays(push=False).pull_error:
            raise error
        trusted_council = self._councils.find_council(council)
        key = self._node_directory.key
        suspensions = self.list_suspensions(trusted_council.id)
        own_suspensions = [item for item in suspensions if item.member == key]
        posted = None
        if own_suspensions and trusted_council.charter.can_vote_with_key(key):
            posted = self.publish_statement(self.prepare_resume(trusted_council.id, key))
        remaining = self.list_suspensions(trusted_council.id)
        lifted = [item for item in suspensions if item not in remaining]
        if not remaining or lifted:  # Lifting one's own is no request to overrule the others.
            return ResumeResult(lifted, remaining, [], posted)
        proposals, posted = self._propose_resumption(trusted_council, remaining)
        return ResumeResult(lifted, remaining, proposals, posted)

    def prepare_suspend(self, council: str | None, member: str, reason: str | None) -> Json:
        """Return the statement for `member` to sign. For a passkey, see `get_challenge`."""
        trusted_council = self._councils.find_council(council)
        charter = trusted_council.charter
        if member not in charter.electorate:
            raise Refused("only a member of the council can suspend it", kind="not_a_member")
        check_public_value("the reason", reason)
        return records.build_suspend_statement(trusted_council.id, charter, member, reason)

    def prepare_resume(self, council: str | None, member: str) -> Json:
        """Like `prepare_suspend`, for the statement that lifts the suspensions of `member`."""
        council_id = self._councils.find_council(council).id
        own_ids = [item.id for item in self.list_suspensions(council_id) if item.member == member]
        if not own_ids:
            raise Refused("this member has no suspension in force", kind="not_suspended")
        return records.build_resume_statement(council_id, member, own_ids)

    def publish_statement(self, statement: Json, credential: Json = None) -> Posted:
        """Publish `statement` as this key's, or carry it for a passkey.

        `credential` is the JSON form of what `navigator.credentials.get` returns.
        """
        assertion = None
        if credential is not None:
            assertion = passkeys.parse_browser_assertion(credential).to_json()
        if not records.is_statement(statement):
            raise InputError("`statement` is not a well-formed suspension or resumption")
        key = self._node_directory.key
        charter = self._councils.find_council(statement["council"]).charter
        record = SuspensionRecord(statement, assertion, key, 0)
        if not _is_signed_for_seat(charter, statement["member"], record):
            raise Refused(
                "neither the member's voting key nor its passkey signed this", kind="not_authorized"
            )
        if self._node_directory.get_policy().is_revoked(statement["member"]):
            raise Refused("the member's key is revoked", kind="revoked")
        return self._sync_service.publish_drafts(
            [records.build_statement_draft(statement, assertion)]
        )[0]

    def _list_unresumed(self, council: Council) -> list[Suspension]:
        store = self._node_directory.store
        topics = [records.get_suspension_topic(council.id)]
        extent = store.extent
        policy = self._node_directory.get_policy()
        cache = self._caches.get(council.id)
        if (
            cache
            and cache.charter_digest == council.charter.digest
            and cache.successions is policy.successions
            and store.has_prefix(*cache.extent.prefix)
            and next(store.read_topic_records(topics, cache.extent.line_count), None) is None
        ):
            return cache.suspensions
        history = AcceptedHistory(store, policy)

        def parse_record(envelope: Envelope, fields: Json) -> SuspensionRecord:
            record = records.parse_statement_record(envelope, fields)
            return replace(record, is_disowned=history.get_author(envelope) is None)

        stored_records = list(parse_records(store.read_topic_records(topics, 0), parse_record))
        suspensions = _select_unresumed(council, stored_records, policy.successions)
        # A record is also disowned until the rest of its sender's chain has arrived.
        if not any(record.is_disowned for record in stored_records):
            self._caches[council.id] = _CachedSuspensions(
                council.charter.digest, policy.successions, extent, suspensions
            )
        return suspensions

    def _is_lifted_by_vote(self, council: Council, suspension: Suspension) -> bool:
        passed_rules: dict[tuple[int, str], set[str]] = {}
        for decision in self._list_resume_decisions(council, suspension):
            if decision.count.tally.approved:
                epoch, proposer = decision.charter.epoch, decision.proposal.proposer
                rule_names = passed_rules.setdefault((epoch, proposer), set())
                rule_names.add(decision.proposal.rule)
                rule_sets = records.list_lifting_rule_sets(decision.charter, proposer)
                if any(map(rule_names.issuperset, rule_sets)):
                    return True
        return False

    def _list_resume_decisions(
        self, council: Council, suspension: Suspension
    ) -> Iterator[Decision]:
        """Count without expiry, amendments and revocations, none of which may undo a lift."""
        topics = [records.get_resumption_topic(suspension.id)]
        envelopes = self._node_directory.store.read_topic_records(topics, 0)
        for digest in dict.fromkeys(parse_records(envelopes, records.parse_reference)):
            for proposal in self._repository.find_proposals(digest):
                for charter in council.charters[suspension.epoch :]:
                    if not proposal.is_valid_under(council.id, charter):
                        continue
                    decision = self._repository.count_ballots(charter, proposal)
                    action = self._repository.read_action(decision, None)
                    if action and suspension.id in records.parse_resume_action(action["value"]):
                        yield decision

    def _propose_resumption(
        self, council: Council, suspensions: list[Suspension]
    ) -> tuple[list[str], Posted | None]:
        suspensions = suspensions[: limits.MAX_LIFTED_SUSPENSIONS]
        action = records.build_resume_action([item.id for item in suspensions])
        decisions_by_proposer: dict[str, dict[str, Decision]] = {self._node_directory.key: {}}
        for decision in self._list_resume_decisions(council, suspensions[0]):
            latest = self._councils.get_decision(decision.proposal.digest)
            is_usable = latest.approved or latest.get_state(get_time_ms()) is DecisionState.OPEN
            if is_usable and self._councils.action(latest)["value"] == action:
                proposal = latest.proposal
                decisions_by_proposer.setdefault(proposal.proposer, {})[proposal.rule] = latest
        # Proposals are reused only if passing them is enough: anyone can propose under a weak rule.
        for proposer, decisions in decisions_by_proposer.items():
            for rule_names in records.list_lifting_rule_sets(council.charter, proposer):
                if decisions.keys() >= set(rule_names):
                    return _list_unpassed_digests(decisions, rule_names), None

        decisions = decisions_by_proposer[self._node_directory.key]
        rule_names = records.list_lifting_rule_sets(council.charter, self._node_directory.key)[0]
        posted = None
        for rule_name in rule_names:
            if rule_name in decisions:
                continue
            digest = self._councils.propose_action(
                council.id, rule_name, "Resume guarded calls", action, push=False
            ).digest
            drafts = [records.build_reference_draft(item.id, digest) for item in suspensions]
            posted = self._sync_service.publish_drafts(drafts)[-1]
            decisions[rule_name] = self._councils.get_decision(digest)
        return _list_unpassed_digests(decisions, rule_names), posted


def _list_unpassed_digests(decisions: dict[str, Decision], rule_names: list[str]) -> list[str]:
    return [decisions[name].proposal.digest for name in rule_names if not decisions[name].approved]


def _select_unresumed(
    council: Council, stored_records: list[SuspensionRecord], successions: Successions
) -> list[Suspension]:
    """Return the valid suspensions that their members have not lifted, ordered by id."""
    epochs = {charter.digest: charter.epoch for charter in council.charters}
    own_records = [item for item in stored_records if item.statement["council"] == council.id]
    get_party = successions.get_current_key
    seats_by_party = {get_party(seat): seat for seat in council.charter.electorate}
    suspensions: dict[str, Suspension] = {}
    for record in own_records:
        statement = record.statement
        if statement["kind"] != records.SUSPEND_KIND or statement["charter"] not in epochs:
            continue
        # Any key can name an earlier charter, so the current one decides who may suspend.
        member = statement["member"]
        if member not in council.charter.electorate:  # The seat may have its successor now.
            member = seats_by_party.get(get_party(member), member)
        if _is_signed_for_seat(council.charter, member, record):
            suspension = Suspension(
                record.id,
                council.id,
                epochs[statement["charter"]],
                member,
                council.charter.names[member],
                statement["reason"],
                record.ts,
            )
            suspensions.setdefault(record.id, suspension)
    for record in own_records:
        for suspension_id in record.statement.get("suspensions", ()):
            target = suspensions.get(suspension_id)
            member = record.statement["member"]
            if target is None or get_party(target.member) != get_party(member):
                continue
            charters = council.charters[target.epoch :]
            if any(_is_signed_for_seat(charter, member, record) for charter in charters):
                del suspensions[suspension_id]
    return [suspensions[suspension_id] for suspension_id in sorted(suspensions)]


def _is_signed_for_seat(charter: Charter, seat: str, record: SuspensionRecord) -> bool:
    """`seat` is the statement's member, or for a suspension another key of that party."""
    if seat not in charter.electorate:
        return False
    if record.assertion is not None:
        with suppress(Invalid):
            assertion = passkeys.parse_assertion(record.assertion)
            if passkey := charter.get_passkey(seat, assertion.credential):
                passkeys.verify_assertion(passkey, assertion, get_challenge(record.statement))
                return True
        return False
    if record.sender != record.statement["member"]:
        return False
    if record.statement["kind"] == records.SUSPEND_KIND:
        # Stopping is safe, so the seat's own key may suspend even if it cannot vote.
        return record.sender == seat or not record.is_disowned
    return charter.can_vote_with_key(seat) and not record.is_disowned
