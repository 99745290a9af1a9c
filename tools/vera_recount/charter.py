"""Charters and their rules (spec/council.md, "Charter")."""

import re
from collections.abc import Collection, Hashable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from vera_recount.crypto import compute_digest
from vera_recount.errors import require
from vera_recount.passkey import Passkey, parse_passkey
from vera_recount.shapes import (
    KEY,
    MEMBER_ID,
    NAME,
    POSITIVE_INTEGER,
    JsonObject,
    ObjectShape,
    Shape,
    has_shape,
    require_shape,
    select_present_members,
)

MAX_KEYS_PER_LIST = 2000
MAX_PASSKEYS_PER_MEMBER = 16
MAX_RULES = 64
WILDCARD = "*"

_FRACTION = re.compile("[1-9][0-9]{0,17}/[1-9][0-9]{0,17}")


@dataclass(frozen=True)
class Rule:
    threshold: str | None
    approvals: int | None  # present if and only if `threshold` is absent
    required_domains: list[str]
    require_domain_assent: bool
    approvals_per_domain: dict[str, int]
    proposer_votes: bool


@dataclass(frozen=True)
class Charter:
    digest: str
    epoch: int
    member_domains: dict[str, str]  # by seat: a member's key or id
    member_keys: set[str]
    passkeys: dict[str, dict[str, Passkey]]  # by seat, if it has any, and then by credential id
    seats_by_recovery_key: dict[str, str]
    listed_keys: set[str]  # those of the members and the proposers
    has_wildcard: bool
    rules: dict[str, Rule]


def _is_reduced_proper_fraction(value: Any) -> bool:
    if not has_shape(value, _FRACTION):
        return False
    fraction = Fraction(value)
    return fraction < 1 and str(fraction) == value


def _is_name_mapping(value: Any, item_shape: Shape) -> bool:
    if not isinstance(value, dict):
        return False
    return has_shape(list(value), [NAME]) and has_shape(list(value.values()), [item_shape])


def _is_unique(values: Collection[Hashable]) -> bool:
    return len(set(values)) == len(values)


def _is_unique_name_list(value: Any) -> bool:
    return has_shape(value, [NAME]) and _is_unique(value)


def _is_rule_mapping(value: Any) -> bool:
    return _is_name_mapping(value, _RULE_SHAPE) and 1 <= len(value) <= MAX_RULES


_COMMON_RULE_SHAPE: ObjectShape = {
    "required_domains": _is_unique_name_list,
    "require_domain_assent": bool,
    "approvals_per_domain": lambda value: _is_name_mapping(value, POSITIVE_INTEGER),
    "proposer_votes": bool,
}
_RULE_SHAPE = (
    _COMMON_RULE_SHAPE | {"threshold": ("bft", "1", _is_reduced_proper_fraction)},
    _COMMON_RULE_SHAPE | {"approvals": POSITIVE_INTEGER},
)
_COMMON_MEMBER_SHAPE: ObjectShape = {"name": NAME, "domain": NAME}
_MEMBER_SHAPE = (
    _COMMON_MEMBER_SHAPE | {"key": KEY},
    _COMMON_MEMBER_SHAPE | {"key": KEY, "passkeys": list},
    _COMMON_MEMBER_SHAPE | {"key": KEY, "recovery": KEY},
    _COMMON_MEMBER_SHAPE | {"key": KEY, "recovery": KEY, "passkeys": list},
    _COMMON_MEMBER_SHAPE | {"id": MEMBER_ID, "passkeys": list},
)
_OPTIONAL_CHARTER_SHAPE: ObjectShape = {"viewers": [KEY]}
_CHARTER_SHAPE: ObjectShape = {
    "v": 1,
    "kind": "vera/charter",
    "name": NAME,
    "members": [_MEMBER_SHAPE],
    "proposers": [(KEY, WILDCARD)],
    "rules": _is_rule_mapping,
}


