"""Recognizes credentials in text, in time that is linear in its length.

A match contains no white space, quote, wildcard or shell operator, and is not a plain path, so
masking it cannot hide a command. Every pattern starts at a literal, and never backtracks.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

MASK = "••••••••"

# A token starts after a delimiter, or after the escape sequence of one.
_START = r"(?:(?<![A-Za-z0-9_-])|(?<=\\[nrt]))"
# Each kind has a public prefix, which stays visible, and a secret part.
_TOKEN_FORMATS = {
    "AWS access key": (r"A[KS]IA", r"[A-Z0-9]{16}(?![A-Za-z0-9])"),
    "GitHub token": (r"gh[pousr]_|github_pat_", r"[A-Za-z0-9_]{30,}+"),
    "GitLab token": (r"gl(?:pat|rt|dt|ptt)-", r"[A-Za-z0-9_-]{20,}+"),
    "Slack token": (r"xox[abeprs]-|xapp-", r"[A-Za-z0-9-]{20,}+"),
    "Stripe key": (r"[sr]k_(?:live|test)_|whsec_", r"[A-Za-z0-9]{16,}+"),
    "API key": (r"sk-(?:ant-|proj-)?+", r"[A-Za-z0-9_-]{20,}+"),
    "Google API key": (r"AIza", r"[A-Za-z0-9_-]{35,}+"),
    "package registry token": (r"npm_|pypi-|hf_|dckr_pat_", r"[A-Za-z0-9_-]{27,}+"),
    "Vault token": (r"hv[sb]\.", r"[A-Za-z0-9_-]{24,}+"),
    "vera invite link": (r"invite=(?:[A-Za-z0-9_-]{43}\.){2}", r"[A-Za-z0-9_-]{43}"),
    "vera recovery code": (r"VERA-", r"[A-Z2-7]{5}(?:-[A-Z2-7]{5}){7}"),
    "JSON web token": (r"eyJ", r"[A-Za-z0-9_-]{8,}+\.[A-Za-z0-9_-]{8,}+\.[A-Za-z0-9_-]{8,}+"),
}
_TOKEN_KINDS = list(_TOKEN_FORMATS)
_TOKEN_REGEX = "|".join(f"(?:{prefix})({secret})" for prefix, secret in _TOKEN_FORMATS.values())
_TOKEN = re.compile(f"{_START}(?:{_TOKEN_REGEX})")
# Matches wherever `_TOKEN` does, and has no lookaround or possessive quantifier.
RELAXED_TOKEN_REGEX = re.sub(r"\(\?![^)]*\)|(?<=[?}])\+", "", _TOKEN_REGEX)
# These prefixes also start ordinary names, such as `npm_config_registry`.
_AMBIGUOUS_KINDS = ("API key", "package registry token")

_PASSWORD_NAMES = "password|passwd|passphrase|mysql_pwd"
_KEY_NAMES = "secret|token|(?:api|access|secret|private|account)[_-]?key"
_VALUE = r"[A-Za-z0-9_+/=.~!@#%^-]++"
_ASSIGNMENT = re.compile(
    rf"""(?:(?P<password>{_PASSWORD_NAMES})|{_KEY_NAMES})["']?+
    (?:=|(?P<spaced>[ ]?+[:=][ ]?+))(?P<quote>["']?+)(?P<value>{_VALUE})(?P<call>[(\[])?""",
    re.IGNORECASE | re.VERBOSE,
)
# NUL separates the arguments of a program.
_SEPARATE_VALUE = re.compile(
    rf"""(?:--(?:password|token|api-key)|\b(?:Bearer|Basic))[ \0]["']?+({_VALUE})"""
)
_URL_PASSWORD = re.compile(r"://[A-Za-z0-9_.%+-]*+:([A-Za-z0-9_+=.~!%^-]++)@")
_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----([A-Za-z0-9+/=\s\\]++)")
_BASE64_LINE = re.compile(r"\\[nr]|([A-Za-z0-9+/=]++)")
_PASSWORD_NAME = re.compile(f"(?:{_PASSWORD_NAMES})$", re.IGNORECASE)
_VARIABLE_REFERENCE = re.compile(r"\$\{?(\w++)")
_WORD = re.compile(r"\w*+")

_MIN_KEY_CHARS = 16
_MIN_SEPARATE_VALUE_CHARS = 8
_MIN_RANDOM_WORD_CHARS = 12
_MIN_UPPER_CASE_LETTERS = 4
_MAX_NAME_CHARS = 64


class Credential(NamedTuple):
    start: int
    end: int
    kind: str


def find_credentials(text: str) -> list[Credential]:
    """Return the secret part of each credential in `text`, in order and without overlap."""
    candidates = [
        *(credential for _, credential in find_tokens(text)),
        *_find_private_keys(text),
        *_find_assigned_values(text),
        *(Credential(*match.span(1), "password") for match in _URL_PASSWORD.finditer(text)),
    ]
    for match in _SEPARATE_VALUE.finditer(text):
        if _is_generated(match[1], _MIN_SEPARATE_VALUE_CHARS):
            candidates.append(Credential(*match.span(1), "secret"))
    credentials: list[Credential] = []
    for candidate in sorted(candidates):
        if not credentials or candidate.start >= credentials[-1].end:
            credentials.append(candidate)
        elif candidate.end > credentials[-1].end:
            credentials[-1] = credentials[-1]._replace(end=candidate.end)
    return credentials


def mask_credentials(text: str, credentials: list[Credential]) -> str:
    """Return `text` with `MASK` in place of each of `credentials`. Line breaks are unchanged."""
    parts = []
    position = 0
    for credential in credentials:
        parts += [text[position : credential.start], MASK]
        position = credential.end
    return "".join([*parts, text[position:]])


def is_password_name(name: str) -> bool:
    return _PASSWORD_NAME.search(name[-_MAX_NAME_CHARS:]) is not None


def find_tokens(text: str) -> Iterator[tuple[str, Credential]]:
    """Yield each token that has a known prefix: its whole text, and its secret part."""
    for match in _TOKEN.finditer(text):
        group = match.lastindex or 1
        kind = _TOKEN_KINDS[group - 1]
        if kind not in _AMBIGUOUS_KINDS or _is_generated(match[group]):
            yield match[0], Credential(*match.span(group), kind)


def _find_private_keys(text: str) -> Iterator[Credential]:
    for block in _PRIVATE_KEY.finditer(text):
        # Each line is tested, because a command can stand between the two markers.
        for line in _BASE64_LINE.finditer(text, *block.span(1)):
            if len(line[1] or "") >= _MIN_KEY_CHARS and _has_upper_case_letters(line[1]):
                yield Credential(*line.span(1), "private key")


def _find_assigned_values(text: str) -> Iterator[Credential]:
    referenced_names = set(_VARIABLE_REFERENCE.findall(text))
    for match in _ASSIGNMENT.finditer(text):
        value = match["value"]
        if match["call"]:
            continue  # It is an expression, such as `read_password()`.
        if _is_generated(value):
            yield Credential(*match.span("value"), "password" if match["password"] else "secret")
        elif match["password"] and "/" not in value and not value.startswith(("-", ".", "~", "=")):
            is_identifier = match["spaced"] and not match["quote"] and not _has_digit(value)
            # The shell could run the value of a variable: `PASSWORD=reboot; $PASSWORD`.
            if not is_identifier and _get_name(text, match.start()) not in referenced_names:
                yield Credential(*match.span("value"), "password")


def _get_name(text: str, position: int) -> str:
    """Return the identifier that contains `position`."""
    preceding_text = text[max(position - _MAX_NAME_CHARS, 0) : position]
    following_text = text[position : position + _MAX_NAME_CHARS]
    reversed_start, end = (
        _WORD.findall(part)[0] for part in (preceding_text[::-1], following_text)
    )
    return str(reversed_start[::-1] + end)


def _is_generated(value: str, min_length: int = _MIN_KEY_CHARS) -> bool:
    """Return whether `value` looks random, unlike the name of a program, a file or a resource."""
    if len(value) < min_length or ".." in value:
        return False
    if _has_upper_case_letters(value):
        return _has_digit(value) or (len(value) >= 2 * _MIN_KEY_CHARS and not value.isupper())
    if "/" in value or not _has_digit(value):
        return False
    if value != value.lower():
        return True
    longest_word = max(map(len, re.split(r"[_.-]", value)))
    return longest_word >= _MIN_RANDOM_WORD_CHARS


def _has_digit(value: str) -> bool:
    return any(map(str.isdigit, value))


def _has_upper_case_letters(value: str) -> bool:
    return sum(map(str.isupper, value)) >= _MIN_UPPER_CASE_LETTERS
