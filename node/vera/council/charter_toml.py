"""Reads and writes a charter's TOML file. Reading refuses a rule that could never pass."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction

from vera import limits
from vera.council.charter import AMEND, ANY_PROPOSER, Charter, build_charter, get_seat, is_seat_id
from vera.council.passkeys import parse_passkey
from vera.council.tally import BFT, Rule, apply_rule
from vera.errors import InputError, Invalid
from vera.text.escaping import escape_invisible, quote_untrusted
from vera.text.formatting import format_count
from vera.wire import keys
from vera.wire.canonical import Json
from vera.wire.config_reader import ConfigValue

_RATIO_PATTERN = re.compile(r"[0-9]{1,9}/[0-9]{1,9}|[0-9]?\.[0-9]{1,17}|[0-9]")
_RULE_DEFAULTS = {"required_domains": [], "approvals_per_domain": {}, "proposer_votes": True}

# Returns the full key for a key or a name, or raises `InputError`.
type KeyFinder = Callable[[str], str]


def read_charter_toml(
    config: ConfigValue, find_key: KeyFinder, parent: Charter | None = None
) -> Charter:
    fields = config.read_table("name", "members", "rules", proposers=[], viewers=[])
    members = _read_members(fields["members"], find_key)
    proposer_values = fields["proposers"].read_items(limits.MAX_COUNCIL_MEMBERS, "keys")
    proposers = [_read_proposer(item, find_key) for item in proposer_values]

    electorate = {get_seat(member): member["domain"] for member in members}
    viewers = _read_viewers(fields["viewers"], find_key, electorate)
    listed_keys = [*(member["key"] for member in members if "key" in member), *proposers]
    if set(listed_keys) <= {ANY_PROPOSER}:
        fields["members"].raise_invalid(
            "no member has a `key`, so nobody could ever propose an amendment",
            "give a member a key beside its passkeys, or list a key under `proposers`",
        )
    _check_recovery_keys(fields["members"], members, {*listed_keys, *viewers})
    domain_sizes = Counter(electorate.values())
    rules = {}
    rule_values = _read_bounded_entries(fields["rules"], limits.MAX_COUNCIL_RULES)
    for name, rule_value in rule_values.items():
        rule = _read_rule(rule_value, domain_sizes)
        rules[read_name(rule_value, name)] = rule
        if not can_pass_with_some_proposer([rule], electorate, listed_keys):
            rule_value.raise_invalid(
                "without the proposer's vote this rule could never pass",
                "lower the threshold, add members, or list a key under `proposers`",
            )
    charter = build_charter(read_name(fields["name"]), members, proposers, rules, parent, viewers)
    can_amend = can_pass_with_some_proposer(
        charter.get_rules(AMEND), electorate, charter.listed_keys
    )
    if charter.has_wildcard and not can_amend:
        fields["rules"].raise_invalid(
            "no amendment could ever pass, because only a listed key may propose one "
            "and its own vote would not count",
            "add a rule named `amend` in which the proposer votes, or list a key under `proposers`",
        )
    return charter


def parse_ratio(text: str) -> Fraction | None:
    """Parse a decimal or a fraction from 0 to 1 without rounding. Return None for other text."""
    text = text.replace(" ", "")
    if not _RATIO_PATTERN.fullmatch(text):
        return None
    try:
        ratio = Fraction(text)
    except ZeroDivisionError:
        return None
    return ratio if ratio <= 1 else None


def read_threshold(config_value: ConfigValue) -> str:
    text = str(config_value.value)
    if text.strip().lower() == BFT:
        return BFT
    ratio = parse_ratio(text)
    if not ratio:
        config_value.raise_invalid(
            f"{quote_untrusted(text)} is not a share of the members, above 0 and up to 1",
            'write a fraction such as "2/3", or "1" for all, or "bft"; '
            "for a count, write `approvals` instead",
        )
    return str(ratio)


def read_name(config_value: ConfigValue, table_key: str | None = None) -> str:
    """Validate the text of `config_value` as a name, or `table_key` at that location if given."""
    if table_key is None:
        name = config_value.read_text()
    else:
        name = ConfigValue(table_key, config_value.source, config_value.path).read_text()
    max_chars = limits.MAX_CHARTER_NAME_CHARS
    if len(name) > max_chars or escape_invisible(name.strip()) != name:
        config_value.raise_invalid(
            f"{quote_untrusted(name)} cannot be a name",
            f"use up to {max_chars} visible characters, and no space at either end",
        )
    return name


def format_charter_toml(charter: Charter) -> Iterator[str]:
    """Yield the lines of a file that `read_charter_toml` reads as the same members and rules."""
    yield f"name = {_format_toml_value(charter.name)}"
    yield f"proposers = {_format_toml_value(charter.document['proposers'])}"
    if charter.viewers:
        yield f"viewers = {_format_toml_value(charter.viewers)}"
    yield "\n[members]"
    for member in charter.document["members"]:
        fields = {
            name: member[name] for name in ("key", "id", "domain", "recovery") if name in member
        }
        if seat_passkeys := charter.passkeys.get(get_seat(member)):
            fields["passkeys"] = [passkey.to_json() for passkey in seat_passkeys]
        yield from _format_toml_entry(member["name"], fields).split("\n")
    for name, rule_fields in charter.document["rules"].items():
        yield f"\n[rules.{_format_toml_value(name)}]"
        for field_name in ("threshold", "approvals", *_RULE_DEFAULTS):
            if field_name in rule_fields:
                yield f"{field_name} = {_format_toml_value(rule_fields[field_name])}"


def can_pass_with_some_proposer(
    rules: list[Rule], electorate: Mapping[str, str], proposers: list[str]
) -> bool:
    # Members of one domain are interchangeable, so one candidate for each domain is enough.
    # Proposers who are not members share the domain None.
    candidates = {electorate.get(key): key for key in proposers}
    return any(
        all(apply_rule(electorate, rule, electorate, proposer).approved for rule in rules)
        for proposer in candidates.values()
    )


def _read_bounded_entries(config_value: ConfigValue, max_count: int) -> dict[str, ConfigValue]:
    entries = config_value.read_entries()
    if not 0 < len(entries) <= max_count:
        config_value.raise_invalid(
            f"it has {len(entries):,} entries, and must have from 1 to {max_count:,}"
        )
    return entries


def _read_members(config_value: ConfigValue, find_key: KeyFinder) -> list[dict[str, Json]]:
    members = []
    names_by_credential: dict[str, str] = {}
    names_by_key: dict[str, str] = {}
    domains_by_casefold: dict[str, str] = {}
    for name, entry in _read_bounded_entries(config_value, limits.MAX_COUNCIL_MEMBERS).items():
        fields = entry.read_table("domain", key=None, id=None, passkeys=[], recovery=None)
        passkeys = _read_passkeys(fields["passkeys"], name, names_by_credential)
        seat_field = "key" if fields["id"].value is None else "id"
        key = _read_seat(entry, fields, find_key)
        domain = read_name(fields["domain"])
        first_name = names_by_key.setdefault(key, name)
        if first_name != name:
            fields[seat_field].raise_invalid(
                f"{quote_untrusted(first_name)} has the same {seat_field}, and a key counts once",
                f"list each {seat_field} once",
            )
        first_domain = domains_by_casefold.setdefault(domain.casefold(), domain)
        if first_domain != domain:
            fields["domain"].raise_invalid(
                f"it differs from {quote_untrusted(first_domain)} only by case"
            )
        member: dict[str, Json] = {
            "name": read_name(entry, name),
            seat_field: key,
            "domain": domain,
        }
        if passkeys:
            member["passkeys"] = passkeys
        if fields["recovery"].value is not None:
            if seat_field == "id":
                fields["recovery"].raise_invalid(
                    "a member with no `key` cannot have a recovery key", "enroll a second passkey"
                )
            member["recovery"] = _read_recovery_key(fields["recovery"])
        members.append(member)
    return members


def _read_recovery_key(config_value: ConfigValue) -> str:
    # The message omits the value, which may be the secret code.
    if not keys.is_key(config_value.value):
        config_value.raise_invalid(
            "the value must be a full public key, and never the recovery code",
            "remove `recovery`; the key that its member has registered is then recorded",
        )
    return str(config_value.value)


def _check_recovery_keys(
    config_value: ConfigValue, members: list[dict[str, Json]], used_keys: set[str]
) -> None:
    entries = config_value.read_entries()
    for member in members:
        if "recovery" not in member:
            continue
        if member["recovery"] in used_keys:
            entries[member["name"]].read_entries()["recovery"].raise_invalid(
                "this key appears elsewhere in the charter",
                "a recovery key serves one seat, and is no member's, proposer's or viewer's key",
            )
        used_keys.add(member["recovery"])


def _read_seat(entry: ConfigValue, fields: dict[str, ConfigValue], find_key: KeyFinder) -> str:
    seat_id = fields["id"].value
    if seat_id is None:
        if fields["key"].value is None:
            hint = "a member with only passkeys has an `id` instead: 32 random hex digits"
            entry.raise_invalid("`key` is missing", hint if fields["passkeys"].value else None)
        return _read_key(fields["key"], find_key)
    if fields["key"].value is not None:
        entry.raise_invalid("a member must not have both `key` and `id`", "remove `id`")
    if not is_seat_id(seat_id):
        fields["id"].raise_invalid("the value must be 32 lower-case hex digits")
    if not fields["passkeys"].value:
        entry.raise_invalid(
            "a member with no `key` and no `passkeys` could never vote", "remove the member"
        )
    return str(seat_id)


def _read_passkeys(
    config_value: ConfigValue, member_name: str, names_by_credential: dict[str, str]
) -> list[Json]:
    """Read a member's passkeys, and add their ids and public keys to `names_by_credential`."""
    passkeys: list[Json] = []
    for item in config_value.read_items(limits.MAX_SEAT_PASSKEYS, "passkeys"):
        item.read_table("id", "algorithm", "public_key", "rp_id", "origin")
        try:
            passkey = parse_passkey(item.value)
        except Invalid as error:
            item.raise_invalid(error.message, "copy the entry unchanged from the current charter")
        for value in (passkey.id, passkey.public_key):
            if value in names_by_credential:
                owner = quote_untrusted(names_by_credential[value])
                item.raise_invalid(f"{owner} already has this passkey", "list each passkey once")
        names_by_credential |= dict.fromkeys((passkey.id, passkey.public_key), member_name)
        passkeys.append(passkey.to_json())
    return passkeys


