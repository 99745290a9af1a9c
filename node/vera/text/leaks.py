"""Selects the credentials for which public text is refused. See `spec/client.md`, Credentials.

`find_credentials` masks whatever might be a secret, because a needless mask costs nothing. A
needless refusal blocks a message, so placeholders, ids and ordinary code are excluded here.
"""

import re
from collections.abc import Iterator

from vera.text.credentials import RELAXED_TOKEN_REGEX, Credential, find_tokens, mask_credentials

_BASE64URL = "[A-Za-z0-9_-]"
_PLACEHOLDER_WORDS = "example your xxxx placeholder redacted changeme dummy"
# Mixed case is not matched, because a random token would sometimes contain a short word in it.
_PLACEHOLDER = re.compile("|".join(f"{_PLACEHOLDER_WORDS} {_PLACEHOLDER_WORDS.upper()}".split()))
_MIN_DISTINCT_CHARS = 4

# One key or signature in 262,144 starts with a given three characters, and a large base64 file has
# any four. So tokens with these prefixes need their exact format.
_SHORT_PREFIX = re.compile(r"sk-|hf_|npm_|AIza|gh[pousr]_")
_SHORT_PREFIX_TOKEN = re.compile(
    rf"sk-(?:[A-Za-z0-9]{{32}}|[A-Za-z0-9]{{48}}|(?:ant|proj|svcacct|admin|or)-{_BASE64URL}++)"
    rf"|hf_[A-Za-z0-9]{{34}}|npm_[A-Za-z0-9]{{36}}|AIzaSy{_BASE64URL}{{33}}"
    # GitHub's lengths vary, so only those of a key and a signature are excluded.
    r"|gh[pousr]_(?!\w{39}$|\w{82}$)\w++"
)
# Headers, such as `Proc-Type`, and the markup of a diff or a string can precede the first line.
_PRIVATE_KEY = re.compile(
    r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY(?: BLOCK)?-----(?:(?!-----).){0,200}?"
    r"([A-Za-z0-9+/]{40}[A-Za-z0-9+/=\s\\]*+)",
    re.DOTALL,
)
_URL_PASSWORD = re.compile(r"://([\w.%+-]*+):([^\s/@\"'`<>{}\[\]()\\]++)@[\w\[]")
_PLACEHOLDER_PASSWORD = re.compile(
    r"(?i:(?:my|a|the|some|db|user|api|app|access)?(?:[_-]|%20)?"
    r"(?:pass|passwd|password|pwd?|secret|token|key)|test|x-oauth-basic)"
    r"|[A-Z_]++|\$\w++|%\w++%?|[*.•…]++|.{1,3}"
)
_VERA_SECRETS = {
    "vera private key": rf"""privateKey\\?["']?\s*+:\s*+\\?["']?({_BASE64URL}{{43}})""",
    "vera locked key": rf"""argon2id13.{{0,200}}?box\\?["']:\s*+\\?["']({_BASE64URL}{{64}})""",
    "vera enrollment link": rf"/enroll#({_BASE64URL}{{22}})(?!{_BASE64URL})",
    "vera console link": r"//(?:localhost|127\.0\.0\.1):\d++/(?=[\w-]{0,31}[A-Z])([\w-]{32})/",
    "vera caller token": rf"\.\d{{13}}\.({_BASE64URL}{{86}})(?!{_BASE64URL})",
}
_VERA_SECRET_KINDS = list(_VERA_SECRETS)
_VERA_SECRET = re.compile("|".join(_VERA_SECRETS.values()), re.DOTALL)
# A bare `token` is not a secret's name: it is also a cursor, a fencing token or a lexeme.
_NAMED_SECRET = re.compile(
    r"""(?:(?:(?i:password|passwd|secret|(?:api|access|secret|account)[_-]?key
        |(?:api|auth|access|refresh|session|bot)[_-]?token)|_TOKEN)
        \\?["']?[ ]?[:=][ ]?\\?["']?|Bearer[ ])
    ([A-Za-z0-9_+/=-]{16,}+)(?![(\[]|\.\w)""",
    re.VERBOSE,
)
_HEXADECIMAL_SECRET = re.compile(r"[0-9a-f]{32,}")
_CHARACTER_CLASS_RUN = re.compile(r"[A-Z]?[a-z]++|[A-Z]++|[0-9]++")
_MAX_RANDOM_RUN_CHARS = 3  # the mean length of such a run; words are longer

