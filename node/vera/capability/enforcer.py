"""Authorizes calls and consumes capability uses. Every failure is a denial. See `spec/gate.md`."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Protocol

from vera.capability.model import ALLOWED, CallRequest, CapabilityLink, evaluate_chain
from vera.capability.reasons import DenialReason
from vera.errors import Unreachable, VeraError
from vera.wire.canonical import Json


class ReceiptEvent(StrEnum):
    CHECKED = "checked"  # The call passes every check, and no use is consumed.
    DENIED = "denied"
    STARTED = "started"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    NOT_RUN = "not_run"


# The events that end a started call.
OUTCOMES = (ReceiptEvent.SUCCEEDED, ReceiptEvent.FAILED, ReceiptEvent.NOT_RUN)

# Returns the reason why an approved call must not start now, or None.
type Precondition = Callable[[], DenialReason | None]


@dataclass(frozen=True)
class EnforcementResult:
    event: ReceiptEvent
    reason: str
    request: CallRequest = field(repr=False)
    chain: tuple[str, ...] = ()  # Capability ids, from the presented one to the root.
    detail: str | None = None  # Shown to the caller, and never written to the log.
    started_receipt: str | None = None  # In an outcome, the digest of the `started` receipt.
    receipt: str | None = None  # The digest of this result's receipt, if one was signed.

    @property
    def is_allowed(self) -> bool:
        return self.event in (ReceiptEvent.CHECKED, ReceiptEvent.STARTED)


class EnforcerStore(Protocol):
    """The state that an enforcer reads, and the log to which it writes receipts."""

    audience: str
    bundle: str

    def get_time(self) -> Json: ...

    def load_chain(
        self, request: CallRequest, before_receipt: str | None = None
    ) -> Sequence[CapabilityLink]:
        """Return the chain that `request` presents, or an empty one if it is unknown.

        With `before_receipt`, the use counts exclude that receipt and all later ones.
        """

    def is_current(self) -> bool:
        """Return whether the stored votes and revocations were refreshed recently enough."""

    def refresh_view(self) -> None:
        """Fetch the latest votes, revocations and receipts."""

    def acquire_lock(self) -> AbstractContextManager[None]:
        """Exclude every other thread and process that consumes uses from this store."""

    def sign_receipt(self, result: EnforcementResult) -> str:
        """Sign a receipt for `result`, write it to disk, and return its digest."""

    def publish_record(self, digest: str) -> None:
        """Block until the record is replicated, so that a restored backup would receive it."""


class Enforcer:
    def __init__(self, store: EnforcerStore) -> None:
        self._store = store

    def preview_call(self, request: CallRequest) -> str:
        """Return `ALLOWED` or a denial reason, from stored state. Signs and permits nothing."""
        return self._decide_call(request, require_current=False).reason

    def deny_call(
        self, request: CallRequest, reason: str, chain: tuple[str, ...]
    ) -> EnforcementResult:
        return self._record_result(EnforcementResult(ReceiptEvent.DENIED, reason, request, chain))

    def start_call(
        self, request: CallRequest, precondition: Precondition | None = None
    ) -> EnforcementResult:
        """Consume one use of the presented capability, or return a denial.

        If the result `is_allowed`, execute the call immediately and then call `finish_call`.
        """
        result = self._decide_call(request, require_current=False)
        if not result.is_allowed:
            return self._record_result(result)
        try:
            with self._store.acquire_lock():
                self._store.refresh_view()
                chain = self._store.load_chain(request)
                result = self._evaluate_request(chain, request, require_current=True)
                if not result.is_allowed:
                    return self._record_result(result)
                started = self._record_result(replace(result, event=ReceiptEvent.STARTED))
                if not started.is_allowed:
                    return started
                return self._confirm_start(started, precondition)
        except Exception as error:
            return self._record_result(_convert_to_denial(result, error))

    def finish_call(
        self, started: EnforcementResult, outcome: ReceiptEvent, reason: str = ALLOWED
    ) -> None:
        """Sign and publish `outcome`. If a crash prevents this, the outcome stays unknown."""
        with suppress(VeraError, OSError):
            result = replace(started, event=outcome, reason=reason, started_receipt=started.receipt)
            self._store.publish_record(self._store.sign_receipt(result))

    def _confirm_start(
        self, started: EnforcementResult, precondition: Precondition | None
    ) -> EnforcementResult:
        """Publish the `started` receipt, then re-evaluate, because publishing takes time.

        After the first evaluation, another thread may have pulled a receipt that a copy of this
        gate signed. This receipt then follows that one in the chain without a fork, so only
        recounting the uses detects the other call.
        """
        try:
            self._store.publish_record(started.receipt or "")
            chain = self._store.load_chain(started.request, started.receipt)
            result = self._evaluate_request(chain, started.request, require_current=True)
            if result.is_allowed and precondition is not None:
                reason = precondition()
                if reason is not None:
                    result = replace(result, event=ReceiptEvent.DENIED, reason=reason)
        except Exception as error:
            result = _convert_to_denial(started, error)
        if result.is_allowed:
            return started
        not_run = replace(
            result, event=ReceiptEvent.NOT_RUN, chain=started.chain, started_receipt=started.receipt
        )
        return self._record_result(not_run)

    def _decide_call(self, request: CallRequest, *, require_current: bool) -> EnforcementResult:
        """Load the chain and evaluate `request`. An exception becomes a denial."""
        try:
            chain = self._store.load_chain(request)
            return self._evaluate_request(chain, request, require_current=require_current)
        except Exception as error:
            return _convert_to_denial(EnforcementResult(ReceiptEvent.DENIED, "", request), error)

    def _evaluate_request(
        self, chain: Sequence[CapabilityLink], request: CallRequest, *, require_current: bool
    ) -> EnforcementResult:
        store = self._store
        try:
            now = store.get_time()
        except Exception:
            now = None  # `evaluate_chain` then denies with `trusted_time_unavailable`.
        reason = evaluate_chain(chain, request, store.audience, store.bundle, now)
        if reason == ALLOWED and require_current and not store.is_current():
            reason = DenialReason.STALE_VIEW
        event = ReceiptEvent.CHECKED if reason == ALLOWED else ReceiptEvent.DENIED
        capability_ids = tuple(link.capability.id for link in chain)
        return EnforcementResult(event, reason, request, capability_ids)

    def _record_result(self, result: EnforcementResult) -> EnforcementResult:
        """Sign a receipt for `result`. A call is never allowed without one."""
        try:
            return replace(result, receipt=self._store.sign_receipt(result))
        except Exception as error:
            if result.is_allowed:
                return _convert_to_denial(result, error)
            return replace(result, receipt=None)


def _convert_to_denial(result: EnforcementResult, error: Exception) -> EnforcementResult:
    is_stale = isinstance(error, VeraError) and error.kind == DenialReason.STALE_VIEW
    if is_stale or isinstance(error, Unreachable):
        reason = DenialReason.STALE_VIEW
    else:
        reason = DenialReason.ENFORCER_ERROR
    return replace(
        result, event=ReceiptEvent.DENIED, reason=reason, detail=str(error), receipt=None
    )
