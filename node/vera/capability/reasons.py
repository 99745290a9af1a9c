"""The reasons that a gate writes in its receipts. See `spec/gate.md`, Deciding."""

from enum import StrEnum


class DenialReason(StrEnum):
    """Why a call did not run. A receipt may also hold the reason of a council's decision."""

    # The call, before a capability is presented.
    TOOL_NOT_LISTED = "tool_not_listed"
    POLICY_DENIED = "policy_denied"
    POLICY_CHANGED = "policy_changed"
    CONFLICTING_RULES = "conflicting_rules"
    TOO_MANY_PENDING = "too_many_pending"
    PROPOSAL_REFUSED = "refused"
    PROPOSAL_EXPIRED = "proposal_expired"

    # The validity of the capability chain.
    TRUSTED_TIME_UNAVAILABLE = "trusted_time_unavailable"
    UNKNOWN_CAPABILITY = "unknown_capability"
    REVOKED = "revoked_at_effect_time"
    EXPIRY_MISSING = "capability_expiry_missing"
    EXPIRY_MALFORMED = "capability_expiry_malformed"
    CAPABILITY_EXPIRED = "capability_expired"
    BUNDLE_UNBOUND = "capability_bundle_unbound"
    BUNDLE_MISMATCH = "enforcement_bundle_mismatch"

    # The caller and the delegations.
    HOLDER_NOT_PROVEN = "holder_not_proven"
    DELEGATION_NOT_ATTENUATED = "delegation_not_attenuated"
    DELEGATION_BROADENS_PARENT = "delegation_broadens_parent"
    DELEGATION_OUTLIVES_PARENT = "delegation_outlives_parent"

    # The scope of the capability.
    AUDIENCE_MISMATCH = "audience_mismatch"
    TOOL_NOT_ALLOWLISTED = "tool_not_allowlisted"
    ARGUMENT_NOT_ALLOWED = "argument_not_allowed"
    ARGUMENT_OUT_OF_SCOPE = "argument_out_of_scope"
    CAPABILITY_SPENT = "capability_spent"

    # The decision that granted the capability.
    COUNCIL_SUSPENDED = "council_suspended"
    WRONG_RULE = "wrong_rule"
    NOT_MINTED = "not_minted"
    NOT_PENDING = "not_pending"

    # The state of the gate.
    STALE_VIEW = "stale_view"
    ENFORCER_ERROR = "enforcer_error"

    # The start of an approved call.
    CANCELLED = "cancelled"
    COMMAND_CHANGED = "command_changed"
    CANNOT_START = "cannot_start"