def _read_viewers(
    config_value: ConfigValue, find_key: KeyFinder, electorate: Mapping[str, str]
) -> list[str]:
    viewers = []
    for item in config_value.read_items(limits.MAX_COUNCIL_MEMBERS, "keys"):
        key = _read_key(item, find_key)
        if key in electorate:
            item.raise_invalid("this key is a member's, and a member cannot also be a viewer")
        viewers.append(key)
    return viewers


def _read_proposer(config_value: ConfigValue, find_key: KeyFinder) -> str:
    if config_value.value == ANY_PROPOSER:
        return ANY_PROPOSER
    return _read_key(config_value, find_key)


def _read_key(config_value: ConfigValue, find_key: KeyFinder) -> str:
    text = config_value.read_text()
    try:
        return find_key(text)
    except InputError as error:
        config_value.raise_invalid(error.message, error.hint)


def _read_rule(config_value: ConfigValue, domain_sizes: Counter[str]) -> Rule:
    fields = config_value.read_table(threshold=None, approvals=None, **_RULE_DEFAULTS)
    domain_values = fields["required_domains"].read_items()
    required_domains = sorted({item.read_choice(domain_sizes) for item in domain_values})
    if len(required_domains) == 1:
        fields["required_domains"].raise_invalid(
            "domain assent requires two or more domains, so this rule could never pass",
            f"add one; or instead write approvals_per_domain = {{ {required_domains[0]} = 1 }}",
        )
    minimums = _read_minimums(fields["approvals_per_domain"], required_domains, domain_sizes)
    return Rule(
        threshold=_read_quorum(config_value, fields, domain_sizes.total()),
        required_domains=required_domains,
        require_domain_assent=bool(required_domains),
        approvals_per_domain=minimums,
        proposer_votes=fields["proposer_votes"].read_boolean(),
    )


