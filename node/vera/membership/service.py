"""Grants, revocations, invites and names. A change is planned first, for a preview."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from vera import limits
from vera.directory.node_directory import NodeDirectory
from vera.errors import InputError, Refused
from vera.membership.trust_bundles import TrustBundles
from vera.remedies import Remedy
from vera.sync.results import Posted
from vera.sync.service import SyncService
from vera.system import files
from vera.system.clock import get_time_ms
from vera.text.escaping import quote_untrusted
from vera.trust import permits
from vera.trust.access_policy import AccessPolicy
from vera.trust.change_plan import ChangePlan, ChangePlanner
from vera.trust.effective_access import AccessChange
from vera.trust.invite_link import InviteLink
from vera.trust.levels import Level
from vera.trust.permits import Permit, PermitType
from vera.trust.resolution import get_invite_state
from vera.trust.shared_names import format_invite_name
from vera.wire import keys
from vera.wire.canonical import Json
lazy from vera.wire.url import normalize_relay_url

_MIN_INVITE_PREFIX_CHARS = 3
_DEFAULT_MULTI_USE_NAME = "job"


@dataclass(frozen=True)
class InviteResult:
    link: InviteLink
    permit: Permit
    posted: Posted


@dataclass(frozen=True)
class InviteStatus:
    permit: Permit
    state: str
    redeemers: list[str]


@dataclass(frozen=True)
class _InviteRelay:
    url: str
    key: str
    link_url: str  # The URL that goes into the invite link.
    roots: list[Json] | None  # None if the relay does not list its roots.


class MembershipService:
    def __init__(self, node_directory: NodeDirectory, sync_service: SyncService) -> None:
        self._node_directory = node_directory
        self._sync_service = sync_service
        self.bundles = TrustBundles(node_directory, sync_service)

    def plan_grant(
        self,
        agent: str,
        level: Level,
        expires_at_ms: int | None = None,
        *,
        name: str | None = None,
        sync: bool = True,
    ) -> ChangePlan:
        """Plan a grant to `agent`. `name`, if given, becomes its shared name."""

        def build_plan(planner: ChangePlanner) -> ChangePlan:
            key = self._node_directory.lookup.find_key(agent, for_authority=True)
            return planner.plan_grant(key, level, expires_at_ms, name)

        return self._plan_change(build_plan, sync=sync)

    def plan_rename(self, agent: str, name: str | None, *, sync: bool = True) -> ChangePlan:
        """Plan to give `agent` the shared `name` or, with None, to remove its shared name."""

        def build_plan(planner: ChangePlanner) -> ChangePlan:
            key = self._node_directory.lookup.find_key(agent, for_authority=True)
            return planner.plan_rename(key, name)

        return self._plan_change(build_plan, sync=sync)

    def plan_revoke(self, agent: str, *, sync: bool = True) -> ChangePlan:
        def build_plan(planner: ChangePlanner) -> ChangePlan:
            # Look up the key after the sync, because the local log may not contain it before.
            key = self._node_directory.lookup.find_exact_key(agent, for_authority=False)
            current_key = self._node_directory.get_policy().get_current_key(key)
            if current_key != key:
                raise Refused(
                    f"{key} is retired already, and its successor is {current_key}",
                    "to remove that member, revoke the successor",
                    kind="retired",
                )
            return planner.plan_revoke(key)

        return self._plan_change(build_plan, sync=sync)

    def plan_withdrawal(self, invite_prefix: str, *, sync: bool = True) -> ChangePlan:
        """Plan the revocation of the invite whose key starts with `invite_prefix`."""
        return self._plan_change(
            lambda planner: planner.plan_revoke(self._find_invite_key(invite_prefix)), sync=sync
        )

    def plan_allow(self, agent: str, level: Level | None, name: str | None = None) -> AccessChange:
        """Return the effect that `Node.allow` would have with these arguments."""
        gives_authority = bool(level) or name is not None
        key = self._node_directory.lookup.find_key(agent, for_authority=gives_authority)
        before = self._node_directory.get_policy()
        if before.is_revoked(key) and level:
            raise Refused(f"{key} is revoked, and no allow-list overrides that", kind="revoked")
        allow_list = dict(before.allowed)
        if level is None:
            allow_list.pop(key, None)
        else:
            allow_list[key] = level
        after = AccessPolicy(before.trust, allow_list, before.successions)
        return AccessChange.from_policies(key, before, after, self.has_local_relay())

    def allow_key(self, agent: str, level: Level | None, name: str | None) -> str:
        """Implement `Node.allow`."""
        key = self.plan_allow(agent, level, name).key
        if name is not None:
            self._node_directory.lookup.names.set_name(key, name)
        party_keys = self._node_directory.get_policy().list_party_keys(key)
        self._node_directory.trust_files.set_allowed_level(key, level, party_keys)
        return key

    def compute_effects(self, change: ChangePlan) -> list[AccessChange]:
        """Return the effective access, allow-list included, of each key that `change` affects.

        `change.subject` is first, unless it has no level before or after, like an invite's key.
        """
        policy = self._node_directory.get_policy()
        before = AccessPolicy(change.before, policy.allowed, policy.successions)
        after = AccessPolicy(change.after, policy.allowed, policy.successions)
        affected_keys = change.demoted_keys
        if before.is_member(change.subject) or after.is_member(change.subject):
            affected_keys = [change.subject, *affected_keys]
        has_local_relay = self.has_local_relay()
        return [
            AccessChange.from_policies(key, before, after, has_local_relay) for key in affected_keys
        ]

    def has_local_relay(self) -> bool:
        return self._node_directory.has_local_relay()

    def apply_change(self, change: ChangePlan, *, push: bool = True) -> Posted:
        """Sign and publish the permits of `change`. Return the result for the last envelope."""
        signer = self._node_directory.signer
        documents = [
            permits.sign_permit(signer, permit, get_time_ms())
            for permit in self._add_first_key_revocations(change.permits)
        ]
        own_key = self._node_directory.key
        if own_key in self._node_directory.trust_cache.get_roots():
            # An implicit root is saved, so that it stays a root when another one is added.
            self._node_directory.trust_files.add_trust_anchor("roots", own_key)
        drafts = permits.build_permit_drafts(documents)
        posted = self._sync_service.publish_drafts(drafts, push=push)[-1]
        for permit in change.permits:
            if permit.type == PermitType.NAME and permit.name:
                # A local name would hide the new name from the admin who chose it.
                self._node_directory.lookup.names.remove_name(permit.subject)
        return posted

    def invite(
        self,
        url: str | None = None,
        level: Level = Level.POSTER,
        lifetime_ms: int = limits.DEFAULT_INVITE_LIFETIME_MS,
        *,
        name: str | None = None,
        uses: int | None = None,
        key_lifetime_ms: int | None = None,
    ) -> InviteResult:
        """Publish an invite at the relay at `url`, or at the only joined one.

        It admits one key, whose shared name is `name`. With `uses`, it admits that many, each with
        `name` and a number, for `key_lifetime_ms`: by default `lifetime_ms`, up to one day.
        """
        if uses is None and key_lifetime_ms is not None:
            raise InputError("a key lifetime applies only to an invite with `uses`", kind="usage")
        if key_lifetime_ms is None:
            key_lifetime_ms = min(lifetime_ms, limits.DEFAULT_INVITED_KEY_LIFETIME_MS)
        if uses is not None and name is None:
            name = _DEFAULT_MULTI_USE_NAME
        relay = self._fetch_invite_relay(url, "invite" if uses is None else "multiInvite")
        invite_signer = keys.Signer()
        # A failed sync is not an error here: publishing the invite reports it.
        self._sync_service.sync_relays(push=False)
        # Without the lock, concurrent invites would be planned with the same names.
        with files.acquire_file_lock(self._node_directory.path / "invite.lock"):
            planner = self._create_planner()
            expires_at_ms = get_time_ms() + lifetime_ms
            change = planner.plan_invite(
                invite_signer.key, level, expires_at_ms, relay.key, name, uses, key_lifetime_ms
            )
            self._check_local_names(change)
            if relay.roots is not None and planner.root not in relay.roots:
                raise Refused(
                    f"{relay.url} does not trust {planner.root} as a root, "
                    "and would refuse the invite",
                    Remedy.INVITE_AS_ADMIN,
                    kind="not_an_admin",
                )
            link = InviteLink(relay.link_url, relay.key, planner.root, invite_signer)
            return InviteResult(link, change.permits[0], self.apply_change(change))

    def list_invites(self) -> list[InviteStatus]:
        """Return the invites of the current admins, in order of expiry."""
        ledger = self._node_directory.trust_cache.get_ledger()
        trust = self._node_directory.get_policy().trust
        invites: list[Permit] = []
        for admin in trust.list_admins():
            admin_permits = ledger.get_permits_by_issuer(admin)
            invites += [permit for permit in admin_permits if permit.type == PermitType.INVITE]
        invites.sort(key=lambda invite: invite.not_after or 0)

        now = get_time_ms()
        statuses = []
        for invite in invites:
            state = get_invite_state(ledger, trust, invite, now)
            redeemers = ledger.get_redemptions(invite).sorted_redeemers
            statuses.append(InviteStatus(invite, state, list(redeemers)))
        return statuses

    def _plan_change(
        self, build_plan: Callable[[ChangePlanner], ChangePlan], *, sync: bool
    ) -> ChangePlan:
        relay_count = len(self._sync_service.relays.list_relays())
        if relay_count and not self._has_configured_root():
            raise Refused(
                "this directory has no configured root, so no other node would accept its permits",
                Remedy.TRUST_ROOT,
                kind="not_an_admin",
            )
        synced_count = 0
        if sync:
            report = self._sync_service.sync_relays(push=False)
            synced_count = sum(result.pulled for result in report.relay_results)
        change = build_plan(self._create_planner())
        self._check_local_names(change)
        removed_admins = set(change.before.list_admins()) - set(change.after.list_admins())
        if removed_admins and synced_count != relay_count:
            raise Refused(
                f"cannot remove admin {min(removed_admins)}: only {synced_count} of {relay_count} "
                "relays were synced, so revocations that it signed may be missing from the "
                "local log",
                Remedy.SYNC_ALL_RELAYS,
                kind="not_current",
            )
        return change

    def _check_local_names(self, change: ChangePlan) -> None:
        """Raise `InputError` if `change` signs a name that means another key on this node."""
        lookup = self._node_directory.lookup
        for permit in change.permits:
            use_numbers = range(1, (permit.uses or 1) + 1) if permit.name else ()
            for name in (format_invite_name(permit, use) for use in use_numbers):
                other_keys = lookup.find_similarly_named_keys(name) - {permit.subject}
                if other_keys:
                    label = lookup.format_key(min(other_keys))
                    raise InputError(
                        f"the name {name} could be taken for the local name of {label}",
                        "choose another name, or first change that local name",
                        kind="name_taken",
                    )

    def _add_first_key_revocations(self, planned_permits: list[Permit]) -> Iterator[Permit]:
        """A revocation of a party's first key holds whichever of its key records a node has."""
        policy = self._node_directory.get_policy()
        for permit in planned_permits:
            first_key = policy.list_party_keys(permit.subject)[0]
            if permit.type == PermitType.REVOKE and first_key != permit.subject:
                yield permit._replace(subject=first_key)
            yield permit

    def _has_configured_root(self) -> bool:
        return bool(self._node_directory.trust_files.anchors.read().roots) or self.has_local_relay()

    def _create_planner(self) -> ChangePlanner:
        trust_cache = self._node_directory.trust_cache
        return ChangePlanner(
            trust_cache.get_ledger(),
            trust_cache.get_roots(),
            self._node_directory.key,
            get_time_ms(),
        )

    def _find_invite_key(self, prefix: str) -> str:
        invite_keys = {status.permit.subject for status in self.list_invites()}
        matches = [key for key in invite_keys if key.startswith(prefix)]
        if len(prefix) < _MIN_INVITE_PREFIX_CHARS or len(matches) != 1:
            raise InputError(
                f"key {quote_untrusted(prefix)} does not identify one invite",
                Remedy.LIST_INVITES,
            )
        return matches[0]

    def _fetch_invite_relay(self, url: str | None, endpoint: str) -> _InviteRelay:
        """Read the relay's discovery document, and join the relay if this node has not."""
        joined_relays = self._sync_service.relays.list_relays()
        if url is None and len(joined_relays) != 1:
            message = f"an invite needs exactly one relay, but {len(joined_relays)} are joined"
            raise InputError(message, Remedy.NAME_RELAY)
        with self._sync_service.open_connection(url or joined_relays[0].url) as connection:
            discovery = connection.fetch_discovery()
            if not (discovery.key and discovery.has_endpoint("invite")):
                message = f"{connection.url} does not accept invites"
                raise Refused(message, Remedy.GRANT_LEVEL)
            if not discovery.has_endpoint(endpoint):
                message = f"{connection.url} does not accept invites with `uses`"
                raise Refused(message, "upgrade the relay", kind="unsupported")
            # Compare keys, not URLs: the relay's own directory joins it at its loopback address.
            if all(relay.key != discovery.key for relay in joined_relays):
                self._sync_service.select_or_join_relays(connection.url)
            member_document = connection.fetch_member_discovery().document

        link_url = connection.url
        public_url = member_document.get("publicUrl")
        if url is None and isinstance(public_url, str):
            link_url = normalize_relay_url(public_url)
        roots = member_document.get("roots")
        if not isinstance(roots, list):
            roots = None
        return _InviteRelay(connection.url, discovery.key, link_url, roots)
