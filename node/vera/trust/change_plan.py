"""Computes the effect of a grant, a revocation, an invite or a name before it is signed."""

from collections.abc import Collection
from dataclasses import dataclass

from vera import limits
from vera.errors import InputError, Refused
from vera.remedies import Remedy
from vera.trust.levels import Level
from vera.trust.permits import Permit, PermitType
from vera.trust.resolution import PermitLedger, ResolvedTrust, resolve_trust
from vera.trust.shared_names import select_assignments
lazy from vera.trust.name_conflicts import NameChecker

# Another admin's `seq` is adopted only below this, so that it cannot exhaust the issuer's.
_MAX_ADOPTED_SEQ = 2**40


@dataclass(frozen=True)
class ChangePlan:
    """The permits to sign for one change, and the resolved trust without and with them."""

    subject: str
    permits: list[Permit]
    before: ResolvedTrust
    after: ResolvedTrust
    # The keys that `permits` revokes again, because the change invalidates their revocations.
    reissued_revocations: list[str]

    @property
    def demoted_keys(self) -> list[str]:
        """The keys other than `subject` that lose their grant or get a lower level."""
        demoted_keys = []
        for key, old_grant in self.before.effective_grants.items():
            if key == self.subject:
                continue
            new_grant = self.after.effective_grants.get(key)
            if new_grant is None or new_grant.level < old_grant.level:
                demoted_keys.append(key)
        return demoted_keys


