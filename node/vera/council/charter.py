"""The charter: a council's members, its other proposers, its viewers and its rules."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import gcd

from vera import limits
from vera.council.passkeys import Passkey, parse_passkey
from vera.council.tally import BFT, Rule
from vera.wire import keys
from vera.wire.canonical import Json, to_safe_integer
from vera.wire.validators import (
    compute_digest,
    has_exact_fields,
    is_digest,
    is_name,
    raise_ill_formed,
)

FORMAT = 1
KIND = "vera/charter"
AMEND = "amend"  # the name of the rule under which amendments are proposed
HUMAN_DOMAIN = "human"
ANY_PROPOSER = "*"  # in `proposers`, lets unlisted keys sign ordinary proposals
SEAT_ID_BYTES = 16

_CHARTER_FIELDS = {"v", "kind", "name", "epoch", "parent", "members", "proposers", "rules"}
_MEMBER_FIELDS = {"name", "key", "domain"}  # and optionally `passkeys` and `recovery`
_KEYLESS_MEMBER_FIELDS = {"name", "id", "domain", "passkeys"}
# No key has this form, so a keyless member's id gives no sender any authority.
_SEAT_ID_PATTERN = re.compile(r"[0-9a-f]{32}")
# A rule also has exactly one of `threshold` and `approvals`.
_RULE_FIELDS = {
    "required_domains",
    "require_domain_assent",
    "approvals_per_domain",
    "proposer_votes",
}
_FRACTION_PATTERN = re.compile(r"([1-9][0-9]{0,17})/([1-9][0-9]{0,17})")


@dataclass(slots=True)
class Charter:
    digest: str
    document: dict[str, Json]
    name: str
    epoch: int  # the number of amendments before this charter
    parent: str | None  # the digest of the charter that this one replaces
    # A member's seat is its key, or its `id` if it has no key.
    electorate: dict[str, str]  # each member's domain by seat, in the document's order
    names: dict[str, str]  # each member's name by seat
    proposers: list[str]  # keys only
    rules: dict[str, Rule]
    has_wildcard: bool = False  # whether the document's `proposers` has `ANY_PROPOSER`
    passkeys: dict[str, tuple[Passkey, ...]] = field(default_factory=dict)  # by seat; never empty
    viewers: list[str] = field(default_factory=list)
    recovery_keys: dict[str, str] = field(default_factory=dict)  # by seat

    @property
    def member_keys(self) -> list[str]:
        return [seat for seat in self.electorate if seat not in self.passkeys or keys.is_key(seat)]

    @property
    def recipients(self) -> list[str]:
        """The keys that can read a private action, apart from its proposer's."""
        return [*self.member_keys, *self.viewers]

    @property
    def listed_keys(self) -> list[str]:
        """The keys of the members and of the other proposers."""
        return [*self.member_keys, *self.proposers]

    @property
    def named_keys(self) -> list[str]:
        """The keys of the members, the viewers and the other proposers."""
        return [*self.recipients, *self.proposers]

    @property
    def amending_keys(self) -> list[str]:
        """The keys that may propose an amendment."""
        return [*self.listed_keys, *self.recovery_keys.values()]

    def find_recovered_seat(self, recovery_key: str) -> str | None:
        return next((seat for seat, key in self.recovery_keys.items() if key == recovery_key), None)

    def is_listed(self, key: str) -> bool:
        return key in self.electorate or key in self.proposers

    def can_propose(self, key: str, *, is_amendment: bool = False) -> bool:
        if self.is_listed(key):
            return True
        return key in self.recovery_keys.values() if is_amendment else self.has_wildcard

    def can_vote_with_key(self, key: str) -> bool:
        return key in self.electorate and key not in self.passkeys

    def has_human_seat(self, key: str) -> bool:
        """Return whether `key` itself can vote in the domain `human`."""
        return self.can_vote_with_key(key) and self.electorate[key].casefold() == HUMAN_DOMAIN

    def get_passkey(self, seat: str, credential_id: str) -> Passkey | None:
        seat_passkeys = self.passkeys.get(seat, ())
        return next((passkey for passkey in seat_passkeys if passkey.id == credential_id), None)

    def get_rules(self, rule_name: str) -> list[Rule]:
        """Return the rules that a proposal under `rule_name` must satisfy; none if it is unknown.

        An amendment must satisfy every rule, unless the charter has a rule named `AMEND`.
        """
        if rule_name in self.rules:
            return [self.rules[rule_name]]
        if rule_name == AMEND:
            return [self.rules[name] for name in sorted(self.rules)]
        return []

    def is_successor_of(self, parent: Charter) -> bool:
        return self.parent == parent.digest and self.epoch == parent.epoch + 1