def _read_quorum(
    rule_value: ConfigValue, fields: dict[str, ConfigValue], member_count: int
) -> str | int:
    """Read whichever of `threshold` and `approvals` is in the rule's `fields`."""
    has_threshold = fields["threshold"].value is not None
    if has_threshold == (fields["approvals"].value is not None):
        rule_value.raise_invalid(
            "a rule must have exactly one of `threshold` and `approvals`",
            'write a share of the members, such as threshold = "2/3", or a count: approvals = 2',
        )
    if has_threshold:
        return read_threshold(fields["threshold"])
    approval_count = fields["approvals"].read_integer(1)
    if approval_count > member_count:
        fields["approvals"].raise_invalid(
            f"the council has only {format_count(member_count, 'member')}, "
            "so this rule could never pass"
        )
    return approval_count


def _read_minimums(
    config_value: ConfigValue, required_domains: list[str], domain_sizes: Counter[str]
) -> dict[str, int]:
    """Read `approvals_per_domain`: a table, or one number for each of `required_domains`."""
    if isinstance(config_value.value, dict):
        entries = config_value.read_entries()
    elif required_domains:
        entries = dict.fromkeys(required_domains, config_value)
    else:
        config_value.raise_invalid(
            "a number applies to each of `required_domains`, and there are none"
        )
    minimums = {}
    for domain, entry in entries.items():
        minimums[domain] = entry.read_integer(1)
        config_value.make_child(domain, domain).read_choice(domain_sizes)
        if minimums[domain] > domain_sizes[domain]:
            entry.raise_invalid(
                f"the domain {quote_untrusted(domain)} has only {domain_sizes[domain]} members, "
                "so this rule could never pass"
            )
    return minimums


def _format_toml_entry(name: str, value: Json) -> str:
    return f"{_format_toml_value(name)} = {_format_toml_value(value)}"


def _format_toml_value(value: Json) -> str:
    # A TOML library would leave invisible characters in a peer's names unescaped.
    if isinstance(value, dict):
        entries = [_format_toml_entry(name, item) for name, item in value.items()]
        return "{ " + ", ".join(entries) + " }"
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return "[\n" + "".join(f"  {_format_toml_value(item)},\n" for item in value) + "]"
    return escape_invisible(json.dumps(value, ensure_ascii=False))
