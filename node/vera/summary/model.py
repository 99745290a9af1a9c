"""`ActionSummary`, and the builder that masks every string that it receives."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from vera import limits
from vera.capability.call_notes import PolicyNote, PreviousRun
from vera.text.credentials import MASK, find_credentials, is_password_name, mask_credentials
from vera.text.formatting import format_count, indent_long_json
from vera.wire.canonical import Json

LINE_BREAK_SYMBOL = "↵"

_MAX_PASSWORD_CHARS = 128


class Syntax(StrEnum):
    TEXT = "text"
    SHELL = "shell"
    DIFF = "diff"
    JSON = "json"
    SQL = "sql"


class Detail(NamedTuple):
    """A fact that fits on one line."""

    label: str
    text: str


class Section(NamedTuple):
    """Content of any length."""

    label: str
    text: str
    syntax: Syntax = Syntax.TEXT
    file_name: str = ""  # Selects the language, if `syntax` is `TEXT`.
    is_essential: bool = False  # It is the action itself, so no interface may fold it.

    @property
    def line_count(self) -> int:
        return self.text.removesuffix("\n").count("\n") + 1

    @property
    def is_code(self) -> bool:
        """Whether a shell reads it. See `split_for_display`."""
        return self.syntax is Syntax.SHELL or self.file_name.endswith((".sh", ".bash", ".zsh"))


class BoundFile(NamedTuple):
    path: str
    description: str
    is_bound: bool  # False if the approval stays valid when some of its content changes.


@dataclass
class ActionSummary:
    """Only `request` and `omission` are vera's words. Every other string is untrusted."""

    requester: str  # The key that would make the call, or else the proposer.
    request: str = "proposes"  # Completes the first line: "coder asks to run".
    subject: str = ""  # The second line: the command, the path, or the tool and its target.
    subject_syntax: Syntax = Syntax.TEXT
    omission: str = ""  # What `subject` leaves out, if it is shortened.
    claimed_name: str | None = None  # The gate's name for `requester`.
    location: str = ""  # The directory or the server, which is also in `details`.
    policy: PolicyNote | None = None
    previous_run: PreviousRun | None = None
    details: list[Detail] = field(default_factory=list)
    files: list[BoundFile] = field(default_factory=list)
    sections: list[Section] = field(default_factory=list)
    masked_kinds: list[str] = field(default_factory=list)  # The kinds of masked credentials.
    is_readable: bool = True  # False if the action is missing, or encrypted for other keys.
    is_title_shown: bool = False  # Whether `subject` is the proposal's title.

    def format_request(self, requester_name: str | None) -> str:
        """Return `request`, with the verb that agrees with the local name of `requester`."""
        verb, space, rest = self.request.partition(" ")
        return f"{verb.removesuffix('s')}{space}{rest}" if requester_name == "you" else self.request

    def list_texts(self) -> list[str]:
        """Return the untrusted strings, for `detect_tags`."""
        texts = [self.subject, self.policy.reason if self.policy else ""]
        for detail in self.details:
            texts += [detail.label, detail.text]
        for section in self.sections:
            texts += [section.label, section.text]
        return texts


class SummaryBuilder:
    def __init__(self, requester: str, *, mask: bool) -> None:
        self.summary = ActionSummary(requester)
        self._should_mask = mask

    def mask_text(self, text: str) -> str:
        credentials = find_credentials(text) if self._should_mask else []
        for credential in credentials:
            self._record_masked_kind(credential.kind)
        return mask_credentials(text, credentials)

    def mask_value(self, value: Json, name: str = "") -> Json:
        """Mask the strings in `value`, which is the member `name` of an object."""
        if isinstance(value, dict):
            return {key: self.mask_value(item, key) for key, item in value.items()}
        if isinstance(value, list):
            return [self.mask_value(item) for item in value]
        if not isinstance(value, str) or not self._should_mask:
            return value
        is_one_word = len(value) <= _MAX_PASSWORD_CHARS and value.split() == [value]
        if is_one_word and is_password_name(name):
            self._record_masked_kind("password")
            return MASK
        # The name is the context that identifies a value without a known prefix.
        prefix = f'{name}: "' if name.replace("-", "_").isidentifier() else ""
        if is_one_word and prefix and not find_credentials(prefix):
            return self.mask_text(prefix + value).removeprefix(prefix)
        return self.mask_text(value)

    def set_subject(self, request: str, text: str, syntax: Syntax, label: str) -> None:
        """Set both lines from the masked `text`. If it is long, add a section with all of it."""
        summary = self.summary
        summary.request = request
        summary.subject_syntax = syntax
        summary.subject = text.replace("\n", f" {LINE_BREAK_SYMBOL} ")
        hidden_count = len(summary.subject) - limits.MAX_SUMMARY_LINE_CHARS
        if hidden_count > 0:
            # The end stays, because it has a path's file name or a command's last step.
            tail_length = limits.MAX_SUMMARY_LINE_CHARS // 3
            head = summary.subject[: limits.MAX_SUMMARY_LINE_CHARS - tail_length]
            summary.subject = f"{head} … {summary.subject[-tail_length:]}"
            summary.omission = f"{format_count(hidden_count, 'character')} not shown here"
        if hidden_count > 0 or "\n" in text:
            summary.sections.insert(0, Section(label, text, syntax, is_essential=True))

    def add_detail(self, label: str, text: str, syntax: Syntax = Syntax.TEXT) -> None:
        """Add the masked `text`. A long one is a section that padding cannot cause to be folded."""
        if is_short(text):
            self.summary.details.append(Detail(label, text))
        else:
            self.summary.sections.append(Section(label, text, syntax, is_essential=True))

    def add_arguments(self, arguments: Mapping[str, Json], file_name: str = "") -> None:
        """Mask and add each of `arguments`. A quoted label cannot imitate one of vera's."""
        for name, value in self.mask_value(dict(arguments)).items():
            label = f"argument {encode_json(name)}"
            is_essential = name in _ESSENTIAL_ARGUMENTS
            if is_short(encode_json(value)):
                self.add_detail(label, encode_json(value))
            elif not isinstance(value, str):
                section = Section(label, format_json(value), Syntax.JSON, is_essential=is_essential)
                self.summary.sections.append(section)
            else:
                syntax = _SYNTAXES_BY_ARGUMENT.get(name, Syntax.TEXT)
                self.summary.sections.append(Section(label, value, syntax, file_name, is_essential))

    def _record_masked_kind(self, kind: str) -> None:
        if kind not in self.summary.masked_kinds:
            self.summary.masked_kinds.append(kind)


# A tool executes these arguments, so they are the action itself.
_ESSENTIAL_ARGUMENTS = ("argv", "cmd", "code", "command", "query", "script", "sql", "statement")
_SYNTAXES_BY_ARGUMENT = {
    **dict.fromkeys(("command", "cmd", "script"), Syntax.SHELL),
    **dict.fromkeys(("sql", "query", "statement"), Syntax.SQL),
    **dict.fromkeys(("patch", "diff"), Syntax.DIFF),
}


def is_short(text: str) -> bool:
    return len(text) <= limits.MAX_SUMMARY_LINE_CHARS and "\n" not in text


def encode_json(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False)


def format_json(value: Json) -> str:
    return indent_long_json(value, limits.MAX_SUMMARY_LINE_CHARS // 2)