def is_seat_id(value: Json) -> bool:
    return type(value) is str and _SEAT_ID_PATTERN.fullmatch(value) is not None


def is_seat(value: Json) -> bool:
    return keys.is_key(value) or is_seat_id(value)


def get_seat(member: dict[str, Json]) -> str:
    return str(member["key"] if "key" in member else member["id"])


def parse_charter(document: Json, digest: str | None = None) -> Charter:
    """Validate `document`, or raise `Invalid`. Pass `digest` if it has just been computed."""
    if not _is_charter_document(document):
        raise_ill_formed("the charter")
    members = document["members"]
    names = {get_seat(member): member["name"] for member in members}
    if len(set(names.values())) != len(members):
        raise_ill_formed("the charter, which repeats a key or a name,")
    viewers = document.get("viewers", [])
    if len(set(viewers).difference(names)) != len(viewers):
        raise_ill_formed("the charter, in which a viewer is repeated or is a member,")
    recovery_keys = {
        member["key"]: member["recovery"] for member in members if "recovery" in member
    }
    unshared_keys = set(recovery_keys.values()).difference(names, viewers, document["proposers"])
    if len(unshared_keys) != len(recovery_keys):
        raise_ill_formed("the charter, in which a recovery key appears twice,")
    rules = {name: _parse_rule(fields) for name, fields in document["rules"].items()}
    return Charter(
        digest=digest or compute_digest(document),
        document=document,
        name=document["name"],
        epoch=int(document["epoch"]),
        parent=document["parent"],
        electorate={get_seat(member): member["domain"] for member in members},
        names=names,
        proposers=[item for item in document["proposers"] if item != ANY_PROPOSER],
        rules=rules,
        has_wildcard=ANY_PROPOSER in document["proposers"],
        passkeys=_parse_passkeys(members),
        viewers=viewers,
        recovery_keys=recovery_keys,
    )


def build_charter(
    name: str,
    members: list[dict[str, Json]],
    proposers: list[str],
    rules: dict[str, Rule],
    parent: Charter | None = None,
    viewers: Sequence[str] = (),
) -> Charter:
    """Build a charter with sorted lists, so that their input order does not change the digest."""
    document: dict[str, Json] = {
        "v": FORMAT,
        "kind": KIND,
        "name": name,
        "epoch": parent.epoch + 1 if parent else 0,
        "parent": parent.digest if parent else None,
        "members": sorted(members, key=lambda member: member["name"]),
        "proposers": sorted(set(proposers)),
        "rules": {rule_name: _serialize_rule(rule) for rule_name, rule in rules.items()},
    }
    if viewers:
        document["viewers"] = sorted(set(viewers))
    return parse_charter(document)


def _parse_passkeys(members: list[Json]) -> dict[str, tuple[Passkey, ...]]:
    passkeys = {
        get_seat(member): tuple(map(parse_passkey, member["passkeys"]))
        for member in members
        if "passkeys" in member
    }
    all_passkeys = [passkey for seat_passkeys in passkeys.values() for passkey in seat_passkeys]
    credential_ids = {passkey.id for passkey in all_passkeys}
    public_keys = {passkey.public_key for passkey in all_passkeys}
    if not len(all_passkeys) == len(credential_ids) == len(public_keys):
        raise_ill_formed("the charter, which repeats a passkey,")
    return passkeys


def _serialize_rule(rule: Rule) -> dict[str, Json]:
    quorum_field = "approvals" if isinstance(rule.threshold, int) else "threshold"
    return {
        quorum_field: rule.threshold,
        "required_domains": sorted(set(rule.required_domains)),
        "require_domain_assent": rule.require_domain_assent,
        "approvals_per_domain": rule.approvals_per_domain,
        "proposer_votes": rule.proposer_votes,
    }


