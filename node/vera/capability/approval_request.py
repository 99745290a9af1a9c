"""The ballot reason that asks a gate to propose a time-limited approval. See `spec/gate.md`.

A seat without a key cannot sign a proposal. Its request grants nothing: the proposal needs votes.
"""

import re
from typing import NamedTuple

from vera import limits

_REASON = re.compile(
    r"Also approve calls like this for ([1-9][0-9]{0,3}) minutes"
    r"(?:, varying arguments((?: [0-9]{1,6})+))?"
)


class ApprovalRequest(NamedTuple):
    duration_ms: int  # A whole number of minutes, from the ballot's `ts`.
    varying_indexes: tuple[int, ...]  # Into the sorted names of the call's arguments.

    def format_reason(self) -> str:
        reason = f"Also approve calls like this for {self.duration_ms // limits.MINUTE_MS} minutes"
        if self.varying_indexes:
            reason += f", varying arguments {' '.join(map(str, self.varying_indexes))}"
        return reason


def parse_approval_request(reason: str | None) -> ApprovalRequest | None:
    match = _REASON.fullmatch(reason or "")
    if match is None:
        return None
    indexes = tuple(map(int, (match[2] or "").split()))
    return ApprovalRequest(int(match[1]) * limits.MINUTE_MS, indexes)
