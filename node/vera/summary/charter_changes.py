"""Lists the clauses that an amendment adds to a charter, and those that it removes."""

import json
from collections.abc import Iterator
from typing import NamedTuple

from vera.council.charter import Charter
from vera.council.lockout import list_lockout_warnings
from vera.summary.model import encode_json
from vera.wire.keys import abbreviate_key, is_key


class _Clause(NamedTuple):
    topic: str  # What it is about, such as `rule "deploy"`. Empty if other clauses imply it.
    text: str


class CharterChanges(NamedTuple):
    headline: str
    diff: str  # Each removed clause after "- ", and then each added clause after "+ ".


def compare_charters(old_charter: Charter, new_charter: Charter) -> CharterChanges:
    old_clauses = list(_list_clauses(old_charter))
    new_clauses = list(_list_clauses(new_charter))
    unchanged_clauses = set(old_clauses).intersection(new_clauses)
    removed = [clause for clause in old_clauses if clause not in unchanged_clauses]
    added = [clause for clause in new_clauses if clause not in unchanged_clauses]
    lines = [f"- {clause.text}" for clause in removed] + [f"+ {clause.text}" for clause in added]
    old_warnings = list_lockout_warnings(old_charter)
    new_warnings = list_lockout_warnings(new_charter)
    lines += [f"+ warning: {warning}" for warning in new_warnings if warning not in old_warnings]
    old_topics = {clause.topic for clause in old_clauses}
    new_topics = {clause.topic for clause in new_clauses}
    phrases = []
    for topic in dict.fromkeys(clause.topic for clause in removed + added if clause.topic):
        if topic not in old_topics:
            phrases.append(f"add {topic}")
        elif topic in new_topics:
            phrases.append(f"change {topic}")
        else:
            phrases.append(f"remove {topic}")
    return CharterChanges("; ".join(phrases) or "change nothing", "\n".join(lines))


def _list_clauses(charter: Charter) -> Iterator[_Clause]:
    # Names are quoted, so that none can imitate another clause.
    yield _Clause("the name", f"name {encode_json(charter.name)}")
    for key, domain in charter.electorate.items():
        member_name = encode_json(charter.names[key])
        member = f"member {member_name}"
        seat_label = "key" if is_key(key) else "no key, id"
        yield _Clause(member, f"{member} in {encode_json(domain)}, {seat_label} {key}")
        if key in charter.recovery_keys:
            topic = f"recovery key of {member_name}"
            yield _Clause(topic, f"{topic}, {charter.recovery_keys[key]}: votes on amendments")
        if key in charter.passkeys:
            yield _Clause("", f"{member} votes only with a passkey")
        for passkey in charter.passkeys.get(key, ()):
            yield _Clause(
                f"passkeys of {member_name}",
                f"passkey of {member_name} at {passkey.origin}, RP ID {passkey.rp_id}, "
                f"fingerprint {passkey.fingerprint}",
            )
    for key in charter.viewers:
        yield _Clause(f"viewer {abbreviate_key(key)}", f"viewer {key}: reads private actions")
    for key in charter.proposers:
        yield _Clause(f"proposer {abbreviate_key(key)}", f"proposer {key}")
    if charter.has_wildcard:
        yield _Clause("proposer *", "proposer *: any admitted key")
    for name, rule_fields in charter.document["rules"].items():
        rule = f"rule {encode_json(name)}"
        rule_json = json.dumps(rule_fields, sort_keys=True, ensure_ascii=False)
        yield _Clause(rule, f"{rule}: {rule_json}")
