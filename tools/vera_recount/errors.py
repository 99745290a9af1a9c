"""The reasons for which a file is not valid, and the exceptions of this package."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum


class Reason(StrEnum):
    """The name of a failed check, as it appears in the report's `reason`."""

    # spec/attestation.md, "Verifying"
    MALFORMED = "malformed"
    BAD_SEAL = "bad_seal"
    WRONG_COUNCIL = "wrong_council"
    BAD_CHARTER = "bad_charter"
    BAD_AMENDMENT = "bad_amendment"
    BAD_PROPOSAL = "bad_proposal"
    UNKNOWN_SEALER = "unknown_sealer"
    BAD_BALLOT = "bad_ballot"
    BAD_ACTION = "bad_action"
    RESULT_MISMATCH = "result_mismatch"
    BAD_INCLUSION = "bad_inclusion"
    NOT_LOGGED = "not_logged"
    NOT_WITNESSED = "not_witnessed"
    OLD_EPOCH = "old_epoch"
    RULE_REQUIRED = "rule_required"
    WRONG_RULE = "wrong_rule"
    ACTION_UNDISCLOSED = "action_undisclosed"
    WRONG_ACTION = "wrong_action"
    FUTURE_DATE = "future_date"

    # spec/gate.md, "Trails"
    NOT_A_CAPABILITY = "not_a_capability"
    WRONG_GATE = "wrong_gate"
    BAD_RECORD = "bad_record"
    BAD_OUTCOME = "bad_outcome"
    NOT_APPROVED = "not_approved"
    OUT_OF_SCOPE = "out_of_scope"
    OVERSPENT = "overspent"

    # The command line is invalid, so no check was run.
    BAD_USAGE = "bad_usage"


class OptionError(ValueError):
    """An option from the caller is invalid. This implies nothing about the file."""


class CheckError(Exception):
    """The file fails a check.

    `message` may contain numbers, keys and digests from the file, but none of its free text.
    """

    def __init__(self, message: str, reason: Reason = Reason.MALFORMED) -> None:
        super().__init__(message)
        self.reason = reason


def require(condition: object, message: str, reason: Reason = Reason.MALFORMED) -> None:
    """Raise CheckError if `condition` is false."""
    if not condition:
        raise CheckError(message, reason)


@contextmanager
def override_reason(reason: Reason) -> Iterator[None]:
    """Replace the reason of any CheckError that the block raises."""
    try:
        yield
    except CheckError as error:
        raise CheckError(str(error), reason) from None
