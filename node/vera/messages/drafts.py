"""Validates the arguments of a post and builds its draft."""

from collections.abc import Sequence
from dataclasses import replace

from vera.directory.node_directory import NodeDirectory
from vera.errors import InputError, Refused
from vera.remedies import Remedy
from vera.text.escaping import quote_untrusted
from vera.trust.access_policy import AccessPolicy
from vera.wire import encryption, keys
from vera.wire.canonical import Json
from vera.wire.envelope import RESERVED_TOPIC_PREFIX, Draft, Envelope


def compose_draft(
    node_directory: NodeDirectory,
    body: Json,
    message_type: str | None,
    topic: str | None,
    to: Sequence[str] | None,
    parent: Envelope | None,
    expires: int | None,
) -> Draft:
    """Return an unencrypted draft.

    A reply inherits the topic of `parent` unless `topic` is given, and the participants of a
    private `parent` unless `to` is given.
    """
    if isinstance(to, str):
        raise InputError("`to` is a list of recipients, not a string")
    recipients = [_resolve_recipient(node_directory, name) for name in to or ()]
    policy = node_directory.get_policy()
    for recipient in recipients:
        if policy.is_revoked(recipient):
            label = node_directory.lookup.format_key(recipient)
            raise Refused(f"{label} was revoked", kind="revoked")
        if recipient in policy.successions.placeholder_keys:
            label = node_directory.lookup.format_key(recipient)
            raise Refused(f"two keys claim to have replaced the key of {label}", kind="contested")
    if parent is not None:
        if topic is None:
            topic = parent.topic
        if parent.to and not recipients:
            participants = [parent.sender, *parent.to]
            recipients = _select_reply_recipients(participants, node_directory.key, policy)
    if topic is not None and topic.startswith(RESERVED_TOPIC_PREFIX):
        raise InputError(
            f"topics that start with {RESERVED_TOPIC_PREFIX} are for vera's own records"
        )
    if message_type == "revoke" and isinstance(body, dict) and body.get("retracts"):
        message = "a message of type `revoke` with `retracts` in its body is a retraction"
        raise InputError(message, Remedy.RETRACT_MESSAGE)
    if not message_type:
        message_type = "reply" if parent else "announce"
    refs = [parent.id] if parent else []
    unique_recipients = sorted(set(recipients)) if recipients else None
    return Draft(message_type, topic, body, refs, expires, unique_recipients)


def encrypt_draft(draft: Draft, sender: str) -> Draft:
    """Encrypt the body if `draft` has recipients."""
    if not draft.to:
        return draft
    return replace(draft, body=encryption.encrypt_body(draft.body, sender, draft.to))


def _select_reply_recipients(
    participants: list[str], own_key: str, policy: AccessPolicy
) -> list[str]:
    current_keys = map(policy.get_current_key, participants)
    recipients = [key for key in current_keys if key != own_key and not policy.is_revoked(key)]
    # An empty list would make the reply public.
    return recipients or [own_key]


def _resolve_recipient(node_directory: NodeDirectory, name: str) -> str:
    """Return the key for `name`: a full key, a name or a long prefix of an allowed key.

    Other prefixes are refused, because anyone can generate a key that starts like a name.
    """
    lookup = node_directory.lookup
    key = lookup.find_key(name, for_authority=False)
    name = name.strip()
    if keys.is_key(name) or name == "you" or lookup.find_named_key(name) is not None:
        return key
    if name.startswith(keys.abbreviate_key(key)) and node_directory.get_policy().can_post(key):
        return key
    raise InputError(
        f"{quote_untrusted(name)} is not a name, and is only the start of a key",
        "give the full key, or 8 or more characters of one that is allowed here",
    )