_NAMED_VALUE = r"""\\?["']? ?[:=] ?\\?["']?[A-Za-z0-9_+/=-]{16}"""
# Text that has a leak matches every regex of some prefilter, with `~` for non-ASCII bytes and with
# `.` matching LF. They have the syntax of Rust's `regex`. A new kind of leak must be added here.
# They are separate, because a regex that starts with one of a few literals is searched with SIMD.
PREFILTERS = (
    [rf"(?-u:\b)(?:{RELAXED_TOKEN_REGEX})"],
    [rf"\\[nrt](?:{RELAXED_TOKEN_REGEX})"],
    [
        r"PRIVATE KEY(?: BLOCK)?-----|privateKey|argon2id13|/enroll#|Bearer [A-Za-z0-9_+/=-]{16}"
        r"|//(?:localhost|127\.0\.0\.1):[0-9]+/[A-Za-z0-9_~-]{32}"
    ],
    [r"://[A-Za-z0-9_.%+~-]*:[^ \n/@]+@"],
    [r"\.[0-9]{13}\.", rf"\.[0-9]{{13}}\.{_BASE64URL}{{86}}"],
    [
        rf"(?i-u:swd|ord|ret|key|ken){_NAMED_VALUE}",  # The last letters of the names below.
        r"(?:(?i-u:passw(?:or)?d|secret|(?:api|access|secret|account)[_-]?key"
        rf"|(?:api|auth|access|refresh|session|bot)[_-]?token)|_TOKEN){_NAMED_VALUE}",
    ],
)


def find_leaks(text: str) -> list[Credential]:
    """Return the secret part of each credential in `text`, in order. The parts may overlap."""
    candidates = [*_find_formatted_tokens(text), *_find_delimited_secrets(text)]
    return sorted(item for item in candidates if not _is_placeholder(text, item))


def find_first_leak(
    text: str, own_secret: str | None, positions: range | None = None
) -> Credential | None:
    """Return `own_secret` in `text`, or else the first leak. It must start in `positions`."""
    positions = range(len(text)) if positions is None else positions
    if own_secret and (start := text.find(own_secret, positions.start)) in positions:
        return Credential(start, start + len(own_secret), "this node's private key")
    return next((leak for leak in find_leaks(text) if leak.start in positions), None)


def mask_leaks(text: str) -> str:
    """Return `text` with a mask in place of each result of `find_leaks`."""
    disjoint_leaks: list[Credential] = []
    for leak in find_leaks(text):
        if not disjoint_leaks or leak.start >= disjoint_leaks[-1].end:
            disjoint_leaks.append(leak)
        elif leak.end > disjoint_leaks[-1].end:
            disjoint_leaks[-1] = disjoint_leaks[-1]._replace(end=leak.end)
    return mask_credentials(text, disjoint_leaks)


def _find_formatted_tokens(text: str) -> Iterator[Credential]:
    for token, credential in find_tokens(text):
        if not _SHORT_PREFIX.match(token) or _SHORT_PREFIX_TOKEN.fullmatch(token):
            yield credential


def _find_delimited_secrets(text: str) -> Iterator[Credential]:
    for match in _PRIVATE_KEY.finditer(text):
        yield Credential(*match.span(1), "private key")
    for match in _URL_PASSWORD.finditer(text):
        user, password = match.groups()
        if password != user and not _PLACEHOLDER_PASSWORD.fullmatch(password):
            yield Credential(*match.span(2), "password in a URL")
    for match in _VERA_SECRET.finditer(text):
        group = match.lastindex or 1
        yield Credential(*match.span(group), _VERA_SECRET_KINDS[group - 1])
    for match in _NAMED_SECRET.finditer(text):
        if _is_random(match[1]):
            yield Credential(*match.span(1), "named secret")


def _is_random(value: str) -> bool:
    """Return whether `value` is hexadecimal or changes between cases and digits as base64 does."""
    if _HEXADECIMAL_SECRET.fullmatch(value):
        return True
    if value.islower() or value.isupper() or value.isdigit():
        return False
    runs = _CHARACTER_CLASS_RUN.findall(value)
    return sum(map(len, runs)) < _MAX_RANDOM_RUN_CHARS * len(runs)


def _is_placeholder(text: str, credential: Credential) -> bool:
    secret = text[credential.start : credential.end]
    if credential.kind == "private key":
        secret = secret[:40]  # A long key contains any short word by chance.
    return len(set(secret)) < _MIN_DISTINCT_CHARS or _PLACEHOLDER.search(secret) is not None
