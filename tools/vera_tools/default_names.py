"""Gives a key a shared name during setup, where a name that is taken must not be an error."""

from collections.abc import Sequence

from vera import InputError, Node, Refused

_NUMBERED_NAME_COUNT = 8


def sign_available_name(admin: Node, key: str, preferred_names: Sequence[str]) -> str | None:
    """Give `key` the first available of `preferred_names`, or else the first with a number.

    Return the name, or None if `admin` cannot sign one.
    """
    numbers = range(2, 2 + _NUMBERED_NAME_COUNT)
    numbered_names = [f"{preferred_names[0]}.{number}" for number in numbers]
    admin.sync_if_joined(push=False)
    for name in (*preferred_names, *numbered_names):
        try:
            plan = admin.members.plan_rename(key, name, sync=False)
        except InputError:
            continue  # The name is invalid or taken.
        except Refused:
            return None
        admin.members.apply_change(plan)
        return name
    return None
