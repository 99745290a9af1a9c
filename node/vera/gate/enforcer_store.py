"""The `EnforcerStore` that is backed by a node's log and its relays."""

import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from math import inf

from vera import limits
from vera.capability.enforcer import EnforcementResult, ReceiptEvent
from vera.capability.model import CallRequest, CapabilityLink
from vera.capability.reasons import DenialReason
from vera.capability.receipts import build_receipt_draft, salt_arguments
from vera.directory.node_directory import NodeDirectory
from vera.errors import Refused
from vera.gate.call_policy import GatePolicy
from vera.gate.capabilities import CapabilityService
from vera.gate.capability_history import CapabilityHistory
from vera.gate.pending_calls import PendingCalls
from vera.gate.required_rules import list_acceptable_rules
from vera.gate.suspensions import SuspensionService
from vera.policy.model import Allow, RequireApproval
from vera.remedies import Remedy
from vera.sync.credential_check import allow_credentials
from vera.sync.outbox import Outbox
from vera.sync.provisional_tombstones import find_provisional
from vera.sync.results import SyncReport
from vera.sync.service import SyncService
from vera.system import files
from vera.system.clock import get_time_ms
from vera.wire.validators import compute_digest

_NEVER = -inf


class LogEnforcerStore:
    def __init__(
        self,
        node_directory: NodeDirectory,
        sync_service: SyncService,
        capabilities: CapabilityService,
        suspensions: SuspensionService,
        policy: GatePolicy,
        bundle: str,
    ) -> None:
        self.audience = node_directory.key
        self.bundle = bundle
        self.pending = PendingCalls(node_directory.path)
        self._node_directory = node_directory
        self._sync_service = sync_service
        self._capabilities = capabilities
        self._suspensions = suspensions
        self._policy = policy
        self._thread_lock = threading.Lock()
        self._refreshed_at = _NEVER  # A value of `time.monotonic()`.
        self._denial_minute = 0
        self._denial_counts: Counter[str | None] = Counter()  # By caller, in that minute.

    def get_time(self) -> int:
        return get_time_ms()

    def load_chain(
        self, request: CallRequest, before_receipt: str | None = None
    ) -> list[CapabilityLink]:
        status = self._capabilities.get_status(request.capability, before_receipt)
        if status is None or status.history.proposal.council != self._policy.config.council:
            return []
        history = status.history
        *delegated_links, root_link = status.links
        if self._suspensions.list_suspensions(history.proposal.council):
            root_link = replace(root_link, denial_reason=DenialReason.COUNCIL_SUSPENDED)
        elif not self._is_required_rule(history, request):
            root_link = replace(root_link, denial_reason=DenialReason.WRONG_RULE)
        elif (
            history.is_call
            and not root_link.denial_reason
            and not self.pending.has_proposal(request.capability)
        ):
            root_link = replace(root_link, denial_reason=DenialReason.NOT_PENDING)
        return [*delegated_links, root_link]

    def has_synced(self) -> bool:
        return self._refreshed_at != _NEVER

    def is_current(self) -> bool:
        is_recent = time.monotonic() - self._refreshed_at <= self._policy.config.max_view_seconds
        return is_recent and not self._node_directory.store.is_damaged()

    def refresh_view(self) -> None:
        requested_at = time.monotonic()
        report = self._sync_service.sync_relays(push=False)
        _require_majority(report, sum(result.pulled for result in report.relay_results))
        _refuse_provisional_tombstones(self._node_directory)
        self._refreshed_at = max(requested_at, self._refreshed_at)

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        with self._thread_lock, files.acquire_file_lock(self._node_directory.path / "gate.lock"):
            yield

    def sign_receipt(self, result: EnforcementResult) -> str:
        if not self.has_synced():
            raise Refused(
                "the gate has not synced yet; if it was restored from a backup, "
                "a receipt would fork its chain",
                kind=DenialReason.STALE_VIEW.value,
            )
        if result.event == ReceiptEvent.DENIED:
            self._limit_denial_rate(result.request.caller)
        is_start = result.event == ReceiptEvent.STARTED
        arguments = dict(result.request.arguments)
        history = self._capabilities.get_history(result.chain[-1]) if result.chain else None
        ballot_count = None
        if history and history.is_call:
            if is_start:
                ballot_count = self._capabilities.get_latest_decision(history).count
            # With the action's salt, each member can verify that the approved arguments were used.
            salted_arguments = {"salt": history.action["salt"], "value": arguments}
        else:
            salted_arguments = salt_arguments(arguments, self._node_directory.signer)
            if is_start:
                self.pending.save_arguments(compute_digest(salted_arguments), salted_arguments)
        draft = build_receipt_draft(result, self.bundle, salted_arguments, ballot_count)
        with allow_credentials():  # The draft is masked, and a gate must record each decision.
            [posted] = self._sync_service.publish_drafts([draft], push=False)
        return posted.digest

    def publish_record(self, digest: str) -> None:
        """Push, and raise `Refused` unless a majority of the relays has logged the record."""
        report = self._sync_service.sync_relays(pull=False)
        envelope = self._node_directory.lookup.find_envelope(digest)
        outbox = Outbox(self._node_directory)
        replica_count = 0
        for result in report.relay_results:
            if envelope and outbox.is_acknowledged_by(result.relay, envelope):
                replica_count += 1
        _require_majority(report, replica_count)

    def _is_required_rule(self, history: CapabilityHistory, request: CallRequest) -> bool:
        """Return whether an approval under the proposal's rule satisfies the current policy."""
        decision = self._policy.evaluate_call(request.tool, request.arguments)
        if not isinstance(decision, RequireApproval):
            # A reload during the vote may have made the call free. It then runs as approved.
            return isinstance(decision, Allow) and history.is_call
        proposal = history.proposal
        if not decision.other_council_rules:
            return decision.council_rule == proposal.rule
        # If the proposal's charter is not the current one, the proposal has ended.
        charter = self._capabilities.get_latest_decision(history).charter
        return proposal.rule in list_acceptable_rules(charter, decision, proposal.proposer)

    def _limit_denial_rate(self, caller: str | None) -> None:
        """Raise `Refused` above the rate limit, so denials cannot fill every member's log."""
        minute = int(time.monotonic() // 60)
        if minute != self._denial_minute:
            self._denial_counts = Counter()
            self._denial_minute = minute
        self._denial_counts[caller] += 1
        if self._denial_counts[caller] > limits.MAX_DENIAL_RECEIPTS_PER_MINUTE:
            raise Refused(
                f"the caller exceeded {limits.MAX_DENIAL_RECEIPTS_PER_MINUTE} denial receipts "
                "in one minute"
            )


def _refuse_provisional_tombstones(node_directory: NodeDirectory) -> None:
    """Raise `Refused` if a relay could have hidden a record by itself."""
    anchors = node_directory.trust_files.anchors.read()
    if not anchors.roots and not anchors.quorum:
        return  # Such a node lets the relay name the admins, and cannot tell what it withholds.
    if path := find_provisional(node_directory):
        raise Refused(
            f"a key that is no member has erased a line that this node never had; see {path}",
            "an admin can erase the id that starts that file's name; deleting the file accepts it",
            kind=DenialReason.STALE_VIEW.value,
        )


def _require_majority(report: SyncReport, success_count: int) -> None:
    """Raise `Refused` after any alarm, or unless `success_count` is a majority of the relays.

    Any two majorities share a relay, so a later read receives what an earlier write stored.
    """
    errors = [result.error for result in report.relay_results if result.error]
    alarms = [error for error in errors if error.is_alarm]
    if not alarms and 2 * success_count > len(report.relay_results):
        return
    causes = alarms or errors
    cause = causes[0] if causes else Refused("no relay is joined", Remedy.JOIN_RELAY)
    raise Refused(cause.message, cause.hint, kind=DenialReason.STALE_VIEW.value)
