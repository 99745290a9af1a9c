"""Builds the successor of a charter for each common amendment."""

import os
from collections import Counter
from collections.abc import Callable, Container

from vera import limits
from vera.council.charter import (
    AMEND,
    ANY_PROPOSER,
    SEAT_ID_BYTES,
    Charter,
    get_seat,
    parse_charter,
)
from vera.council.charter_toml import can_pass_with_some_proposer
from vera.council.passkeys import Passkey
from vera.errors import InputError
from vera.text.escaping import quote_untrusted
from vera.wire.canonical import Json


def add_passkey(charter: Charter, passkey: Passkey, name: str, domain: str) -> Charter:
    """Add `passkey` to the member `name`, or else to a new member in `domain` who has no key."""
    for seat, seat_passkeys in charter.passkeys.items():
        if any(
            passkey.id == item.id or passkey.public_key == item.public_key for item in seat_passkeys
        ):
            raise InputError(
                f"the member {quote_untrusted(charter.names[seat])} already has this passkey",
                kind="passkey_listed",
            )
    members = {member["name"]: member for member in charter.document["members"]}
    new_member = {"name": name, "id": os.urandom(SEAT_ID_BYTES).hex(), "domain": domain}
    member = members.get(name, new_member)
    entries = [*member.get("passkeys", []), passkey.to_json()]
    if len(entries) > limits.MAX_SEAT_PASSKEYS:
        raise InputError(
            f"the member {quote_untrusted(name)} has {limits.MAX_SEAT_PASSKEYS} passkeys, "
            "which is the limit"
        )
    members[name] = member | {"passkeys": entries}
    return _build_successor(charter, members=[members[item] for item in sorted(members)])


def add_viewer(charter: Charter, key: str) -> Charter:
    if key in (*charter.recipients, *charter.recovery_keys.values()):
        raise InputError(f"{key} is already a member or a viewer", kind="viewer_listed")
    return _build_successor(charter, viewers=sorted([*charter.viewers, key]))


def add_member(charter: Charter, name: str, key: str, domain: str) -> Charter:
    if name in charter.names.values():
        message = f"the charter already has a member named {quote_untrusted(name)}"
        raise InputError(message, kind="member_listed")
    if key in charter.electorate or key in charter.recovery_keys.values():
        raise InputError(f"{key} already has a seat, or is a recovery key", kind="member_listed")
    if len(charter.electorate) >= limits.MAX_COUNCIL_MEMBERS:
        raise InputError(f"a council can have at most {limits.MAX_COUNCIL_MEMBERS:,} members")
    for other_domain in charter.electorate.values():
        if other_domain != domain and other_domain.casefold() == domain.casefold():
            raise InputError(
                f"the domain differs from {quote_untrusted(other_domain)} only by case"
            )
    members = [*charter.document["members"], {"name": name, "key": key, "domain": domain}]
    return _build_successor(
        charter,
        members=sorted(members, key=lambda member: member["name"]),
        viewers=[viewer for viewer in charter.viewers if viewer != key],
    )


def remove_seat(charter: Charter, seat: str) -> Charter:
    """Remove the member, viewer or proposer `seat`, unless a rule could then never pass."""
    successor = _build_successor(
        charter,
        members=[member for member in charter.document["members"] if get_seat(member) != seat],
        proposers=[item for item in charter.document["proposers"] if item != seat],
        viewers=[viewer for viewer in charter.viewers if viewer != seat],
    )
    for name in dict.fromkeys([*successor.rules, AMEND]):
        proposers = successor.listed_keys
        if successor.has_wildcard and name != AMEND:
            proposers.append(ANY_PROPOSER)
        if not can_pass_with_some_proposer(
            successor.get_rules(name), successor.electorate, proposers
        ):
            subject = "an amendment" if name == AMEND else f"the rule {quote_untrusted(name)}"
            raise InputError(
                f"after this removal, {subject} could never pass",
                "first add a member, or amend the rule",
                kind="cannot_pass",
            )
    return successor


def replace_keys(
    charter: Charter,
    old_keys: Container[str],
    new_key: str,
    *,
    keep_passkeys: bool = True,
    keep_recovery_key: bool = True,
) -> Charter:
    """Put `new_key` in place of each of `old_keys`, as a member, a proposer and a viewer."""

    def replace_items(items: list[str]) -> set[str]:
        return {new_key if item in old_keys else item for item in items}

    members = []
    for member in map(dict, charter.document["members"]):
        if "key" in member and member["key"] in old_keys:
            member["key"] = new_key
            if not keep_passkeys:
                member.pop("passkeys", None)
            if not keep_recovery_key:
                member.pop("recovery", None)
        members.append(member)
    seats = [get_seat(member) for member in members]
    if seats.count(new_key) > 1 or new_key in charter.recovery_keys.values():
        message = f"{new_key} would hold two seats, or is a recovery key"
        raise InputError(message, kind="member_listed")
    return _build_successor(
        charter,
        members=members,
        proposers=sorted(replace_items(charter.document["proposers"])),
        viewers=sorted(replace_items(charter.viewers).difference(seats)),
    )


def record_recovery_keys(
    charter: Charter, get_recovery_key: Callable[[str], str | None], parent: Charter | None
) -> Charter:
    """Give each member the recovery key that it has registered, in the same epoch.

    A registered key replaces one that `charter` inherits from `parent`, and never one that its
    author chose. It is left out if two members claim it, or if the charter already has it.
    """
    inherited_keys = {None, *(parent.recovery_keys.values() if parent else ())}
    claims = {
        seat: recovery_key
        for seat in charter.member_keys
        if charter.recovery_keys.get(seat) in inherited_keys
        and (recovery_key := get_recovery_key(seat))
    }
    uses = Counter([*claims.values(), *charter.amending_keys, *charter.viewers])
    additions = {seat: {"recovery": key} for seat, key in claims.items() if uses[key] == 1}
    if not additions:
        return charter
    members = [item | additions.get(get_seat(item), {}) for item in charter.document["members"]]
    return parse_charter(charter.document | {"members": members})


def has_changes(charter: Charter, successor: Charter) -> bool:
    return successor.digest != _build_successor(charter).digest


def _build_successor(charter: Charter, **changes: Json) -> Charter:
    document = charter.document | {"epoch": charter.epoch + 1, "parent": charter.digest} | changes
    if document.get("viewers") == []:
        del document["viewers"]
    return parse_charter(document)
