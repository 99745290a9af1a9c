"""Finds what could leave a council unable to amend its charter, or frozen."""

from collections import Counter
from collections.abc import Container
from dataclasses import dataclass
from functools import cache

from vera.council.charter import AMEND, Charter
from vera.council.tally import apply_rule
from vera.text.escaping import quote_untrusted
from vera.wire.canonical import Json


@dataclass(frozen=True)
class CriticalCredential:
    """A key or a passkey without which no amendment could ever pass."""

    name: str | None  # the member's, which is untrusted text; None for a key in `proposers`
    key: str | None = None
    passkey_origin: str | None = None  # set for a passkey, and `key` is then None
    is_recovery_key: bool = False

    def to_json(self) -> dict[str, Json]:
        return {"member": self.name, "key": self.key, "passkey_origin": self.passkey_origin}


class _AmendmentRules:
    """The margin by which the usable credentials satisfy the rules for an amendment."""

    def __init__(self, charter: Charter, unusable: Container[str]) -> None:
        self._charter = charter
        self._rules = [(rule, rule.domain_minimums) for rule in charter.get_rules(AMEND)]
        self.credentials = {
            seat: credentials
            for seat in charter.electorate
            if (credentials := list_voting_credentials(charter, seat, unusable))
        }
        self._domain_sizes = Counter(charter.electorate[seat] for seat in self.credentials)
        self._constrained_domains = {name for _, minimums in self._rules for name in minimums}
        # The seat for which each key proposes, which for a key in `proposers` is no member's.
        proposing_seats = {key: key for key in charter.listed_keys}
        proposing_seats |= {key: seat for seat, key in charter.recovery_keys.items()}
        self.proposers = {key: seat for key, seat in proposing_seats.items() if key not in unusable}
        self._passes_with_all = all(
            apply_rule(charter.electorate, rule, self.credentials).approved
            for rule, _ in self._rules
        )
        self._passes_without = cache(self._compute_passes_without)

    def can_pass(self, lost_credential: str | None = None, seat: str | None = None) -> bool:
        """Return whether an amendment can pass after `lost_credential` of `seat` is lost."""
        absent_seat = seat if self.credentials.get(seat or "") == [lost_credential] else None
        absent_class = self._get_class(absent_seat)
        return self._passes_with_all and any(
            self._passes_without(
                absent_class, None if proposer == absent_seat else self._get_class(proposer)
            )
            for key, proposer in self.proposers.items()
            if key != lost_credential
        )

    def _get_class(self, seat: str | None) -> str | None:
        """Return None if `seat` cannot vote. Voters of one class are interchangeable."""
        if seat is None or seat not in self.credentials:
            return None
        domain = self._charter.electorate[seat]
        return domain if domain in self._constrained_domains else ""

    def _compute_passes_without(self, absent_class: str | None, proposer_class: str | None) -> bool:
        for rule, minimums in self._rules:
            classes = [absent_class, None if rule.proposer_votes else proposer_class]
            uncounted = Counter(item for item in classes if item is not None)
            needed = rule.get_required_approvals(len(self._charter.electorate))
            if len(self.credentials) - uncounted.total() < needed:
                return False
            for domain, count in uncounted.items():
                if domain and self._domain_sizes[domain] - count < minimums.get(domain, 0):
                    return False
        return True


def can_amend(charter: Charter, unusable: Container[str] = ()) -> bool:
    """Return whether an amendment can pass without the keys and passkey ids in `unusable`."""
    return _AmendmentRules(charter, unusable).can_pass()


def find_critical_credentials(
    charter: Charter, unusable: Container[str] = ()
) -> list[CriticalCredential]:
    """Return each credential whose loss alone would make `can_amend` false."""
    rules = _AmendmentRules(charter, unusable)
    if not rules.can_pass():
        return []
    critical = []
    for seat in dict.fromkeys([*charter.electorate, *charter.proposers]):
        name = charter.names.get(seat)
        for key in (seat, charter.recovery_keys.get(seat)):
            if key in rules.proposers and not rules.can_pass(key, seat):
                critical.append(CriticalCredential(name, key, is_recovery_key=key != seat))
        for passkey in charter.passkeys.get(seat, ()):
            if not rules.can_pass(passkey.id, seat):
                critical.append(CriticalCredential(name, passkey_origin=passkey.origin))
    return critical


def has_disjoint_quorums(charter: Charter) -> bool:
    """Return whether two disjoint sets of members can each pass an amendment."""
    member_count = len(charter.electorate)
    minimums: Counter[str] = Counter()
    needed = 0
    for rule in charter.get_rules(AMEND):
        minimums |= Counter(rule.domain_minimums)
        needed = max(needed, rule.get_required_approvals(member_count))
    domain_sizes = Counter(charter.electorate.values())
    return 2 * needed <= member_count and minimums + minimums <= domain_sizes


def list_lockout_warnings(charter: Charter, unusable: Container[str] = ()) -> list[str]:
    """Describe how the charter could leave members or the council unable to act."""
    warnings = [_describe_credential(item) for item in find_critical_credentials(charter, unusable)]
    if not can_amend(charter, unusable):
        warnings.append("no amendment can pass with the keys that are still in use")
    elif has_disjoint_quorums(charter):
        warnings.append(
            "two groups with no member in common can each pass an amendment, and conflicting "
            "amendments freeze the council. Add a rule `amend` that takes a majority"
        )
    for seat in charter.passkeys:
        if seat not in charter.recipients and not charter.viewers:
            warnings.append(
                f"{quote_untrusted(charter.names[seat])} has no key and the charter has no viewer, "
                "so only another member's node can show them a private action"
            )
    return warnings


def list_voting_credentials(charter: Charter, seat: str, unusable: Container[str]) -> list[str]:
    credentials = [passkey.id for passkey in charter.passkeys.get(seat, ())] or [seat]
    if seat in charter.recovery_keys:
        credentials.append(charter.recovery_keys[seat])
    return [credential for credential in credentials if credential not in unusable]


def _describe_credential(credential: CriticalCredential) -> str:
    if credential.name is None:
        return (
            f"no amendment passes unless {credential.key} proposes it: if that key is lost, the "
            "council can never be amended. List a second proposer"
        )
    name = quote_untrusted(credential.name)
    if credential.is_recovery_key:
        return (
            f"no amendment passes without the recovery key of {name}, {credential.key}: if its "
            "code is lost before the seat's key is replaced, the council can never be amended"
        )
    if credential.passkey_origin:
        return (
            f"{name} votes with one passkey, at {credential.passkey_origin}, and no amendment "
            "passes without that vote: if the passkey or that address is lost, the council "
            "can never be amended. Enroll a second passkey, on another device"
        )
    return (
        f"no amendment passes without the key of {name}, {credential.key}: if it is lost, the "
        "council can never be amended. Record a recovery key for that seat, or add a rule `amend` "
        "that passes without it"
    )
