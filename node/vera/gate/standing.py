"""`StandingCapabilities`: indexes and mints the standing capabilities of one gate and upstream.

The index keeps the cost of a call independent of the number of proposals in the log. It only
selects candidates: the enforcer checks each one against the log.
"""

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from vera.capability import records as capability_records
from vera.capability.constraints import ConstraintKind
from vera.capability.enforcer import Enforcer
from vera.capability.model import ALLOWED, CallRequest, Capability
from vera.capability.sealed_limits import is_file_change
from vera.council import records as council_records
from vera.directory.node_directory import NodeDirectory
from vera.errors import StoreError
from vera.gate.call_policy import GatePolicy
from vera.gate.capabilities import CapabilityService
from vera.gate.capability_history import CapabilityHistory
from vera.gate.enforcer_store import LogEnforcerStore
from vera.governance.repository import Council
from vera.governance.service import CouncilService
from vera.log.index import EMPTY_EXTENT, Extent
from vera.policy.evaluation import list_approval_requirements
from vera.sync.service import SyncService
from vera.system.clock import get_time_ms
from vera.wire.canonical import Json
from vera.wire.envelope import parse_records
from vera.wire.validators import compute_digest

# A new process reads at most this many log lines beyond the saved index.
_MAX_UNSAVED_LINES = 100
_SNAPSHOT_VERSION = 2  # A snapshot of another version is ignored, and the index is rebuilt.


class _Entry(NamedTuple):
    tool: str | None  # None while the proposal's action has not arrived
    expires: int  # of the proposal until the mint, and then of the capability
    is_minted: bool = False
    holder: str | None = None
    # The digests of the permitted values of each required argument that has a list of them.
    value_digests: Mapping[str, list[str]] = {}


@dataclass
class _Index:
    input_digest: str = ""  # the digest of the charter and of the senders that were read
    extent: Extent = EMPTY_EXTENT
    entries: dict[str, _Entry] = field(default_factory=dict)  # by capability id, oldest first

    @classmethod
    def from_json(cls, snapshot: Json) -> _Index:
        entries = {root_id: _Entry(*fields) for root_id, *fields in snapshot["entries"]}
        return cls(snapshot["input_digest"], Extent(*snapshot["extent"]), entries)

    def to_json(self) -> Json:
        entries = [[root_id, *entry] for root_id, entry in self.entries.items()]
        return {"input_digest": self.input_digest, "extent": list(self.extent), "entries": entries}


