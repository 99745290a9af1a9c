"""Decides who can retract a message.

The rules are applied on every read, so the result does not depend on the order of arrival.
"""

from collections.abc import Callable, Iterable
from enum import StrEnum

from vera.trust.levels import Level
from vera.wire.envelope import Envelope


class RetractorRole(StrEnum):
    ADMIN = "admin"
    AUTHOR = "author"


def get_refusal_reason(
    retractor_key: str,
    target: Envelope | None,
    get_level: Callable[[str], Level],
    get_current_key: Callable[[str], str] = str,
) -> str | None:
    """Return the reason why `retractor_key` cannot retract `target`, or None if it can."""
    if target is None or target.is_record:
        return "unknown_target"
    if target.retracted_id:
        return "cannot_retract_a_retraction"
    if _get_role(retractor_key, get_current_key(target.sender), get_level) is None:
        return "not_authorized"
    return None


def select_effective_retraction[T](
    author_key: str, retractions: Iterable[tuple[str, bytes, T]], get_level: Callable[[str], Level]
) -> tuple[RetractorRole, T] | None:
    """Return the role and the payload of the retraction that takes effect, if any does.

    Each of `retractions` is a retractor's key, a digest and a payload. An admin's retraction takes
    precedence over the author's, and then the smaller digest takes precedence.
    """
    best_sort_key = None
    effective_retraction = None
    for retractor_key, digest, payload in retractions:
        role = _get_role(retractor_key, author_key, get_level)
        if role is None:
            continue
        role_order = 0 if role is RetractorRole.ADMIN else 1
        sort_key = (role_order, digest)
        if best_sort_key is None or sort_key < best_sort_key:
            best_sort_key = sort_key
            effective_retraction = (role, payload)
    return effective_retraction


def _get_role(
    retractor_key: str, author_key: str, get_level: Callable[[str], Level]
) -> RetractorRole | None:
    if get_level(retractor_key) is Level.ADMIN:
        return RetractorRole.ADMIN
    if retractor_key == author_key:
        return RetractorRole.AUTHOR
    return None