def _is_charter_document(document: Json) -> bool:
    if type(document) is not dict or document.keys() - {"viewers"} != _CHARTER_FIELDS:
        return False
    if "viewers" in document:
        viewers = document["viewers"]
        is_list = _is_nonempty_list(viewers, limits.MAX_COUNCIL_MEMBERS)
        if not is_list or not all(map(keys.is_key, viewers)):
            return False
    members = document["members"]
    proposers = document["proposers"]
    rules = document["rules"]
    return (
        to_safe_integer(document["v"]) == FORMAT
        and document["kind"] == KIND
        and is_name(document["name"])
        and _has_valid_parent(document)
        and type(members) is list
        and len(members) <= limits.MAX_COUNCIL_MEMBERS
        and all(map(_is_member, members))
        and type(proposers) is list
        and len(proposers) <= limits.MAX_COUNCIL_MEMBERS
        and all(item == ANY_PROPOSER or keys.is_key(item) for item in proposers)
        and type(rules) is dict
        and 0 < len(rules) <= limits.MAX_COUNCIL_RULES
        and all(map(is_name, rules))
    )


def _has_valid_parent(document: Json) -> bool:
    epoch = to_safe_integer(document["epoch"])
    if epoch == 0:
        return document["parent"] is None
    return epoch is not None and epoch > 0 and is_digest(document["parent"])


def _is_member(fields: Json) -> bool:
    if has_exact_fields(fields, _KEYLESS_MEMBER_FIELDS):
        has_valid_seat = is_seat_id(fields["id"])
    elif type(fields) is dict and fields.keys() - {"passkeys", "recovery"} == _MEMBER_FIELDS:
        has_valid_seat = all(
            keys.is_key(fields[name]) for name in fields.keys() & {"key", "recovery"}
        )
    else:
        return False
    if "passkeys" in fields and not _is_nonempty_list(fields["passkeys"], limits.MAX_SEAT_PASSKEYS):
        return False
    return has_valid_seat and is_name(fields["name"]) and is_name(fields["domain"])


def _is_nonempty_list(value: Json, max_length: int) -> bool:
    return type(value) is list and 0 < len(value) <= max_length


def _parse_rule(fields: Json) -> Rule:
    threshold = _parse_threshold(fields)
    required_domains = fields["required_domains"]
    minimums = fields["approvals_per_domain"]
    is_valid = (
        type(fields["require_domain_assent"]) is bool
        and type(fields["proposer_votes"]) is bool
        and type(required_domains) is list
        and all(map(is_name, required_domains))
        and len(set(required_domains)) == len(required_domains)
        and type(minimums) is dict
        and all(map(is_name, minimums))
        and all(map(_is_positive_integer, minimums.values()))
    )
    if not is_valid:
        raise_ill_formed("a rule")
    return Rule(
        threshold=threshold,
        required_domains=required_domains,
        require_domain_assent=fields["require_domain_assent"],
        approvals_per_domain=minimums,
        proposer_votes=fields["proposer_votes"],
    )


def _parse_threshold(fields: Json) -> str | int:
    """Check the field names of a rule, and return its `threshold` or its `approvals`."""
    if has_exact_fields(fields, _RULE_FIELDS | {"approvals"}):
        if not _is_positive_integer(fields["approvals"]):
            raise_ill_formed("a rule")
        return int(fields["approvals"])
    has_threshold = has_exact_fields(fields, _RULE_FIELDS | {"threshold"})
    if not has_threshold or not _is_threshold(fields["threshold"]):
        raise_ill_formed("a rule")
    return str(fields["threshold"])


def _is_positive_integer(value: Json) -> bool:
    number = to_safe_integer(value)
    return number is not None and number > 0


def _is_threshold(value: Json) -> bool:
    if value in (BFT, "1"):
        return True
    match = _FRACTION_PATTERN.fullmatch(value) if type(value) is str else None
    if match is None:
        return False
    numerator, denominator = map(int, match.groups())
    return numerator < denominator and gcd(numerator, denominator) == 1
