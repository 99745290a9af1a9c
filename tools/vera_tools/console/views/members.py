"""The views for members, invites, grants, revocations and applicants."""

import secrets
import threading
from itertools import islice

from vera import InputError, Level, Node
from vera.membership.service import InviteResult
from vera.text.escaping import quote_untrusted
from vera.text.formatting import format_exact_duration
from vera.trust.change_plan import ChangePlan
from vera.trust.levels import LEVELS_BY_NAME
from vera.trust.shared_names import format_invite_names
from vera.wire.validators import compute_digest
from vera_tools.console.responses import Form, Page, Response, redirect_after_publish, redirect_to

_PAGE_SIZE = 200
_MAX_INVITES = 30
_NONCE_BYTES = 16

# By the form's nonce and relay. Reloading the page repeats its POST, and must not invite again.
_recent_invites: dict[tuple[str, str | None], InviteResult] = {}
_invite_lock = threading.Lock()


def list_members(node: Node, form: Form) -> Response:
    policy = node.trust.get_policy()
    member_start = form.get_integer("skip") or 0
    member_end = member_start + _PAGE_SIZE
    # Fetch one extra grant to detect whether there is another page.
    grants = list(islice(policy.trust.walk_tree(), member_start, member_end + 1))
    allowed_start = form.get_integer("skip_allowed") or 0
    allowed_end = allowed_start + _PAGE_SIZE
    revoked_start = form.get_integer("skip_revoked") or 0
    revoked_end = revoked_start + _PAGE_SIZE
    # The key of a withdrawn invite is revoked too, but was never a member.
    invites = node.members.list_invites()
    invite_keys = {invite.permit.subject for invite in invites}
    revoked_keys = [item for item in policy.trust.revoked.items() if item[0] not in invite_keys]
    latest_invites = invites[-_MAX_INVITES:]
    values = {
        "policy": policy,
        "members": [(key, grant, Level(grant.level)) for key, grant in grants[:_PAGE_SIZE]],
        "next_member_index": member_end if len(grants) > _PAGE_SIZE else None,
        "allow_list": list(islice(policy.allowed.items(), allowed_start, allowed_end)),
        "next_allowed_index": allowed_end if len(policy.allowed) > allowed_end else None,
        "revoked_keys": revoked_keys[revoked_start:revoked_end],
        "next_revoked_index": revoked_end if len(revoked_keys) > revoked_end else None,
        "nonce": secrets.token_hex(_NONCE_BYTES),
        "has_local_relay": node.members.has_local_relay(),
        "invites": latest_invites[::-1],
        "format_invite_names": format_invite_names,
        "get_shared_name": node.lookup.get_shared_name,
        "get_conflicting_name": node.lookup.get_conflicting_name,
        "is_admin": policy.trust.get_level(node.key) is Level.ADMIN,
        "relays": node.relays.list_relays(),
    }
    return Page("members", values, auto_refresh=True)


def create_invite(node: Node, form: Form) -> Response:
    # Without a URL, the link uses the relay's public URL if it has one.
    has_several_relays = len(node.relays.list_relays()) > 1
    relay_url = form.get_optional("relay") if has_several_relays else None
    form_key = (form.get_optional("nonce") or secrets.token_hex(_NONCE_BYTES), relay_url)
    with _invite_lock:
        if form_key not in _recent_invites:
            if len(_recent_invites) >= _MAX_INVITES:
                del _recent_invites[next(iter(_recent_invites))]
            name = (form.get_optional("name") or "").strip() or None
            _recent_invites[form_key] = node.members.invite(
                relay_url, name=name, uses=form.get_integer("uses")
            )
        invite = _recent_invites[form_key]
    values = {
        "invite": invite,
        "names": format_invite_names(invite.permit),
        "key_lifetime": format_exact_duration(invite.permit.key_lifetime_ms),
    }
    return Page("invite", values)


def name_member(node: Node, form: Form) -> Response:
    """Set a key's local name, or with `shared` its shared name. A blank name removes it."""
    key = node.lookup.find_key(form.get_required("key"), for_authority=True)
    name = (form.get_optional("name") or "").strip() or None
    if form.get_optional("shared"):
        posted = node.members.apply_change(node.members.plan_rename(key, name))
        return redirect_after_publish(posted, "changed", "members")
    if name:
        node.lookup.names.set_name(key, name)
    else:
        node.lookup.names.remove_name(key)
    return redirect_to("members", notice="named")


def change_membership(node: Node, form: Form) -> Response:
    """Sign the change if its effects match the form's `preview_digest`; otherwise preview it."""
    change = form.get_required("change")
    name = (form.get_optional("name") or "").strip()
    plan = _plan_change(node, change, form.get_required("key").strip(), name or None)
    effects = node.members.compute_effects(plan)
    seats = node.councils.find_seats(plan.subject) if change == "revoke" else []
    preview_items = [effect.to_json() for effect in effects] + [seat.to_json() for seat in seats]
    preview_digest = compute_digest([plan.subject, change, preview_items])
    confirmed_digest = form.get_optional("preview_digest")
    if confirmed_digest == preview_digest:
        return redirect_after_publish(node.members.apply_change(plan), "changed", "members")
    values = {
        "plan": plan,
        "effects": effects,
        "seats": seats,
        "preview_digest": preview_digest,
        "has_preview_changed": confirmed_digest is not None,
        "change": change,
        "name": name,
    }
    return Page("change", values)


def list_applicants(node: Node, form: Form) -> Response:
    relay_url = _get_relay_url(node, form)
    with node.admission.open_examiner(relay_url) as examiner:
        applicants = examiner.list_applicants()
    return Page("applicants", {"applicants": applicants, "relay_url": relay_url})


def examine_applicants(node: Node, form: Form) -> Response:
    """Admit or refuse the request that the form names, or else process every application."""
    relay_url = _get_relay_url(node, form)
    with node.admission.open_examiner(relay_url) as examiner:
        if request_id := form.get_optional("admit"):
            key = examiner.get_passed_key(request_id)
            return change_membership(node, Form({"change": "poster", "key": key}))
        if request_id := form.get_optional("refuse"):
            examiner.refuse_application(request_id)
        else:
            examiner.process_applications()
    return redirect_to("applicants", relay=relay_url)


def _get_relay_url(node: Node, form: Form) -> str:
    return node.get_relay(form.get_optional("relay")).url


def _plan_change(node: Node, change: str, key: str, name: str | None) -> ChangePlan:
    if change == "revoke":
        return node.members.plan_revoke(key)
    if change == "withdraw":
        return node.members.plan_withdrawal(key)
    if change not in LEVELS_BY_NAME:
        raise InputError(
            f"`change` must be a level, `revoke` or `withdraw`, not {quote_untrusted(change)}"
        )
    return node.members.plan_grant(key, LEVELS_BY_NAME[change], name=name)
