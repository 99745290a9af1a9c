"""An in-memory `EnforcerStore`, which adds the MCX features that a real gate does not have."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from vera.capability.enforcer import EnforcementResult, Enforcer
from vera.capability.model import CallRequest, Capability, CapabilityLink
from vera.capability.receipts import build_receipt_draft, salt_arguments
from vera.wire.canonical import Json
from vera.wire.keys import Signer
from vera_tools.scenarios.participants import Participants
from vera_tools.scenarios.schemas import NamedLists, Schema


@dataclass
class StoredCapability:
    capability: Capability
    allowlists: NamedLists
    schema: Schema | None
    parent: StoredCapability | None = None
    is_transferable: bool = False  # Whether any caller may present it.
    is_revoked: bool = False

    def build_chain(self) -> list[CapabilityLink]:
        chain = []
        entry: StoredCapability | None = self
        while entry is not None:
            chain.append(CapabilityLink(entry.capability, entry.is_revoked))
            entry = entry.parent
        return chain


class MemoryStore:
    def __init__(self, audience: str, bundle: str, now: float, participants: Participants) -> None:
        self.audience = audience
        self.bundle = bundle
        self.now = now
        self.signer = Signer()
        self.capabilities: dict[str, StoredCapability] = {}  # By the scenario's `capability_id`.
        self.receipts: dict[str, Json] = {}  # Envelope fields, by digest.
        # These run after a call passes its first check, and before the enforcer decides again.
        self.before_lock_callbacks: list[Callable[[], object]] = []
        self._participants = participants

    def get_time(self) -> float:
        return self.now

    def load_chain(
        self, request: CallRequest, before_receipt: str | None = None
    ) -> list[CapabilityLink]:
        entry = self.capabilities.get(request.capability)
        if entry is None:
            return []
        if entry.is_transferable and request.caller is not None:
            transferred = replace(entry.capability, holder=request.caller)
            entry = replace(entry, capability=transferred)
        return entry.build_chain()

    def is_current(self) -> bool:
        return True

    def refresh_view(self) -> None:
        """Do nothing, because every step writes directly to this store."""

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        for callback in self.before_lock_callbacks:
            callback()
        yield

    def sign_receipt(self, result: EnforcementResult) -> str:
        salted_arguments = salt_arguments(dict(result.request.arguments), self.signer)
        draft = build_receipt_draft(result, self.bundle.removeprefix("sha256:"), salted_arguments)
        envelope = self._participants.sign_record(self.signer, draft)
        digest = envelope.digest.hex()
        self.receipts[digest] = envelope.fields
        return digest

    def publish_record(self, digest: str) -> None:
        """Do nothing, because this store has no backup."""


class CheckingEnforcer(Enforcer):
    """An enforcer with MCX's `check` action."""

    def check_call(self, request: CallRequest) -> EnforcementResult:
        """Decide `request` and sign a receipt, without incrementing the use count."""
        return self._record_result(self._decide_call(request, require_current=True))
