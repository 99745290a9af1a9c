"""Finds, proposes, delegates and revokes capabilities on a node."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from vera import limits
from vera.capability import records as capability_records
from vera.capability.constraints import read_limits, validate_limits
from vera.capability.model import (
    Capability,
    CapabilityLink,
    find_attenuation_fault,
    find_validity_fault,
)
from vera.capability.reasons import DenialReason
from vera.capability.sealed_limits import recover_limits
from vera.council import records as council_records
from vera.council.decision import Decision
from vera.council.tally import NO
from vera.directory.lookup import parse_id_prefix
from vera.directory.node_directory import NodeDirectory
from vera.errors import InputError, Invalid, Refused
from vera.gate.capability_history import CapabilityHistory
from vera.gate.standing_candidates import StandingCandidates
from vera.governance.service import CouncilService
from vera.remedies import Remedy
from vera.sync.results import Posted
from vera.sync.service import SyncService
from vera.system.clock import get_time_ms
from vera.text.escaping import escape_untrusted, quote_untrusted
from vera.wire import keys
from vera.wire.canonical import Json
from vera.wire.config_reader import ConfigValue
from vera.wire.strict_json import validate_json
from vera.wire.validators import is_digest

_MAX_CACHED_HISTORIES = 1_024
# Each call has a new history, with an action of up to 1 MiB that is needed only briefly.
_MAX_CACHED_CALL_HISTORIES = 32
_DAY_MS = 86_400_000


@dataclass(frozen=True)
class CapabilityStatus:
    """The current state of one capability and of its ancestors."""

    history: CapabilityHistory
    links: list[CapabilityLink]  # From the capability itself to the root.

    @property
    def capability(self) -> Capability:
        return self.links[0].capability

    @property
    def remaining_uses(self) -> int:
        return int(min(link.capability.uses - link.use_count for link in self.links))

    def get_state(self, now: int) -> str:
        if any(link.is_revoked for link in self.links):
            return "revoked"
        if any(now >= link.capability.expires for link in self.links):
            return "expired"
        if self.remaining_uses <= 0:
            return "spent"
        return str(self.links[-1].denial_reason or "usable")

    def to_json(self, now: int) -> dict[str, Json]:
        return {
            "capability": self.capability.id,
            "root": self.history.root.id,
            "holder": self.capability.holder,
            "gate": self.capability.audience,
            "tool": escape_untrusted(self.capability.tool),
            "uses_left": self.remaining_uses,
            "expires": self.capability.expires,
            "state": self.get_state(now),
        }


class CapabilityService:
    def __init__(
        self, node_directory: NodeDirectory, sync_service: SyncService, councils: CouncilService
    ) -> None:
        self._node_directory = node_directory
        self._sync_service = sync_service
        self._councils = councils
        # By proposal digest. None marks a proposal whose action grants no capability.
        self._histories: dict[str, CapabilityHistory | None] = {}
        self._candidates_by_council: dict[str, StandingCandidates] = {}
        self._call_histories: dict[str, CapabilityHistory] = {}

    def propose_capability(
        self,
        council: str | None,
        rule: str | None,
        *,
        gate: str,
        bundle: str,
        holder: str,
        tool: str,
        arguments: Json,
        uses: int,
        lifetime_ms: int,
        title: str | None = None,
    ) -> Posted:
        """Propose a standing capability. `arguments` holds the limits on each call's arguments."""
        if not is_digest(bundle):
            raise InputError(
                f"`bundle` must be 64 hex digits, not {quote_untrusted(bundle)}",
                Remedy.SHOW_GATE_BUNDLE,
            )
        if not 0 < lifetime_ms <= limits.MAX_PROPOSAL_LIFETIME_MS:
            max_days = limits.MAX_PROPOSAL_LIFETIME_MS // _DAY_MS
            raise InputError(
                f"a capability's lifetime must be positive and at most {max_days} days, "
                f"not {lifetime_ms:,} ms"
            )
        action = {
            "kind": capability_records.STANDING_ACTION_KIND,
            "gate": self._node_directory.lookup.find_key(gate, for_authority=True),
            "bundle": bundle,
            "tool": tool,
            "expires": get_time_ms() + lifetime_ms,
            **self._build_terms(holder, arguments, uses),
        }
        if not title:
            title = f"Let {keys.abbreviate_key(action['holder'])} call {tool} up to {uses:,} times"
        voting_period_ms = min(lifetime_ms, limits.DEFAULT_PROPOSAL_LIFETIME_MS)
        return self._councils.propose_action(
            council, rule, title, action, lifetime_ms=voting_period_ms
        )

    def delegate_capability(
        self,
        capability: str,
        holder: str,
        *,
        arguments: Json = None,
        uses: int | None = None,
        lifetime_ms: int | None = None,
    ) -> Posted:
        """Delegate a narrower form of `capability` to `holder`. Omitted terms are inherited."""
        status = self.find_capability(capability)
        now = get_time_ms()
        parent = status.capability
        root = status.history.root
        if not status.history.is_delegable or len(status.links) >= limits.MAX_CHAIN_LINKS:
            raise Refused(
                f"capability {parent.id} cannot be delegated: it is derived from one call, "
                f"or its chain already has {limits.MAX_CHAIN_LINKS} links",
                kind="not_delegable",
            )
        if arguments is None:
            arguments = self._read_signed_limits(status)
        if uses is None:
            uses = int(parent.uses)
        terms = self._build_terms(holder, arguments, uses)
        expires = parent.expires if lifetime_ms is None else now + lifetime_ms
        delegation = capability_records.Delegation(
            id="",  # A delegation has no id until it is signed.
            delegator=self._node_directory.key,
            root_id=root.id,
            parent_id=parent.id,
            terms=terms,
            expires=expires,
        )
        if fault := _find_delegation_fault(status, delegation, now):
            raise Refused(f"nothing was delegated: {fault.replace('_', ' ')}", kind=str(fault))
        draft = capability_records.build_delegation_draft(root.id, parent.id, terms, expires)
        [posted] = self._sync_service.publish_drafts([draft])
        return posted

    def revoke_capability(self, capability: str) -> Posted:
        """Permanently revoke `capability` and every capability that was delegated from it."""
        status = self.find_capability(capability)
        chain = [link.capability for link in status.links]
        if self._node_directory.key not in status.history.get_authorized_revokers(chain):
            raise Refused(
                f"capability {status.capability.id} can be revoked only by its gate, a council "
                "member, its holder or the holder of an ancestor",
                kind="not_authorized",
            )
        draft = capability_records.build_revocation_draft(
            status.history.root.id, status.capability.id
        )
        [posted] = self._sync_service.publish_drafts([draft])
        return posted

    def find_capability(self, id_prefix: str) -> CapabilityStatus:
        """Sync, and return the status of the capability whose id starts with `id_prefix`."""
        prefix = parse_id_prefix(id_prefix, "a capability's")
        report = self._sync_service.sync_relays(push=False)
        envelope = self._node_directory.lookup.find_envelope(prefix)
        status = self.get_status(envelope.digest.hex()) if envelope else None
        if status is not None:
            return status
        if report.error:
            raise report.error
        raise InputError(
            f"no capability of a trusted council has the id {prefix}",
            Remedy.LIST_CAPABILITIES,
            kind="unknown_capability",
        )

    def list_capabilities(self) -> list[CapabilityStatus]:
        """Return the standing capabilities that are open for voting, or minted and unexpired."""
        statuses = []
        for council_id in self._councils.list_trusted_ids():
            for history in self.list_standing_histories(council_id):
                for capability in history.list_capabilities():
                    if status := self.get_status(capability.id):
                        statuses.append(status)
        return statuses

    def list_standing_histories(self, council_id: str) -> Iterator[CapabilityHistory]:
        """Yield the council's standing capabilities that have an unexpired mint or proposal."""
        council = self._councils.repository.find_council(council_id)
        if council is None:
            return
        candidates = self._candidates_by_council.setdefault(
            council_id, StandingCandidates(self._node_directory.store, council_id)
        )
        senders = self._councils.repository.get_visible_senders(council)
        for candidate_id in candidates.list_ids(senders, get_time_ms()):
            history = self.get_history(candidate_id)
            if history is None:
                # Unless this result is cached, the action may yet become readable.
                if candidate_id in self._histories:
                    candidates.discard_id(candidate_id)
            elif history.is_call or history.proposal.council != council_id:
                candidates.discard_id(candidate_id)
            else:
                yield history

    def get_status(
        self, capability_id: str, before_receipt: str | None = None
    ) -> CapabilityStatus | None:
        """Return the stored state of the capability with this full id, or None if it is unknown.

        With `before_receipt`, the use counts exclude that receipt and all later ones.
        """
        history = self.get_history(capability_id) or self._find_delegation_history(capability_id)
        if history is None:
            return None
        chain = history.get_chain(capability_id)
        if not chain:
            return None
        revoked_ids = {revoked_id for revoked_id, _ in history.list_revocations(chain)}
        if history.salted_limits is not None and self._has_refusal(history):
            revoked_ids.add(history.root.id)
        access_policy = self._node_directory.get_policy()
        use_counts = history.count_uses(before_receipt)
        denial_reason = self._get_denial_reason(history)
        links = []
        for capability in chain:
            is_revoked = capability.id in revoked_ids or access_policy.is_revoked(capability.holder)
            use_count = use_counts[capability.id]
            links.append(CapabilityLink(capability, is_revoked, use_count, denial_reason))
        return CapabilityStatus(history, links)

    def get_history(self, proposal_digest: str) -> CapabilityHistory | None:
        """Return the history of the capability that a proposal would grant.

        Returns None if it grants none, or if this node cannot read its action.
        """
        if history := self._call_histories.get(proposal_digest):
            return history
        if proposal_digest in self._histories or not is_digest(proposal_digest):
            return self._histories.get(proposal_digest)
        for proposal in self._councils.repository.find_proposals(proposal_digest):
            decision = self._find_trusted_decision(proposal)
            if decision is None:
                continue
            action = self._councils.action(decision)
            if not action:
                continue
            history = None
            if root := capability_records.parse_capability(proposal, action["value"]):
                members = frozenset(decision.charter.electorate)
                store = self._node_directory.store
                history = CapabilityHistory(store, proposal, action, root, members)
            if history and capability_records.has_sealed_limits(action["value"]):
                history = self._add_sealed_limits(history)
                if history is None:
                    return None  # Not cached: the call may arrive, or the key may be unlocked.
            if history and history.is_call:
                if len(self._call_histories) >= _MAX_CACHED_CALL_HISTORIES:
                    self._call_histories = {}
                return self._call_histories.setdefault(proposal_digest, history)
            if len(self._histories) >= _MAX_CACHED_HISTORIES:
                self._histories = {}
            return self._histories.setdefault(proposal_digest, history)
        return None

    def get_latest_decision(self, history: CapabilityHistory) -> Decision:
        decision = self._find_trusted_decision(history.proposal)
        if decision is None:
            raise Refused(
                f"this node no longer trusts council {history.proposal.council}",
                kind="untrusted_council",
            )
        return decision

    def _add_sealed_limits(self, history: CapabilityHistory) -> CapabilityHistory | None:
        """Recover the limits from the call. Return None if that is unreadable or gives others."""
        sealed = history.action["value"]
        # Only a private proposal can be a call. This check also bounds the recursion.
        if not any(
            item.sealed for item in self._councils.repository.find_proposals(sealed["call"])
        ):
            return None
        call = self.get_history(sealed["call"])
        if call is None or not call.is_call:
            return None
        proposal = history.proposal
        if (call.proposal.charter, call.proposal.rule) != (proposal.charter, proposal.rule):
            return None
        # A passkey revokes by a ballot, which is possible only until the proposal expires.
        if sealed["expires"] > proposal.expires:
            return None
        salted_limits = recover_limits(sealed, call.action)
        if salted_limits is None:
            return None
        constraints = read_limits(ConfigValue(salted_limits["value"], "the limits"))
        root = replace(history.root, constraints=constraints)
        return replace(history, root=root, salted_limits=salted_limits)

    def _has_refusal(self, history: CapabilityHistory) -> bool:
        ballots = self.get_latest_decision(history).count.effective_ballots.values()
        return any(ballot.vote == NO for ballot in ballots)

    def _get_denial_reason(self, history: CapabilityHistory) -> str | None:
        """Return why the council's decision does not permit a call now, or None."""
        decision = self.get_latest_decision(history)
        now = get_time_ms()
        if not decision.approved:
            return decision.reason
        if history.is_call:
            return decision.get_staleness_reason(now)
        if history.salted_limits is not None:
            # A rule that excludes the proposer's vote excluded the gate's vote on the call.
            as_call = replace(history.proposal, proposer=history.root.audience)
            call_decision = self._find_trusted_decision(as_call) or decision
            if not call_decision.approved:
                return call_decision.reason
        # After the mint, the decision must still pass, but its ballots need not be fresh.
        if history.find_mint(now):
            return None
        return decision.get_staleness_reason(now) or DenialReason.NOT_MINTED

    def _find_trusted_decision(self, proposal: council_records.Proposal) -> Decision | None:
        if proposal.council not in self._councils.list_trusted_ids():
            return None
        repository = self._councils.repository
        council = repository.find_council(proposal.council)
        return repository.get_decision(council, proposal) if council else None

    def _find_delegation_history(self, delegation_id: str) -> CapabilityHistory | None:
        """Return the history of the root that a delegation names, or None."""
        if not is_digest(delegation_id):
            return None
        try:
            envelope = self._node_directory.lookup.find_envelope(delegation_id)
            if envelope is None:
                return None
            delegation = capability_records.parse_delegation(envelope, envelope.fields)
        except Invalid:
            return None
        return self.get_history(delegation.root_id)

    def _read_signed_limits(self, status: CapabilityStatus) -> Json:
        """Return the limits of a capability as its delegation or its proposal states them."""
        envelope = self._node_directory.lookup.find_envelope(status.capability.id)
        if envelope and status.capability is not status.history.root:
            return envelope.fields["body"]["arguments"]
        return status.history.action["value"]["arguments"]

    def _build_terms(self, holder: str, arguments: Json, uses: int) -> dict[str, Json]:
        source = "the limits"
        argument_limits = validate_limits(ConfigValue(validate_json(arguments, source), source))
        if not 0 < uses <= limits.MAX_CAPABILITY_USES:
            raise InputError(f"`uses` must be from 1 to {limits.MAX_CAPABILITY_USES:,}, not {uses}")
        holder_key = self._node_directory.lookup.find_key(holder, for_authority=True)
        return {"holder": holder_key, "arguments": argument_limits, "uses": uses}


def _find_delegation_fault(
    parent: CapabilityStatus, delegation: capability_records.Delegation, now: int
) -> str | None:
    """Return the error kind for which a gate would reject `delegation`, or None."""
    root = parent.history.root
    child = capability_records.derive_capability(root, delegation)
    if child is None:
        return InputError.kind
    if fault := find_validity_fault(parent.links, root.bundle or "", now):
        return fault
    return find_attenuation_fault(child, parent.capability)
