"""The views that add and remove allow-list entries, each after a preview."""

from vera import Level, Node
from vera.wire.validators import compute_digest
from vera_tools.console.responses import Form, Page, Redirect, Response, redirect_to


def add_entry(node: Node, form: Form) -> Response:
    return _change_entry(node, form, Level.POSTER, redirect_to("messages", notice="allowed"))


def remove_entry(node: Node, form: Form) -> Response:
    return _change_entry(node, form, None, redirect_to("members", notice="removed"))


def _change_entry(node: Node, form: Form, level: Level | None, redirect: Redirect) -> Response:
    """Apply the change if its effect matches the form's `preview_digest`; otherwise preview it."""
    name = (form.get_optional("name") or "").strip() or None
    is_removal = level is None
    effect = node.members.plan_allow(form.get_required("key"), level, name)
    if name:
        node.lookup.names.check_name(effect.key, name)
    preview_digest = compute_digest([is_removal, effect.has_local_relay, effect.to_json()])
    confirmed_digest = form.get_optional("preview_digest")
    if confirmed_digest == preview_digest:
        node.allow(effect.key, level, name)
        return redirect
    values = {
        "effect": effect,
        "is_removal": is_removal,
        "name": name or "",
        "preview_digest": preview_digest,
        "has_preview_changed": confirmed_digest is not None,
    }
    return Page("allow", values)