def parse_charter(document: Any, parent: Charter | None = None) -> Charter:
    """Parse the successor of `parent`, or a council's first charter if `parent` is None."""
    if parent is None:
        lineage_shape: ObjectShape = {"epoch": 0, "parent": None}
    else:
        lineage_shape = {"epoch": parent.epoch + 1, "parent": parent.digest}
    shape = _CHARTER_SHAPE | lineage_shape
    if isinstance(document, dict):
        shape |= select_present_members(document, _OPTIONAL_CHARTER_SHAPE)
    require_shape(document, "the charter", shape)
    for list_name in ("members", "proposers", "viewers"):
        length = len(document.get(list_name, []))
        require(
            length <= MAX_KEYS_PER_LIST,
            f"the charter has {length} '{list_name}'; the limit is {MAX_KEYS_PER_LIST}",
        )
    members = document["members"]
    for field_name in ("key", "id", "name", "recovery"):
        values = [member[field_name] for member in members if field_name in member]
        require(_is_unique(values), f"two members have the same '{field_name}'")
    member_keys = {member["key"] for member in members if "key" in member}
    if "viewers" in document:
        _check_viewers(document["viewers"], member_keys)
    listed_keys = {*member_keys, *document["proposers"]} - {WILDCARD}
    seats_by_recovery_key = {
        member["recovery"]: member["key"] for member in members if "recovery" in member
    }
    require(
        seats_by_recovery_key.keys().isdisjoint([*listed_keys, *document.get("viewers", [])]),
        "a member's 'recovery' is also a member's 'key', a proposer or a viewer",
    )

    return Charter(
        digest=compute_digest(document),
        epoch=document["epoch"],
        member_domains={_get_seat(member): member["domain"] for member in members},
        member_keys=member_keys,
        passkeys=_parse_passkeys(members),
        seats_by_recovery_key=seats_by_recovery_key,
        listed_keys=listed_keys,
        has_wildcard=WILDCARD in document["proposers"],
        rules={name: _parse_rule(fields) for name, fields in document["rules"].items()},
    )


def _get_seat(member: JsonObject) -> str:
    seat: str = member["key"] if "key" in member else member["id"]
    return seat


def _check_viewers(viewers: list[str], member_keys: set[str]) -> None:
    require(viewers, "the charter's 'viewers' is an empty list")
    require(_is_unique(viewers), "a key appears twice in the charter's 'viewers'")
    require(member_keys.isdisjoint(viewers), "a key in the charter's 'viewers' is a member's")


def _parse_passkeys(members: list[JsonObject]) -> dict[str, dict[str, Passkey]]:
    passkeys_by_seat = {}
    all_passkeys = []
    for member in members:
        if "passkeys" not in member:
            continue
        seat = _get_seat(member)
        passkey_count = len(member["passkeys"])
        require(
            1 <= passkey_count <= MAX_PASSKEYS_PER_MEMBER,
            f"the seat {seat} has {passkey_count} 'passkeys'; "
            f"expected 1 to {MAX_PASSKEYS_PER_MEMBER}",
        )
        passkeys = [parse_passkey(fields) for fields in member["passkeys"]]
        passkeys_by_seat[seat] = {passkey.credential_id: passkey for passkey in passkeys}
        all_passkeys += passkeys
    credential_ids = [passkey.credential_id for passkey in all_passkeys]
    require(_is_unique(credential_ids), "two passkeys have the same 'id'")
    public_keys = [passkey.public_key for passkey in all_passkeys]
    require(_is_unique(public_keys), "two passkeys have the same 'public_key'")
    return passkeys_by_seat


def _parse_rule(fields: JsonObject) -> Rule:
    return Rule(
        threshold=fields.get("threshold"),
        approvals=fields.get("approvals"),
        required_domains=fields["required_domains"],
        require_domain_assent=fields["require_domain_assent"],
        approvals_per_domain=fields["approvals_per_domain"],
        proposer_votes=fields["proposer_votes"],
    )
