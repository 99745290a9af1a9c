"""Joins a relay by its URL or by an invite link."""

from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum

from vera.directory.node_directory import NodeDirectory
from vera.errors import InputError, Misconduct, Refused
from vera.remedies import Remedy
from vera.sync.client.api import RelayApi
from vera.sync.client.connection import Connection
from vera.sync.relay_registry import Relay
from vera.sync.results import SyncReport
from vera.sync.service import SyncService
from vera.system.clock import get_time_ms
from vera.trust import permits
from vera.trust.invite_link import InviteLink, parse_invite_link
from vera.trust.key_records import KEY_TOPIC, read_key_record
from vera.wire import keys

_NEW_INVITE_HINT = "ask for a new one"
# The message and the hint for each reason why a relay refuses an invite.
_INVITE_REFUSALS = {
    "invite_spent": ("this invite has been used", _NEW_INVITE_HINT),
    "invite_expired": ("this invite has expired", _NEW_INVITE_HINT),
    "invite_withdrawn": (
        "this invite was withdrawn, or its issuer is no longer an admin",
        _NEW_INVITE_HINT,
    ),
    "key_expired": ("this key has used the invite, and has expired", Remedy.USE_NEW_DIRECTORY),
    "invite_unknown": (
        "the relay has no record of this invite",
        Remedy.PUSH_INVITE,
    ),
    "invite_no_effect": (
        "an admin's other grant to this key would override the invite, which was not spent",
        Remedy.REQUEST_GRANT,
    ),
    "revoked": ("this key was revoked permanently", Remedy.USE_NEW_DIRECTORY),
}


class InviteOutcome(StrEnum):
    REDEEMED = "redeemed"
    UNSPENT = "unspent"  # The key was already a member.


@dataclass
class JoinResult(SyncReport):
    invite: InviteOutcome | None = None  # None if no invite link was used.
    untrusted_root: str | None = None  # The relay's root key, if this node does not trust it.

    @property
    def relay(self) -> Relay:
        return self.relay_results[0].relay


def join_relay(
    node_directory: NodeDirectory,
    sync_service: SyncService,
    url: str,
    token: str | None,
    root: str | None,
    *,
    also: bool,
) -> JoinResult:
    """Join and sync the relay at `url`, which may be an invite link.

    `root` is a key to trust as a root. `also` permits joining a second or later relay.
    """
    link = parse_invite_link(url)
    if link and root is not None and root != link.root:
        raise InputError(f"the given root differs from the invite link's root, {link.root}")
    node_directory.get_policy()  # Fail on an unreadable trust file before the invite is spent.
    result = JoinResult()
    with sync_service.open_connection(link.url if link else url, token) as connection:
        if link:
            _check_invite_link(node_directory, connection, link)
            discovery = connection.fetch_discovery()
            sync_service.relays.check_joinable(connection.url, discovery, also=also)
            result.invite = _redeem_invite(node_directory, connection, link)
            root = link.root
        if root:
            node_directory.trust_root(root)
        discovery = connection.fetch_discovery()
        relay = sync_service.relays.add_relay(connection.url, discovery, token, also=also)
        if also and relay.native and not link:
            _prove_membership(node_directory, sync_service, connection)
        result.relay_results = sync_service.sync_relays([relay]).relay_results
        if result.pulled:
            result.untrusted_root = _resolve_relay_root(node_directory, connection)
    if result.invite is InviteOutcome.REDEEMED and result.pulled:
        result.failure = _find_admission_error(node_directory)
    return result


def _check_invite_link(
    node_directory: NodeDirectory, connection: Connection, link: InviteLink
) -> None:
    if connection.fetch_discovery().key != link.relay:
        message = f"{connection.url} is not the relay that the invite names; nothing was sent"
        raise Misconduct(message, "ask the inviter to check the address", kind="key_changed")
    own_permits = node_directory.trust_cache.get_ledger().get_permits_by_issuer(node_directory.key)
    is_own_invite = any(permit.subject == link.secret.key for permit in own_permits)
    if is_own_invite or node_directory.key == link.root:
        raise Refused(
            f"{node_directory.path} is the inviter's own directory, so the invite was not spent",
            Remedy.USE_OWN_DIRECTORY,
            kind="own_invite",
        )


def _redeem_invite(
    node_directory: NodeDirectory, connection: Connection, link: InviteLink
) -> InviteOutcome:
    redemption = permits.sign_redemption(link.secret, node_directory.signer, link.relay)
    response = connection.send_post("/invite", redemption)
    body = response.parse_json()
    reason = body.get("reason")
    if body.get("ok") is True:
        return InviteOutcome.UNSPENT if reason == "already_member" else InviteOutcome.REDEEMED
    if isinstance(reason, str) and reason in _INVITE_REFUSALS:
        message, hint = _INVITE_REFUSALS[reason]
        raise Refused(message, hint, kind=reason)
    raise connection.build_response_error(response, "the result of redeeming an invite")


def _prove_membership(
    node_directory: NodeDirectory, sync_service: SyncService, connection: Connection
) -> None:
    """Give an additional relay what this node's own chain lacks: its receipts and key records."""
    own_keys = node_directory.get_policy().list_party_keys(node_directory.key)
    envelopes = []
    for envelope in node_directory.store.read_topic_records([permits.RECEIPT_TOPIC, KEY_TOPIC], 0):
        if envelope.topic == KEY_TOPIC:
            subjects = [carried.record.first_key for carried in read_key_record(envelope)]
        else:
            records = permits.read_permit_records(envelope)
            subjects = [item.member for item in records if isinstance(item, permits.InviteReceipt)]
        if any(subject in own_keys for subject in subjects):
            envelopes.append(envelope)
    with suppress(Refused):  # The sync that follows reports the refusal.
        for envelope in envelopes:  # Each may depend on the one before.
            list(RelayApi(connection).upload_envelopes([envelope]))

    if len(own_keys) > 1:
        # The permits that this key took over are in its predecessor's chain.
        own_permits = node_directory.trust_cache.list_signed_permits(node_directory.key)
        signer = node_directory.signer
        documents = [permits.sign_permit(signer, permit, get_time_ms()) for permit in own_permits]
        if documents:
            sync_service.publish_drafts(permits.build_permit_drafts(documents), push=False)


def _resolve_relay_root(node_directory: NodeDirectory, connection: Connection) -> str | None:
    """Return the relay's root key if it is untrusted. Save it as a root if it is the node's own."""
    relay_root: str | None = connection.fetch_member_discovery().document.get("root")
    if keys.is_key(relay_root) and relay_root not in node_directory.trust_cache.get_roots():
        return relay_root
    if relay_root == node_directory.key:
        node_directory.trust_root(node_directory.key)
    return None


def _find_admission_error(node_directory: NodeDirectory) -> Misconduct | None:
    if node_directory.get_policy().is_member(node_directory.key):
        return None
    return Misconduct(
        "the relay accepted the invite, but its log has no admission under the link's root",
        Remedy.CHECK_INVITER,
        kind="not_admitted",
    )