class ChangePlanner:
    """Plans changes for `issuer` to sign. Raises `Refused` if `issuer` is not an admin."""

    def __init__(
        self, ledger: PermitLedger, roots: Collection[str], issuer: str, now_ms: int
    ) -> None:
        self._ledger = ledger
        self._roots = roots
        self._issuer = issuer
        self._now_ms = now_ms
        self._current_trust = resolve_trust(ledger, roots, now_ms)
        issued_permits = ledger.get_permits_by_issuer(issuer)
        self._next_seq = max((permit.seq for permit in issued_permits), default=0) + 1
        if self._current_trust.get_level(issuer) is not Level.ADMIN:
            raise Refused(
                f"only an admin can sign permits, and {issuer} is not one",
                Remedy.LIST_ADMINS,
                kind="not_an_admin",
            )

    @property
    def root(self) -> str:
        """The root at the start of the issuer's chain of grants."""
        key = self._issuer
        while parent_key := self._current_trust.effective_grants[key].issuer:
            key = parent_key
        return key

    def plan_grant(
        self, key: str, level: Level, not_after: int | None, name: str | None = None
    ) -> ChangePlan:
        if key == self._issuer:
            raise InputError("a key cannot grant itself a level", kind="self_grant")
        if level is Level.ADMIN and not_after is not None:
            raise InputError(
                "a grant of the admin level cannot expire, "
                "because that would invalidate the admin's revocations"
            )
        if key in self._current_trust.revoked:
            raise Refused(
                f"{key} was revoked, and revocation is permanent", "use a new key", kind="revoked"
            )
        permit = Permit(PermitType.GRANT, self._issuer, self._next_seq, key, level, not_after)
        name_permits = [] if name is None else self._build_name_permits(key, name)
        plan = self._build_plan(key, [*name_permits, permit])
        effective_grant = plan.after.effective_grants[key]
        if effective_grant.level != level:
            cause = "being a root"
            if effective_grant.issuer:
                cause = f"the grant by {effective_grant.issuer}"
            raise Refused(
                f"that would change nothing: {cause} makes {key} {plan.after.get_level(key)!s}",
                "the issuer closest to a root takes precedence, and then the lowest level",
                kind="no_effect",
            )
        return plan

    def plan_rename(self, key: str, name: str | None) -> ChangePlan:
        """A `name` of None removes the shared name of `key`."""
        assignment = select_assignments(self._ledger, self._current_trust).get(key)
        current_name = assignment.name if assignment else ""
        if name == (current_name or None):
            state = f"is named {name} already" if name else "has no shared name"
            raise Refused(f"that would change nothing: {key} {state}", kind="no_effect")
        return self._build_plan(key, self._build_name_permits(key, name))

    def plan_revoke(self, key: str) -> ChangePlan:
        if key in self._current_trust.revoked:
            raise Refused(f"{key} is revoked already", kind="already_revoked")
        # Also revoke the single-use invites that `key` redeemed, so that no relay can redeem them
        # again. A multi-use invite stays in force for its other keys.
        targets = [key, *self._list_redeemed_invite_keys(key)]
        plan = self._build_plan(key, [self._build_revocation(target) for target in targets])
        if key not in plan.after.revoked:
            raise Refused(
                f"cannot revoke {key}: it is an admin at least as close to a root as this key",
                Remedy.ASK_HIGHER_ADMIN,
                kind="no_effect",
            )
        return plan

    def plan_invite(
        self,
        invite_key: str,
        level: Level,
        not_after: int,
        relay_key: str,
        name: str | None = None,
        uses: int | None = None,
        key_lifetime_ms: int = 0,
    ) -> ChangePlan:
        """With `uses`, it admits that many numbered keys, each for `key_lifetime_ms`."""
        if level is Level.ADMIN:
            raise InputError("an invite cannot make an admin", Remedy.INVITE_THEN_GRANT)
        permit = Permit(
            PermitType.INVITE, self._issuer, self._next_seq, invite_key, level, not_after, relay_key
        )
        if uses is not None:
            if not 1 <= uses <= limits.MAX_INVITE_USES:
                raise InputError(f"`uses` must be from 1 to {limits.MAX_INVITE_USES:,}, not {uses}")
            if key_lifetime_ms < 1:
                raise InputError(f"`key_lifetime_ms` must be positive, not {key_lifetime_ms}")
            permit = permit._replace(uses=uses, key_lifetime_ms=key_lifetime_ms)
        if name is not None:
            checker = NameChecker(self._ledger, self._current_trust, self._now_ms)
            name_offset = checker.get_next_offset(name) if uses else 0
            permit = permit._replace(name=name, name_offset=name_offset)
            checker.check_invite(permit)
        return self._build_plan(invite_key, [permit])

    def _build_name_permits(self, key: str, name: str | None) -> list[Permit]:
        """Return the permit that gives `key` the `name`, or none if a higher admin's already does.

        This may advance the next `seq`, which must exceed that of the name that it replaces.
        """
        if name is not None:
            NameChecker(self._ledger, self._current_trust, self._now_ms).check_name(name, key)
        own_rank = self._current_trust.effective_grants[self._issuer].rank
        assignment = select_assignments(self._ledger, self._current_trust).get(key)
        if assignment and assignment.issuer_rank <= own_rank:
            required_seq = 1 - assignment.negated_seq
            if assignment.issuer_rank == own_rank and required_seq <= _MAX_ADOPTED_SEQ:
                self._next_seq = max(self._next_seq, required_seq)
            elif assignment.name == name:
                return []
            else:
                raise Refused(
                    f"cannot rename {key}: another admin's name for it takes precedence",
                    Remedy.ASK_HIGHER_ADMIN,
                    kind="no_effect",
                )
        return [Permit(PermitType.NAME, self._issuer, self._next_seq, key, name=name or "")]

    def _list_redeemed_invite_keys(self, member_key: str) -> list[str]:
        invite_keys = set()
        for admin_key in self._current_trust.list_admins():
            for permit in self._ledger.get_permits_by_issuer(admin_key):
                is_single_use = permit.type == PermitType.INVITE and not permit.uses
                if is_single_use and member_key in self._ledger.get_redeemers(permit):
                    invite_keys.add(permit.subject)
        return sorted(invite_keys)

    def _build_revocation(self, key: str) -> Permit:
        return Permit(PermitType.REVOKE, self._issuer, self._next_seq, key)

    def _build_plan(self, subject: str, requested_permits: list[Permit]) -> ChangePlan:
        """Add revocations to `requested_permits` until every revoked key stays revoked."""
        reissued_keys: list[str] = []
        while True:
            # Reissued revocations come first, so that no reader sees the demotion without them.
            unnumbered_permits = [*map(self._build_revocation, reissued_keys), *requested_permits]
            permits = [
                permit._replace(seq=seq)
                for seq, permit in enumerate(unnumbered_permits, start=self._next_seq)
            ]
            new_ledger = PermitLedger([*self._ledger, *permits])
            new_trust = resolve_trust(new_ledger, self._roots, self._now_ms)
            unrevoked_keys = self._current_trust.revoked.keys() - new_trust.revoked.keys()
            unrevoked_keys.difference_update(reissued_keys)
            if not unrevoked_keys:
                return ChangePlan(subject, permits, self._current_trust, new_trust, reissued_keys)
            reissued_keys += sorted(unrevoked_keys)
