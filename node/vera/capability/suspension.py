"""The records that suspend a council's guarded calls, and lift that. See `spec/gate.md`."""

from dataclasses import dataclass, field

from vera import limits
from vera.council.charter import AMEND, Charter
from vera.council.implication import list_sufficient_rules
from vera.council.records import (
    check_reason,
    generate_nonce,
    is_nonce,
    is_reason,
    parse_record_body,
)
from vera.wire.canonical import Json
from vera.wire.envelope import Draft, Envelope
from vera.wire.validators import (
    build_record_topic,
    compute_digest,
    has_exact_fields,
    is_digest,
    raise_ill_formed,
)

SUSPEND_KIND = "vera/suspend"
RESUME_KIND = "vera/resume"
# If a charter has a rule of this name, it is the one under which a proposal lifts a suspension.
RESUME_RULE = "resume"

_SUSPEND_FIELDS = {"kind", "council", "charter", "member", "nonce", "reason"}
_RESUME_FIELDS = {"kind", "council", "member", "suspensions"}


@dataclass(frozen=True)
class SuspensionRecord:
    """A member's statement. The envelope's sender signs it, or else the passkey of `assertion`."""

    statement: dict[str, Json] = field(repr=False)
    assertion: Json
    sender: str
    ts: int
    is_disowned: bool = False  # Whether `sender` is retired, and its successor rejects the record.

    @property
    def id(self) -> str:
        """The digest of the statement, so that a replay in another envelope adds nothing."""
        return compute_digest(self.statement)


def get_suspension_topic(council_id: str) -> str:
    return build_record_topic("suspension", council_id)


def get_resumption_topic(suspension_id: str) -> str:
    return build_record_topic("resumption", suspension_id)


def build_suspend_statement(
    council_id: str, charter: Charter, member: str, reason: str | None
) -> dict[str, Json]:
    check_reason(reason)
    return {
        "kind": SUSPEND_KIND,
        "council": council_id,
        "charter": charter.digest,
        "member": member,
        "nonce": generate_nonce(),
        "reason": reason or None,
    }


def build_resume_statement(council_id: str, member: str, suspension_ids: list[str]) -> Json:
    return {
        "kind": RESUME_KIND,
        "council": council_id,
        "member": member,
        "suspensions": sorted(suspension_ids)[: limits.MAX_LIFTED_SUSPENSIONS],
    }


def build_statement_draft(statement: dict[str, Json], assertion: Json = None) -> Draft:
    body = {"statement": statement, "assertion": assertion}
    return Draft("announce", get_suspension_topic(statement["council"]), body)


def parse_statement_record(envelope: Envelope, fields: Json) -> SuspensionRecord:
    body = parse_record_body(envelope, fields, {"statement", "assertion"}, "a suspension")
    statement = body["statement"]
    if not is_statement(statement) or envelope.topic != get_suspension_topic(statement["council"]):
        raise_ill_formed("a suspension")
    return SuspensionRecord(statement, body["assertion"], envelope.sender, envelope.ts)


def is_statement(value: Json) -> bool:
    if has_exact_fields(value, _SUSPEND_FIELDS) and value["kind"] == SUSPEND_KIND:
        is_valid = (
            is_digest(value["charter"]) and is_nonce(value["nonce"]) and is_reason(value["reason"])
        )
    elif has_exact_fields(value, _RESUME_FIELDS) and value["kind"] == RESUME_KIND:
        is_valid = _is_digest_list(value["suspensions"])
    else:
        return False
    return is_valid and is_digest(value["council"]) and type(value["member"]) is str


def build_resume_action(suspension_ids: list[str]) -> Json:
    return {"kind": RESUME_KIND, "suspensions": sorted(suspension_ids)}


def parse_resume_action(value: Json) -> list[str]:
    """Return the ids of the suspensions that the action value `value` would lift."""
    if not has_exact_fields(value, {"kind", "suspensions"}) or value["kind"] != RESUME_KIND:
        return []
    return list(value["suspensions"]) if _is_digest_list(value["suspensions"]) else []


def build_reference_draft(suspension_id: str, proposal_digest: str) -> Draft:
    return Draft("announce", get_resumption_topic(suspension_id), {"proposal": proposal_digest})


def parse_reference(envelope: Envelope, fields: Json) -> str:
    """Return the digest of the proposal that is claimed to lift a suspension."""
    body = parse_record_body(envelope, fields, {"proposal"}, "a reference")
    if not is_digest(body["proposal"]):
        raise_ill_formed("a reference")
    return str(body["proposal"])


def list_lifting_rule_sets(charter: Charter, proposer: str) -> list[list[str]]:
    """Return alternative sets of rules. Passed proposals under all of one set lift a suspension.

    A suspension stops the calls of every rule, so the weakest rule alone must not lift it.
    """
    if RESUME_RULE in charter.rules:
        return [[RESUME_RULE]]
    rule_names = sorted(name for name in charter.rules if name != AMEND)
    sufficient_names = list_sufficient_rules(charter, rule_names, proposer)
    return [[name] for name in sufficient_names] or [rule_names]


def _is_digest_list(value: Json) -> bool:
    return type(value) is list and all(map(is_digest, value))
