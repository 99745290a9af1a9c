"""The exception classes. Each class identifies the source of a failure."""

from collections.abc import Mapping

# A proxy's error page causes these error kinds. `http_` is followed by a status code.
_TRANSIENT_KIND_PREFIXES = ("bad_reply", "non_json", "http_")


class VeraError(Exception):
    """The base of vera's errors.

    `kind` is a stable identifier for programs to branch on. `hint` says what to try: it is plain
    text, or a `Remedy` if the advice depends on the interface.
    """

    exit_code = 1
    kind = "error"

    def __init__(self, message: str, hint: str | None = None, *, kind: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint
        if kind is not None:
            self.kind = kind

    @property
    def is_alarm(self) -> bool:
        """Whether a relay or a peer failed a check, so that a retry would fail too."""
        return False

    def to_json(self) -> dict[str, str | None]:
        return {"kind": self.kind, "message": self.message, "hint": self.hint}


class InputError(VeraError):
    """The caller's input is invalid. Nothing was signed or changed."""

    exit_code = 2
    kind = "bad_input"


class Refused(VeraError):
    """A relay or the local policy refused the request."""

    kind = "refused"


class Denied(Refused):
    """A gate did not run the call. `kind` is the reason.

    If voters gave reasons for voting no, `framed` has them as untrusted data, and `str(error)` is
    `summary` followed by `framed`. `message` is always one line, and quotes the reasons.
    """

    def __init__(
        self,
        message: str,
        hint: str | None = None,
        *,
        kind: str | None = None,
        proposal: str | None = None,
    ) -> None:
        super().__init__(message, hint, kind=kind)
        self.proposal = proposal
        self.summary = message
        self.framed: str | None = None
        self.policy_rule: str | None = None  # the policy rule that required approval
        self.policy_reason = ""
        self.previous_run: Mapping[str, str | int] | None = None  # `proposal`, `at` and `outcome`

    def __str__(self) -> str:
        return f"{self.summary}\n{self.framed}" if self.framed else self.message

    def to_json(self) -> dict[str, str | None]:
        details = {"framed": self.framed, "policy_rule": self.policy_rule}
        return super().to_json() | {name: value for name, value in details.items() if value}


class AwaitingAssent(Denied):
    """The council has not decided yet. Retrying the same call reuses `proposal`."""

    kind = "pending"


class Misconduct(VeraError):
    """A peer or a relay sent something that fails a check."""

    kind = "misconduct"

    @property
    def is_alarm(self) -> bool:
        return not self.kind.startswith(_TRANSIENT_KIND_PREFIXES)


class Invalid(Misconduct):
    """Received data fails verification. `kind` is the reason as it is spelled on the wire."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message, kind=reason)


class StoreError(VeraError):
    """A local file is damaged, or cannot be read or written."""

    kind = "store_error"


class Unreachable(VeraError):
    """The relay could not be reached. Signed envelopes stay in the outbox."""

    exit_code = 3
    kind = "unreachable"
