"""`MessagePublisher`: signs and publishes messages, profiles and retractions."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from vera.directory.node_directory import NodeDirectory
from vera.errors import InputError, Refused, Unreachable, VeraError
from vera.messages.drafts import compose_draft, encrypt_draft
from vera.messages.profiles import build_profile_draft
from vera.messages.service import MessageService
from vera.remedies import Remedy
from vera.sync.idempotency import IdempotencyKey
from vera.sync.results import Posted, SyncReport
from vera.sync.service import SyncService
from vera.trust import retraction
from vera.wire.attachment import Attachment, build_members
from vera.wire.canonical import Json
from vera.wire.envelope import Draft, Envelope
from vera.wire.keys import encode_base64url
lazy from vera.messages.attachment_files import (
    AttachmentSource,
    open_sources,
    stage_source,
)
lazy from vera.sync.client.blobs import UNSUPPORTED, BlobApi
lazy from vera.wire.quota import QUOTA_EXCEEDED


class MessagePublisher:
    def __init__(
        self, node_directory: NodeDirectory, sync_service: SyncService, messages: MessageService
    ) -> None:
        self._node_directory = node_directory
        self._sync_service = sync_service
        self._messages = messages

    def publish_message(
        self,
        body: Json,
        *,
        message_type: str | None,
        topic: str | None,
        recipients: Sequence[str],
        reply_to: str | None,
        expires: int | None,
        push: bool,
        idempotency_key: str | None,
        url: str | None,
        token: str | None,
        attachments: Sequence[AttachmentSource] = (),
    ) -> Posted:
        """Implement `Node.post`, which documents the parameters."""
        parent = None
        if reply_to is not None:
            parent = self._messages.find_envelope(reply_to, may_pull=push)
        if push and (recipients or (parent and parent.to)):
            # A recipient's name or key may have changed. If this fails, publishing reports it.
            self._sync_service.sync_relays(push=False)
        draft = compose_draft(
            self._node_directory, body, message_type, topic, recipients, parent, expires
        )
        encrypted_draft = encrypt_draft(draft, self._node_directory.key)
        with ExitStack() as staging:
            staged = self._stage_attachments(attachments, staging, encrypt=bool(draft.to))
            request_key = self._build_request_key(idempotency_key, draft, staged)
            join_error = self._join_relay(url, token)
            push = push and join_error is None
            commit_blobs = None
            if staged:
                if push and not (request_key and request_key.find_envelope()):
                    self._check_quotas(staged)
                members = build_members(staged, self._node_directory.key, draft.to)
                encrypted_draft = replace(encrypted_draft, attachment_members=members)
                commit_blobs = partial(self._commit_blobs, staging)
            [posted] = self._sync_service.publish_drafts(
                [encrypted_draft],
                push=push,
                idempotency_key=request_key,
                before_append=commit_blobs,
            )
        if join_error:
            posted = replace(posted, sync=SyncReport(failure=join_error))
        return replace(posted, attachments=tuple(staged))

    def publish_profile(self, name: str | None, skills: Sequence[str], *, push: bool) -> Posted:
        [posted] = self._sync_service.publish_drafts([build_profile_draft(name, skills)], push=push)
        return posted

    def publish_retraction(self, message_id: str, reason: str | None, *, push: bool) -> Posted:
        target = self._messages.find_envelope(message_id, may_pull=push)
        policy = self._node_directory.get_policy()
        refusal_kind = retraction.get_refusal_reason(
            self._node_directory.key, target, policy.get_level, policy.get_current_key
        )
        if refusal_kind:
            explanation = refusal_kind.replace("_", " ")
            raise Refused(f"{target.id} cannot be retracted: {explanation}", kind=refusal_kind)
        if target.to and reason is not None:
            raise InputError(
                f"a retraction is public, and its target {target.id} is private", "give no reason"
            )
        draft = Draft("revoke", None, {"retracts": target.id, "reason": reason}, [target.id])
        [posted] = self._sync_service.publish_drafts([draft], push=push)
        return posted

    def _build_request_key(
        self, idempotency_key: str | None, draft: Draft, attachments: list[Attachment]
    ) -> IdempotencyKey | None:
        if idempotency_key is None:
            return None
        request = [draft.type, draft.topic, draft.body, draft.refs, draft.to]
        request += [attachment.to_json() for attachment in attachments]
        return IdempotencyKey.from_request(self._node_directory, idempotency_key, request)

    def _join_relay(self, url: str | None, token: str | None) -> Unreachable | None:
        """Join `url` if necessary. An unreachable relay does not prevent signing."""
        try:
            self._sync_service.select_or_join_relays(url, token)
        except Unreachable as error:
            if url is not None and not self._sync_service.relays.list_relays():
                error.hint = Remedy.JOIN_LATER.with_values(url=url)
            return error
        return None

    def _stage_attachments(
        self, sources: Sequence[AttachmentSource], staging: ExitStack, *, encrypt: bool
    ) -> list[Attachment]:
        """Copy `sources` into the staging directory, which `staging` keeps locked."""
        if not sources:
            return []
        with open_sources(sources) as opened_sources:
            # A passphrase prompt must not block other processes.
            own_secret = encode_base64url(self._node_directory.identity.load_signer().seed)
            directory = staging.enter_context(self._node_directory.blobs.open_staging())
            return [
                stage_source(source, directory, own_secret, encrypt=encrypt)
                for source in opened_sources
            ]

    def _commit_blobs(self, staging: ExitStack, envelope: Envelope) -> None:
        self._node_directory.blobs.commit_staging(envelope.id)
        staging.close()  # Other posts need not wait for the upload.

    def _check_quotas(self, attachments: list[Attachment]) -> None:
        """Raise `Refused` if every relay would refuse `attachments`, so that nothing is signed."""
        blob_sizes = [blob.size for blob in {attachment.blob for attachment in attachments}]
        refusals = []
        for relay in self._sync_service.relays.list_relays():
            try:
                with self._sync_service.open_connection(relay.url) as connection:
                    BlobApi(connection).check_quota(self._node_directory.key, blob_sizes)
            except VeraError as error:
                if error.kind in (UNSUPPORTED, QUOTA_EXCEEDED):
                    refusals.append(error)
                    continue
            return  # The push reports any other error.
        if refusals:
            raise refusals[0]