class StandingCapabilities:
    def __init__(
        self,
        node_directory: NodeDirectory,
        sync_service: SyncService,
        councils: CouncilService,
        capabilities: CapabilityService,
        policy: GatePolicy,
        store: LogEnforcerStore,
    ) -> None:
        self._node_directory = node_directory
        self._sync_service = sync_service
        self._councils = councils
        self._repository = councils.repository
        self._capabilities = capabilities
        self._policy = policy
        self._store = store
        self._enforcer = Enforcer(store)
        self._council_id = policy.config.council
        self._scope = f"{_SNAPSHOT_VERSION}/{self._council_id}/{store.bundle}"
        self._lock = threading.Lock()
        self._index: _Index | None = None
        self._saved_line_count = 0

    def mint_approved(self) -> dict[str, _Entry]:
        """Mint each capability whose decision is approved and fresh, and return the index."""
        with self._lock:
            if self._index is None:
                snapshot = self._store.pending.load_standing_index(self._scope)
                self._index = _Index.from_json(snapshot) if snapshot else _Index()
                self._saved_line_count = self._index.extent.line_count
            previous = self._index
            index = self._build_next_index(previous)
            unsaved_line_count = index.extent.line_count - self._saved_line_count
            is_changed = (
                index.input_digest != previous.input_digest or index.entries != previous.entries
            )
            if is_changed or unsaved_line_count > _MAX_UNSAVED_LINES:
                with suppress(StoreError):  # An older snapshot is also valid.
                    self._store.pending.save_standing_index(self._scope, index.to_json())
                    self._saved_line_count = index.extent.line_count
            self._index = index
            return index.entries

    def find_capability(self, request: CallRequest, *, is_bound: bool) -> CallRequest | None:
        """Return `request` with a standing capability of the caller that covers it, or None."""
        for capability in self._list_candidates(request, is_bound=is_bound):
            candidate = replace(request, capability=capability.id)
            if self._enforcer.preview_call(candidate) == ALLOWED:
                return candidate
        return None

    def _list_candidates(self, request: CallRequest, *, is_bound: bool) -> Iterator[Capability]:
        """Yield the caller's capabilities whose root covers `request`, newest first.

        A time-limited approval applies to the arguments with their binding, and others without.
        """
        caller = request.caller
        call_digests = {name: compute_digest(value) for name, value in request.arguments.items()}
        for root_id, entry in reversed(self.mint_approved().items()):
            if entry.tool != request.tool or not entry.is_minted:
                continue
            # These two checks avoid reading most capabilities from the log.
            if any(
                call_digests.get(name) not in item for name, item in entry.value_digests.items()
            ):
                continue
            if entry.holder != caller and not self._has_delegation_records(root_id):
                continue
            history = self._capabilities.get_history(root_id)
            if history is None or is_bound != (history.salted_limits is not None):
                continue
            constraints = history.root.constraints
            if not all(item.is_satisfied_by(request.arguments) for item in constraints):
                continue
            if is_bound and self._is_redirected(history, request):
                continue
            for capability in history.list_capabilities():
                # A chain recovery may have dropped the mint since it was indexed.
                if capability.holder == caller and self._ensure_mint(history):
                    yield capability

    def _is_redirected(self, approval: CapabilityHistory, request: CallRequest) -> bool:
        """Return whether an approved path links to a file that voters did not see."""
        history = self._capabilities.get_history(approval.action["value"]["call"])
        if history is None:
            return True
        call = history.action["value"]
        arguments = call["arguments"]
        if not is_file_change(call):
            return False
        seen_paths = {item.get("resolves_to", path) for path, item in arguments["files"].items()}
        for path in arguments.get("paths") or [arguments["path"]]:
            absolute_path = os.path.expanduser(path)
            real_path = os.path.realpath(absolute_path)
            is_linked = real_path != os.path.normpath(absolute_path) and real_path not in seen_paths
            if is_linked or _has_other_hard_links(real_path):
                return bool(request.arguments != arguments)
        return False

    def _has_delegation_records(self, root_id: str) -> bool:
        topics = [capability_records.get_delegation_topic(root_id)]
        return any(self._node_directory.store.read_topic_records(topics, 0))

    def _build_next_index(self, previous: _Index) -> _Index:
        log = self._node_directory.store
        extent = log.extent
        council = self._repository.find_council(self._council_id)
        if council is None or council.id not in self._councils.list_trusted_ids():
            return _Index()
        senders = self._repository.get_visible_senders(council)
        input_digest = compute_digest([council.charter.digest, sorted(senders)])
        now = get_time_ms()
        if input_digest == previous.input_digest and log.has_prefix(*previous.extent.prefix):
            entries = previous.entries | self._read_entries(council, senders, previous.extent, now)
        else:
            entries = self._read_entries(council, senders, None, now)

        current_entries = {}
        for root_id, entry in entries.items():
            updated_entry = entry if entry.is_minted else self._resolve_entry(root_id, entry)
            if updated_entry is not None and updated_entry.expires >= now:
                current_entries[root_id] = updated_entry
        return _Index(input_digest, extent, current_entries)

    def _read_entries(
        self, council: Council, senders: set[str], since: Extent | None, now: int
    ) -> dict[str, _Entry]:
        """Read the public proposals after `since`. With None, read all unexpired candidates."""
        log = self._node_directory.store
        topics = [council_records.get_proposal_topic(council.id, "", "")]
        entries = {}
        if since is None:
            mint_topic = capability_records.get_mint_topic(council.id)
            mints = log.read_newest_records([mint_topic], [self._store.audience], now)
            for root_id in parse_records(mints, capability_records.parse_mint):
                entries[root_id] = _Entry(None, now)
            envelopes = log.read_newest_records(topics, senders, now)
        else:
            envelopes = log.read_topic_records(topics, since.line_count, senders)
        for proposal in parse_records(envelopes, council_records.parse_proposal):
            if not proposal.sealed and proposal.is_valid_under(council.id, council.charter):
                entries[proposal.digest] = _Entry(None, proposal.expires)
        return entries if since else dict(reversed(entries.items()))

    def _resolve_entry(self, root_id: str, entry: _Entry) -> _Entry | None:
        """Return the current form of an unminted entry, or None if it is not for this gate."""
        if entry.tool is None and self._is_action_missing(root_id):
            return entry
        history = self._capabilities.get_history(root_id)
        if history is None:
            return None
        root = history.root
        is_own = root.audience == self._store.audience and root.bundle == self._store.bundle
        if history.is_call or not is_own or history.proposal.council != self._council_id:
            return None
        if self._ensure_mint(history):
            value_digests = {
                constraint.argument: list(map(compute_digest, constraint.operand))
                for constraint in root.constraints
                if constraint.kind is ConstraintKind.ONE_OF and not constraint.optional
            }
            return _Entry(root.tool, root.expires, True, root.holder, value_digests)
        return _Entry(root.tool, history.proposal.expires)

    def _is_action_missing(self, proposal_digest: str) -> bool:
        return any(
            self._repository.read_document(proposal.action, proposal.proposer) is None
            for proposal in self._repository.find_proposals(proposal_digest)
        )

    def _ensure_mint(self, history: CapabilityHistory) -> bool:
        """Mint the capability if that is due. Return whether it has an unexpired mint."""
        now = get_time_ms()
        if history.find_mint(now):
            return True
        # The store checks the rule again for each call, when the arguments are known.
        requirements = list_approval_requirements(self._policy.config.policy, history.root.tool)
        # A time-limited approval has the rule that this gate chose for its call.
        is_own_rule = history.salted_limits is not None
        if not is_own_rule and all(
            item.council_rule != history.proposal.rule for item in requirements
        ):
            return False
        if now >= history.root.expires:
            return False
        if self._capabilities.get_latest_decision(history).get_denial_reason(now):
            return False
        with self._store.acquire_lock():
            # Another process may have minted it before this one acquired the lock.
            if history.find_mint(now):
                return True
            decision = self._capabilities.get_latest_decision(history)
            if decision.get_denial_reason(get_time_ms()):
                return False
            draft = capability_records.build_mint_draft(
                self._council_id, history.root, decision.count
            )
            self._sync_service.publish_drafts([draft])
        return True


def _has_other_hard_links(path: str) -> bool:
    try:
        return os.stat(path).st_nlink > 1
    except OSError, ValueError:
        return False
