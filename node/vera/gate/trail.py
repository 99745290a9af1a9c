"""Exports the records of one decision, from charter to outcome. See `spec/gate.md`, Trails."""

from contextlib import closing
from dataclasses import dataclass

from vera.capability.call_notes import RunOutcome
from vera.capability.enforcer import OUTCOMES, ReceiptEvent
from vera.capability.receipts import Receipt
from vera.council.decision import Decision
from vera.directory.node_directory import NodeDirectory
from vera.errors import InputError
from vera.gate.capabilities import CapabilityService
from vera.gate.capability_history import CapabilityHistory
from vera.gate.pending_calls import PendingCalls
from vera.governance.attestations import AttestationService
from vera.governance.service import CouncilService
from vera.remedies import Remedy
from vera.wire.canonical import Json, encode_canonical, parse_json
from vera.wire.signed_documents import sign_statement

_FORMAT_VERSION = 1
_DOCUMENT_KIND = "vera/trail"


@dataclass(frozen=True)
class CallRun:
    started: Receipt
    outcome: RunOutcome

    def to_json(self) -> dict[str, Json]:
        return {
            "receipt": self.started.digest,
            "at": self.started.ts,
            "caller": self.started.caller,
            "outcome": self.outcome.value,
        }


def list_runs(receipts: list[Receipt]) -> list[CallRun]:
    """Return a run for each `started` receipt that no `not_run` receipt cancels."""
    outcomes = {receipt.use: receipt.event for receipt in receipts if receipt.event in OUTCOMES}
    runs = []
    for receipt in receipts:
        if receipt.event != ReceiptEvent.STARTED:
            continue
        outcome = outcomes.get(receipt.digest, RunOutcome.UNKNOWN)
        if outcome != ReceiptEvent.NOT_RUN:
            runs.append(CallRun(receipt, RunOutcome(outcome)))
    return runs


class TrailService:
    def __init__(
        self,
        node_directory: NodeDirectory,
        councils: CouncilService,
        capabilities: CapabilityService,
        attestations: AttestationService,
    ) -> None:
        self._node_directory = node_directory
        self._councils = councils
        self._capabilities = capabilities
        self._attestations = attestations

    def find_history(self, proposal: str) -> CapabilityHistory:
        """Return the history of the capability that `proposal`, an id or a prefix, would grant."""
        proposal_digest = self._councils.get_decision(proposal).proposal.digest
        history = self._capabilities.get_history(proposal_digest)
        if history is None:
            raise InputError(
                f"proposal {proposal_digest} is not for a gate, "
                "or this node cannot decrypt its action",
                Remedy.ATTEST_DECISION,
                kind="not_a_capability",
            )
        return history

    def get_executed_decision(self, history: CapabilityHistory) -> Decision:
        """Return the decision as the gate counted it. Later votes and amendments are ignored."""
        latest_decision = self._capabilities.get_latest_decision(history)
        return history.executions.recount_at_execution(self._councils.repository, latest_decision)

    def export_trail(self, proposal: str) -> dict[str, Json]:
        """Return the signed trail of `proposal`, without syncing. It discloses the action."""
        self._node_directory.identity.load_signer()
        history = self.find_history(proposal)
        receipts = list(history.read_receipts())
        mint = history.find_mint()
        decision = self.get_executed_decision(history)
        delegations = list(history.list_delegations())
        revocation_lines = set()
        for capability in (history.root, *(delegated.capability for delegated in delegations)):
            for _, envelope in history.list_revocations(history.get_chain(capability.id)):
                revocation_lines.add(envelope.line)
        salted_arguments = self._load_run_arguments(list_runs(receipts))
        if history.salted_limits is not None:
            salted_arguments.insert(0, history.salted_limits)
        trail = {
            "v": _FORMAT_VERSION,
            "kind": _DOCUMENT_KIND,
            "attestation": self._attestations.seal_decision(decision, disclose=True),
            "mint": mint.fields if mint else None,
            "delegations": [delegated.envelope.fields for delegated in delegations],
            "revocations": [parse_json(line) for line in sorted(revocation_lines)],
            "receipts": [parse_json(receipt.line) for receipt in receipts],
            "arguments": salted_arguments,
        }
        sealer = self._attestations.load_sealer(decision)
        return trail | {"sig": sign_statement(sealer, encode_canonical(trail))}

    def _load_run_arguments(self, runs: list[CallRun]) -> list[Json]:
        """Return the distinct salted arguments of `runs`. Only the gate's node stores them."""
        salted_arguments = []
        with closing(PendingCalls(self._node_directory.path)) as pending:
            for digest in dict.fromkeys(run.started.arguments for run in runs):
                if arguments := pending.load_arguments(digest):
                    salted_arguments.append(arguments)
        return salted_arguments
