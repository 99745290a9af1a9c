"""Capabilities, and the ordered checks that decide whether a chain of them covers a call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import inf, isnan

from vera.capability.caller_token import verify_caller_token
from vera.capability.constraints import Constraint, is_narrower
from vera.capability.reasons import DenialReason
from vera.wire import keys
from vera.wire.canonical import Json

# The reason in the receipt of a call that passes every check.
ALLOWED = "allowed"


@dataclass(frozen=True)
class Capability:
    id: str
    holder: str
    audience: str  # The key of the gate that accepts it.
    bundle: str | None  # The digest of the upstream that it is valid for.
    tool: str
    constraints: tuple[Constraint, ...]
    expires: Json  # Not validated until `find_validity_fault`.
    uses: float = inf
    delegator: str | None = None


@dataclass(frozen=True)
class CapabilityLink:
    """One capability of a chain, with its current state."""

    capability: Capability
    is_revoked: bool = False
    use_count: int = 0
    denial_reason: str | None = None  # Why the decision that granted it does not permit a call.


@dataclass(frozen=True)
class CallRequest:
    capability: str  # The id of the capability that the caller presents.
    tool: str
    arguments: Mapping[str, Json]
    token: str  # The caller's bearer token.

    @property
    def caller(self) -> str | None:
        """The key that `token` claims. It is not verified."""
        key = self.token.partition(".")[0]
        return key if keys.is_key(key) else None


def evaluate_chain(
    chain: Sequence[CapabilityLink], request: CallRequest, audience: str, bundle: str, now: Json
) -> str:
    """Return `ALLOWED`, or the denial reason of the first check that `request` fails.

    `chain` starts at the presented capability and ends at the root, which a council approved.
    """
    # 1. Every link is valid at the time `now`.
    if fault := find_validity_fault(chain, bundle, now):
        return fault
    capabilities = [link.capability for link in chain]
    presented = capabilities[0]

    # 2. The caller holds the presented capability.
    caller = verify_caller_token(request.token, audience, now)
    if caller is None:
        return DenialReason.HOLDER_NOT_PROVEN
    if caller != presented.holder:
        return DenialReason.DELEGATION_NOT_ATTENUATED

    # 3. No delegation permits more than its parent.
    for child, parent in pairwise(capabilities):
        if fault := find_attenuation_fault(child, parent):
            return fault

    # 4. The call is within the scope of every link.
    if presented.audience != audience:
        return DenialReason.AUDIENCE_MISMATCH
    if presented.tool != request.tool:
        return DenialReason.TOOL_NOT_ALLOWLISTED
    for capability in capabilities:
        for constraint in capability.constraints:
            if not constraint.is_satisfied_by(request.arguments):
                return constraint.denial_reason

    # 5. Every link has a use left, and the council's decision is still valid.
    if any(link.use_count >= link.capability.uses for link in chain):
        return DenialReason.CAPABILITY_SPENT
    return chain[-1].denial_reason or ALLOWED


def find_validity_fault(
    chain: Sequence[CapabilityLink], bundle: str, now: Json
) -> DenialReason | None:
    """Return why `chain` is not valid for `bundle` at the time `now`, or None."""
    capabilities = [link.capability for link in chain]
    if not _is_number(now):
        return DenialReason.TRUSTED_TIME_UNAVAILABLE
    if not chain:
        return DenialReason.UNKNOWN_CAPABILITY
    if any(link.is_revoked for link in chain):
        return DenialReason.REVOKED
    if any(capability.expires is None for capability in capabilities):
        return DenialReason.EXPIRY_MISSING
    if not all(_is_number(capability.expires) for capability in capabilities):
        return DenialReason.EXPIRY_MALFORMED
    if any(now >= capability.expires for capability in capabilities):
        return DenialReason.CAPABILITY_EXPIRED
    if not all(capability.bundle for capability in capabilities):
        return DenialReason.BUNDLE_UNBOUND
    if any(capability.bundle != bundle for capability in capabilities):
        return DenialReason.BUNDLE_MISMATCH
    return None


def find_attenuation_fault(child: Capability, parent: Capability) -> DenialReason | None:
    """Return why `child` is not a valid delegation of `parent`, or None."""
    if child.delegator != parent.holder:
        return DenialReason.DELEGATION_NOT_ATTENUATED
    is_within_parent = (
        child.tool == parent.tool
        and child.audience == parent.audience
        and child.uses <= parent.uses
        and is_narrower(child.constraints, parent.constraints)
    )
    if not is_within_parent:
        return DenialReason.DELEGATION_BROADENS_PARENT
    if not _is_number(child.expires):
        return DenialReason.EXPIRY_MALFORMED
    if child.expires > parent.expires:
        return DenialReason.DELEGATION_OUTLIVES_PARENT
    return None


def _is_number(value: Json) -> bool:
    return type(value) in (int, float) and not isnan(value)
