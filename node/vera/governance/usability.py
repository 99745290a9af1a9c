"""Compares a charter's keys with membership: which can still sign, and their successors."""

from collections.abc import Iterator

from vera.council.charter import Charter
from vera.council.lockout import can_amend
from vera.summary.model import ActionSummary, Detail
from vera.text.escaping import quote_untrusted
from vera.trust.access_policy import AccessPolicy


def is_seat_needed(charter: Charter, seat: str, policy: AccessPolicy) -> bool:
    """Return whether the revocation of `seat` would make every amendment impossible."""
    unusable = find_unusable_credentials(charter, policy)
    all_unusable = unusable.union(_list_seat_credentials(charter, seat))
    return can_amend(charter, unusable) and not can_amend(charter, all_unusable)


def _list_seat_credentials(charter: Charter, seat: str) -> list[str]:
    """Return the key, the passkey ids and the recovery key of `seat`."""
    credentials = [seat, *(passkey.id for passkey in charter.passkeys.get(seat, ()))]
    if seat in charter.recovery_keys:
        credentials.append(charter.recovery_keys[seat])
    return credentials


def find_unusable_credentials(charter: Charter, policy: AccessPolicy) -> set[str]:
    """Return the keys and passkey ids whose ballots on an amendment can no longer arrive."""
    unusable = set()
    for key in charter.listed_keys:
        current_key = policy.get_current_key(key)
        if policy.is_revoked(current_key):
            unusable.update(_list_seat_credentials(charter, key))
        elif policy.is_revoked(key):
            unusable.add(key)
        recovery_key = charter.recovery_keys.get(key)
        if recovery_key and policy.get_recovery_key(current_key) not in (None, recovery_key):
            unusable.add(recovery_key)
    return unusable


def add_succession_notes(
    summary: ActionSummary, charter: Charter, successor: Charter, policy: AccessPolicy
) -> None:
    """Show the voters whether membership confirms the keys that `successor` introduces."""
    for is_confirmed, note in _list_succession_notes(charter, successor, policy):
        summary.details.append(Detail("confirmed" if is_confirmed else "WARNING", note))


def _list_succession_notes(
    charter: Charter, successor: Charter, policy: AccessPolicy
) -> Iterator[tuple[bool, str]]:
    """Compare each key that `successor` introduces with membership.

    Yields whether membership confirms the change, and a sentence for the voters.
    """
    old_seats = {name: seat for seat, name in charter.names.items()}
    for seat in successor.member_keys:
        name = quote_untrusted(successor.names[seat])
        old_seat = old_seats.get(successor.names[seat], seat)
        if seat not in charter.electorate and policy.is_revoked(seat):
            yield False, f"the new key of {name} is revoked or retired"
        elif old_seat != seat and policy.get_current_key(old_seat) == seat:
            yield True, f"the new key of {name} is the successor of the old one"
        elif old_seat != seat:
            yield False, f"the new key of {name} is not the successor of the old one"
        recovery_key = successor.recovery_keys.get(seat)
        is_unchanged = recovery_key == charter.recovery_keys.get(seat)
        if recovery_key and not is_unchanged and recovery_key != policy.get_recovery_key(seat):
            yield False, f"the recovery key of {name} is not the one that its key has registered"
        elif not recovery_key and old_seat in charter.recovery_keys:
            yield False, f"{name} loses its recovery key"
    old_keys = {*charter.viewers, *charter.proposers}
    new_keys = {*successor.viewers, *successor.proposers}
    added_keys = new_keys - old_keys
    for key in sorted(old_keys - new_keys):
        if (current_key := policy.get_current_key(key)) in added_keys:
            yield True, f"{current_key} is the successor of {key}"
        elif added_keys:
            yield False, f"no added proposer or viewer is the successor of {key}"
