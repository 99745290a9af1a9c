"""The result of verifying or auditing a log."""

from dataclasses import dataclass, field, replace
from typing import Any

from vera import limits
from vera.wire.canonical import Json


@dataclass(frozen=True)
class Problem:
    kind: str
    detail: str
    line: int | None = None  # the one-based line number
    sender: str | None = None
    seq: int | None = None
    ids: tuple[str, ...] = ()
    fork_line_numbers: tuple[int, ...] = ()
    # Only an audit sets the following fields.
    fault: str | None = None  # the responsible party
    relay: str | None = None
    proof: str | None = None  # the path of a proof file

    def to_json(self) -> dict[str, Json]:
        optional_fields = {
            "line": self.line,
            "from": self.sender,
            "seq": self.seq,
            "ids": list(self.ids),
            "fault": self.fault,
            "relay": self.relay,
            "proof": self.proof,
        }
        present_fields = {name: value for name, value in optional_fields.items() if value}
        return {"kind": self.kind, "detail": self.detail, **present_fields}


@dataclass
class Problems:
    """Stores the first `MAX_REPORTED_PROBLEMS` problems, and counts all in `total_count`."""

    items: list[Problem] = field(default_factory=list)
    total_count: int = 0

    def add(self, problem: Problem) -> None:
        self.total_count += 1
        if len(self.items) < limits.MAX_REPORTED_PROBLEMS:
            self.items.append(problem)

    def extend(self, other: Problems, **field_overrides: Any) -> None:
        """Add the problems of `other`, each with `field_overrides` applied."""
        for problem in other.items:
            self.add(replace(problem, **field_overrides))
        self.total_count += other.total_count - len(other.items)

    def to_json(self) -> list[dict[str, Json]]:
        return [problem.to_json() for problem in self.sort_by_line()]

    def sort_by_line(self) -> list[Problem]:
        """Return the problems by line number, followed by those that have no line number."""
        return sorted(self.items, key=lambda problem: (problem.line is None, problem.line))


@dataclass
class Report:
    """`errors` are damage to the log. A sender causes `findings`, even in an intact log."""

    messages: int = 0
    senders: int = 0
    errors: Problems = field(default_factory=Problems)
    findings: Problems = field(default_factory=Problems)
    erased: int = 0  # The tombstones, which `messages` does not include.

    @property
    def ok(self) -> bool:
        return self.errors.total_count == 0

    def to_json(self) -> dict[str, Json]:
        return {
            "ok": self.ok,
            "messages": self.messages,
            "senders": self.senders,
            "erased": self.erased,
            "errors": self.errors.to_json(),
            "findings": self.findings.to_json(),
            "error_count": self.errors.total_count,
            "finding_count": self.findings.total_count,
        }
