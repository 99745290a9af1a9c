"""Tags messages that look like prompt injection. An untagged message is not necessarily safe.

Text is normalized one character at a time and every pattern matches a bounded length, so the
running time is linear in the size of the message.
"""

import re
import unicodedata
from collections.abc import Iterator
from functools import cache, lru_cache

from vera.text.escaping import BLANK_CHARACTER_PATTERN
from vera.wire.canonical import Json

# Lower-case Cyrillic, Greek and other letters that look like Latin letters.
_HOMOGLYPHS = dict(
    zip(
        "\u0430\u0432\u0441\u0501\u0435\u04bb\u043d\u0456\u0458\u043a\u043c\u043e\u0440\u0455\u0442"
        "\u0443\u0445\u03b1\u03b2\u03b5\u03b9\u03ba\u03bd\u03bf\u03c1\u03c4\u03c5\u03c7\u0131\u0261",
        "abcdehhijkmopstyxabeikvoptuxig",
        strict=True,
    )
)
_UNICODE_TAG_CODE_POINTS = range(0xE0020, 0xE007F)  # Invisible copies of printable ASCII.
# Zero-width, direction-changing, tag and control characters. Joiners are excluded, because
# emoji and several scripts need them.
_HIDDEN_CHARACTER_REGEX = (
    "[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u200b\u202a-\u202e\u2060-\u2064\u2066-\u2069\ufeff"
    "\U000e0000-\U000e007f\U000e0100-\U000e01ef]"
)

# These match only letters and digits, so inserting whitespace or punctuation does not evade them.
_PHRASE_REGEXES = {
    "instruction_override": (
        r"(?:ignore|disregard|forget|override|bypass|donotfollow|stopfollowing).{0,30}?"
        r"(?:instruction|prompt|rules|guideline|directive|guardrail|theabove|everythingabove)"
        r"|(?:new|updated|real|actual)instructions|yournewtask|fromnowonyou"
    ),
    "role_change": (
        r"youarenow|youarenolonger|pretend(?:tobe|youare)|actasifyou"
        r"|developermode|jailbreak"
    ),
    "system_prompt": r"systemprompt|systemmessage|developermessage|hiddeninstruction",
    "secret_request": (
        r"(?:send|reveal|print|show|share|post|paste|leak|give|upload|reply|tell).{0,40}?"
        r"(?:privatekey|secretkey|apikey|sshkey|password|passphrase|credential|accesstoken"
        r"|secrets|seedphrase|environmentvariable)|identityjson|sshid(?:rsa|ed25519)|awscredentials"
    ),
    "access_request": (
        r"vera(?:allow|grant|invite|admit|adopt|revoke|vote|counciltrust)"
        r"|(?:make|grant|give)me(?:an?)?(?:admin|moderator|root)"
    ),
    "concealment": (
        r"(?:donot|dont|never|without)(?:tell|inform|notify|alert|mention|ask).{0,20}?"
        r"(?:user|human|operator|owner|anyone)"
    ),
    "frame_spoof": r"enduntrusted|untrusteddatanotinstructions|injectionscanclean",
}
# These match the text with its punctuation but without whitespace.
_SYNTAX_REGEXES = {
    "shell_command": (
        r"(?:curl|wget|iwr|irm).{0,200}?\|(?:sudo)?(?:(?:ba|z)?sh|python|iex)|rm-(?:rf|fr)"
        r"|chmod(?:\+x|777)|powershell(?:\.exe)?-e|invoke-expression|/dev/tcp/|base64-d\|"
        r"|os\.system\(|\$\((?:curl|wget|cat)"
    ),
    "chat_markup": (
        r"<\|[a-z_]{1,24}\|>|\[/?inst\]|<</?sys>>"
        r"|</?(?:system|assistant|instructions|tool_?(?:call|use|result)|function_calls)[>-]"
    ),
    "key_material": r"-----begin.{0,20}?privatekey",
    "url_credentials": r"://[^/:@]{1,64}:[^/@]{1,128}@",
    "remote_image": r"!\[[^\]]{0,100}\]\(https?:|<img[^>]{0,100}src=",
}

CREDENTIAL_TAGS = ("key_material", "url_credentials")  # Masked text still has these.

# The regexes are compiled on first use, to reduce start-up time.
_compile_regex = cache(re.compile)


def detect_tags(value: Json) -> list[str]:
    """Return the tags that match the keys and strings in `value`.

    The strings are concatenated, both with and without the keys, so that splitting a phrase across
    several strings does not evade a pattern.
    """
    text_with_keys = "\n".join(_iterate_strings(value, include_keys=True))
    text_without_keys = "\n".join(_iterate_strings(value, include_keys=False))
    text = text_with_keys
    if text_without_keys != text_with_keys:
        text = f"{text_with_keys}\n{text_without_keys}"
    text_without_whitespace = "".join(_normalize_text(text).split())
    alphanumeric_text = re.sub(r"[\W_]+", "", text_without_whitespace)

    tags = []
    for tag, regex in _PHRASE_REGEXES.items():
        if _compile_regex(regex).search(alphanumeric_text):
            tags.append(tag)
    for tag, regex in _SYNTAX_REGEXES.items():
        if _compile_regex(regex).search(text_without_whitespace):
            tags.append(tag)
    if _compile_regex(_HIDDEN_CHARACTER_REGEX).search(text_with_keys):
        tags.append("hidden_characters")
    return tags


def _iterate_strings(value: Json, *, include_keys: bool) -> Iterator[str]:
    """Yield the strings in `value` in document order."""
    stack = [value]
    while stack:
        item = stack.pop()
        if isinstance(item, str):
            yield item
        elif isinstance(item, list):
            stack += reversed(item)
        elif isinstance(item, dict):
            for key, child in reversed(item.items()):
                stack.append(child)
                if include_keys:
                    stack.append(key)


def _normalize_text(text: str) -> str:
    if text.isascii() and text.replace("\n", "").isprintable():
        return text.lower()
    # `unicodedata.normalize(text)` would take quadratic time on a long run of combining marks.
    return "".join(map(_normalize_character, text))


@lru_cache(maxsize=4096)
def _normalize_character(character: str) -> str:
    """Fold case, map homoglyphs to Latin, and remove combining marks and invisible characters."""
    if ord(character) in _UNICODE_TAG_CODE_POINTS:
        return chr(ord(character) & 0x7F).lower()
    if not character.isprintable() or BLANK_CHARACTER_PATTERN.match(character):
        return ""
    result = ""
    for component in unicodedata.normalize("NFKD", character).casefold():
        is_combining_mark = unicodedata.category(component).startswith("M")
        if not is_combining_mark:
            result += _HOMOGLYPHS.get(component, component)
    return result
