"""Checks a name before an admin signs it. `shared_names` handles a conflict signed regardless."""

from vera import limits
from vera.errors import InputError
from vera.remedies import Remedy
from vera.text.escaping import quote_untrusted
from vera.trust.name_syntax import compute_skeleton, is_valid_name
from vera.trust.permits import Permit, PermitType
from vera.trust.resolution import InviteState, PermitLedger, ResolvedTrust, get_invite_state
from vera.trust.shared_names import format_invite_name, has_valid_names, resolve_names
from vera.wire.keys import abbreviate_key

# A shorter name starts a random key too often to be refused.
_MIN_KEY_PREFIX_CHARS = 4


class NameChecker:
    def __init__(self, ledger: PermitLedger, trust: ResolvedTrust, now_ms: int) -> None:
        self._trust = trust
        self._names = resolve_names(ledger, trust)
        self._invites = [
            permit
            for admin_key in trust.list_admins()
            for permit in ledger.get_permits_by_issuer(admin_key)
            if permit.type == PermitType.INVITE and has_valid_names(permit)
        ]
        # By skeleton: the open invite that has given the name, or may give it.
        self._reserving_invites = {
            compute_skeleton(format_invite_name(invite, use)): invite
            for invite in self._invites
            if get_invite_state(ledger, trust, invite, now_ms) is InviteState.OPEN
            for use in range(1, (invite.uses or 1) + 1)
        }
        self._keys_by_prefix: dict[str, list[str]] = {}
        for key in trust.effective_grants:
            self._keys_by_prefix.setdefault(key[:_MIN_KEY_PREFIX_CHARS].lower(), []).append(key)

    def get_next_offset(self, name: str) -> int:
        """Return the highest number that a multi-use invite with a name like `name` can give."""
        skeleton = compute_skeleton(name)
        invites = [item for item in self._invites if compute_skeleton(item.name) == skeleton]
        return max((invite.name_offset + invite.uses for invite in invites), default=0)

    def check_invite(self, invite: Permit) -> None:
        """Call `check_name` for each name that `invite` can give, the longest first."""
        for use in range(invite.uses or 1, 0, -1):
            self.check_name(format_invite_name(invite, use), None)

    def check_name(self, name: str, key: str | None) -> None:
        """Raise `InputError` if `name` is invalid, or could be taken for a key other than `key`."""
        if not is_valid_name(name):
            raise InputError(
                f"{quote_untrusted(name)} cannot be a shared name",
                f"use up to {limits.MAX_NAME_CHARS} Latin letters, digits and . _ @ -, "
                "starting with a letter or a digit; not all, you, relay",
                kind="bad_name",
            )
        holder_keys = self._names.find_keys(name)
        for holder_key in holder_keys:
            if holder_key != key and holder_key not in self._trust.revoked:
                holder_name = self._names.assigned_names.get(holder_key, "the key itself")
                message = f"the name {name} could be taken for {holder_key} ({holder_name})"
                raise InputError(message, Remedy.CHOOSE_NAME, kind="name_taken")
        invite = self._reserving_invites.get(compute_skeleton(name))
        if invite and key not in holder_keys:
            message = f"the name {name} is reserved by an open invite for {invite.name}"
            hint = Remedy.WITHDRAW_INVITE.with_values(invite=invite.subject)
            raise InputError(message, hint, kind="name_taken")
        for member_key in self._keys_by_prefix.get(name[:_MIN_KEY_PREFIX_CHARS].lower(), ()):
            if member_key != key and member_key.lower().startswith(abbreviate_key(name).lower()):
                message = f"the name {name} could be taken for a prefix of the key {member_key}"
                raise InputError(message, "choose another name", kind="name_taken")
