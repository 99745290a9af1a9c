"""`POST /invite`. The relay signs a receipt into its log, which thus records every used invite."""

from itertools import count

from aiohttp import web

from vera.errors import Invalid
from vera.system.clock import get_time_ms
from vera.trust import permits
from vera.trust.permits import InviteReceipt, Permit
from vera.trust.resolution import PermitLedger, compute_key_expiry, get_invite_state, resolve_trust
from vera.wire.canonical import Json
from vera.wire.envelope import Draft
from vera_relay.errors import RequestError
from vera_relay.http.chain_requests import run_chain_request
from vera_relay.http.request_body import UploadLimiter, parse_json_object
from vera_relay.http.responses import build_json_response
from vera_relay.services import RelayServices

_RECEIPT_FIELDS = ("invite", "member", "proof", "consent")
# Each failed attempt means that another process has signed a record.
_MAX_APPEND_ATTEMPTS = 1_000


class InviteRoutes:
    def __init__(self, services: RelayServices, uploads: UploadLimiter) -> None:
        self._signer = services.storage.signer
        self._access = services.access
        self._chain = services.chain
        self._uploads = uploads

    async def redeem_invite(self, request: web.BaseRequest) -> web.Response:
        body = parse_json_object(await self._uploads.read_control_body(request))
        try:
            receipt = permits.verify_redemption(body, self._signer.key, 0)
        except Invalid as error:
            raise RequestError(400, error.kind, error.message) from None
        receipt_body = {name: body[name] for name in _RECEIPT_FIELDS}
        return await run_chain_request(
            self._chain, lambda: self._redeem(receipt, receipt_body), _MAX_APPEND_ATTEMPTS
        )

    async def _redeem(self, receipt: InviteReceipt, receipt_body: dict[str, Json]) -> web.Response:
        now = get_time_ms()
        invite = self._find_invite(receipt)
        receipt = receipt._replace(redeemed_at_ms=now, use=self._find_free_use(invite))
        if no_op_reason := self._check_redemption(invite, receipt, now):
            return build_json_response({"ok": True, "reason": no_op_reason})
        body = receipt_body | {"use": receipt.use} if invite.uses else receipt_body
        await self._chain.append_draft(Draft("announce", permits.RECEIPT_TOPIC, body), now)
        return build_json_response({"ok": True}, 201)

    def _find_invite(self, receipt: InviteReceipt) -> Permit:
        policy = self._access.get_policy()
        trust = policy.trust
        if policy.is_revoked(receipt.member):
            raise RequestError(403, "revoked", "this key was revoked")
        ledger = self._access.trust_cache.get_ledger()
        candidates = ledger.invites.get((receipt.relay, receipt.invite))
        if not candidates:
            raise RequestError(403, "invite_unknown", "the invite is unknown")
        # Anyone can sign an invite with the same key, so select by the highest issuer level.
        return max(candidates, key=lambda permit: (trust.get_level(permit.issuer), permit))

    def _find_free_use(self, invite: Permit) -> int:
        taken_uses = self._access.trust_cache.get_ledger().get_redemptions(invite).taken_uses
        return next(use for use in count(1) if use not in taken_uses)

    def _check_redemption(self, invite: Permit, receipt: InviteReceipt, now: int) -> str | None:
        """Return why the member needs no new receipt, or None if `receipt` must be appended.

        Raises `RequestError` if the invite cannot be redeemed.
        """
        trust = self._access.get_policy().trust
        ledger = self._access.trust_cache.get_ledger()
        member = receipt.member
        state = get_invite_state(ledger, trust, invite, now)
        admitting_receipts = ledger.get_redemptions(invite).admitting_receipts
        earlier_receipt = next((item for item in admitting_receipts if item.member == member), None)
        if earlier_receipt and state != "withdrawn":
            if invite.uses and now > compute_key_expiry(invite, earlier_receipt.redeemed_at_ms):
                raise RequestError(403, "key_expired", "this key's use of the invite has expired")
            return "duplicate"
        if state != "open":
            raise RequestError(403, f"invite_{state}", f"the invite is {state}")
        if member in trust.effective_grants and trust.get_level(member) >= invite.level:
            return "already_member"

        # A key's level depends only on the records for it, for its invites and for the admins.
        records = ledger.select_records({member, invite.subject, *trust.list_admins()})
        new_ledger = PermitLedger([*records, receipt])
        new_trust = resolve_trust(new_ledger, self._access.trust_cache.get_roots(), now)
        grant = new_trust.effective_grants.get(member)
        if grant is None or grant.level < invite.level:
            raise RequestError(403, "invite_no_effect", "another grant overrides the invite")
        return None
