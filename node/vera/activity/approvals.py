"""Checks a call's claim of approval against the receipts and the ballots in the log."""

from functools import cache

from vera import limits
from vera.activity.arguments import redact_arguments
from vera.activity.model import ActivityCall, CallDecision
from vera.capability.enforcer import OUTCOMES, ReceiptEvent
from vera.capability.receipts import Receipt, parse_receipt
from vera.council.tally import YES
from vera.directory.node_directory import NodeDirectory
from vera.gate.capabilities import CapabilityService
from vera.gate.capability_history import CapabilityHistory
from vera.governance.service import CouncilService
from vera.text.escaping import escape_invisible
from vera.wire.envelope import parse_records


class ApprovalVerifier:
    """It caches what it reads from the log, so use one for a single query."""

    def __init__(
        self,
        node_directory: NodeDirectory,
        councils: CouncilService,
        capabilities: CapabilityService,
    ) -> None:
        self._node_directory = node_directory
        self._councils = councils
        self._capabilities = capabilities
        # A spool can outlast a rotation, so a key and its successor count as one signer.
        self._get_party = node_directory.get_policy().get_current_key
        self._used_receipts: set[str] = set()
        self._outcomes: dict[str, dict[str | None, str]] = {}  # By proposal, then by use.
        self._list_approvers = cache(self._count_approvers)

    def apply_receipt(self, call: ActivityCall, receipt_digest: str) -> None:
        """Mark `call` as approved, with its approvers and outcome, or else as unverified."""
        call.decision, call.outcome = CallDecision.UNVERIFIED, "unknown"

        # 1. The agent signed the receipt for this tool and caller, and no other call has used it.
        receipt = self._find_started_receipt(receipt_digest)
        if receipt is None or self._get_party(receipt.enforcer) != self._get_party(call.agent):
            return
        if receipt.tool != escape_invisible(call.tool)[: limits.MAX_TOOL_NAME_CHARS]:
            return
        if (
            receipt.caller != (call.caller or receipt.enforcer)
            or receipt_digest in self._used_receipts
        ):
            return

        # 2. The council's proposal names the agent as the gate of this tool.
        history = self._capabilities.get_history(receipt.chain[-1])
        if history is None or history.proposal.council != call.council:
            return
        if history.root.audience != receipt.enforcer or history.root.tool != call.tool:
            return

        # 3. The ballots that the gate counted approve the proposal.
        ballots = None if receipt.ballots is None else frozenset(receipt.ballots)
        approvers = self._list_approvers(history.proposal.digest, ballots)
        if approvers is None:
            return

        self._used_receipts.add(receipt_digest)
        call.decision, call.approvers = CallDecision.APPROVED, approvers
        call.proposal = history.proposal.digest
        call.approval = "vote" if history.is_call else "capability"
        call.outcome = self._read_outcomes(history).get(receipt_digest, "unknown")
        if history.is_call:
            # The names of approvers must not appear beside values that they did not see.
            approved = history.action["value"]["arguments"]
            names = [name for name in call.arguments if name in approved] or list(approved)
            call.arguments, is_truncated = redact_arguments({key: approved[key] for key in names})
            call.truncated |= is_truncated

    def _find_started_receipt(self, digest: str) -> Receipt | None:
        envelope = self._node_directory.lookup.find_envelope(digest)
        for receipt in parse_records([envelope] if envelope else [], parse_receipt):
            if receipt.event == ReceiptEvent.STARTED and receipt.chain:
                return receipt
        return None

    def _count_approvers(
        self, proposal_digest: str, ballot_digests: frozenset[str] | None
    ) -> tuple[str, ...] | None:
        decision = self._councils.get_decision(proposal_digest)
        if ballot_digests is not None:
            decision = self._councils.repository.count_ballots(
                decision.charter, decision.proposal, only_digests=ballot_digests
            )
        if not decision.count.tally.approved:
            return None
        seat_names = decision.charter.names.items()
        return tuple(name for seat, name in seat_names if decision.count.get_vote(seat) == YES)

    def _read_outcomes(self, history: CapabilityHistory) -> dict[str | None, str]:
        proposal_digest = history.proposal.digest
        if proposal_digest not in self._outcomes:
            receipts = history.read_receipts()
            self._outcomes[proposal_digest] = {
                receipt.use: str(receipt.event) for receipt in receipts if receipt.event in OUTCOMES
            }
        return self._outcomes[proposal_digest]
