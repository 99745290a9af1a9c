"""Refuses to sign a credential into the log, where every present and future member can read it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from vera.errors import Refused
from vera.remedies import Remedy
from vera.wire.canonical import Json, parse_json
from vera.wire.envelope import RESERVED_TOPIC_PREFIX, Draft
lazy from vera.text.leaks import find_first_leak

_DOCUMENT_TOPIC_PREFIX = "vera/document/"
_ENCRYPTED_VALUE_FIELDS = {"sealed", "keys", "commitment", "box"}
_is_check_disabled = ContextVar("is_credential_check_disabled", default=False)


@contextmanager
def allow_credentials() -> Iterator[None]:
    """Let this thread or task sign public text that contains a credential, inside the block."""
    token = _is_check_disabled.set(True)
    try:
        yield
    finally:
        _is_check_disabled.reset(token)


def is_check_enabled() -> bool:
    return not _is_check_disabled.get()


def check_drafts(drafts: Sequence[Draft], own_secret: str) -> None:
    """Raise `Refused` if an unencrypted part of `drafts` has a credential or `own_secret`."""
    document_parts = []
    for draft in drafts:
        check_public_value("the topic", draft.topic, own_secret)
        if draft.to:
            continue
        topic = draft.topic or ""
        if topic.startswith(_DOCUMENT_TOPIC_PREFIX):
            # A credential can span two parts, so the whole document is checked.
            document_parts.append(draft.body["text"])
            if len(document_parts) == draft.body["parts"]:
                document = parse_json("".join(document_parts).encode())
                check_public_value("the action or charter", document, own_secret)
                document_parts.clear()
        elif isinstance(draft.body, dict) and (
            topic.startswith(RESERVED_TOPIC_PREFIX) or draft.body.keys() == {"retracts", "reason"}
        ):
            for name, value in draft.body.items():
                check_public_value(f"the field `{name}`", value, own_secret)
        else:
            check_public_value("the body", draft.body, own_secret)


def check_public_value(description: str, value: Json, own_secret: str | None = None) -> None:
    """Raise `Refused` if `value` contains a credential. The error has no part of `value`."""
    text = "\n".join(_list_strings(value)) if is_check_enabled() else ""
    if text and (leak := find_first_leak(text, own_secret)):
        has_lines = "\n" in text and (isinstance(value, str) or list(value) == ["text"])
        line_number = text.count("\n", 0, leak.start) + 1 if has_lines else None
        raise build_credential_error(description, leak.kind, line_number)


def build_credential_error(description: str, kind: str, line_number: int | None) -> Refused:
    detail = f"{kind}, on line {line_number}" if line_number else kind
    return Refused(
        f"{description} contains a credential ({detail}) and is not encrypted, "
        "so nothing was signed",
        Remedy.REMOVE_CREDENTIAL,
        kind="credential_found",
    )


def _list_strings(value: Json) -> Iterator[str]:
    """Yield the names and strings in `value`. A string follows its name, which can identify it.

    Encrypted values are skipped, because ciphertext can match a token's format by chance.
    """
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _list_strings(item)
    elif isinstance(value, dict) and value.keys() != _ENCRYPTED_VALUE_FIELDS:
        for name, item in value.items():
            if isinstance(item, str):
                yield f'{name}": "{item}"'
            else:
                yield name
                yield from _list_strings(item)
