"""The service that erases a message from this node and from its relays."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from vera.directory.node_directory import NodeDirectory
from vera.errors import InputError, Refused, VeraError
from vera.log.ingest import parse_lines
from vera.remedies import Remedy
from vera.sync.client.verifying import VerifyingClient
from vera.sync.erasures import apply_erasures, create_authority
from vera.sync.relay_registry import Relay
from vera.sync.replacements import ReplacementTable
from vera.sync.results import Posted
from vera.sync.service import SyncService
from vera.transparency.merkle import hash_leaf
from vera.trust.erasure import Authority, build_erasure_draft
from vera.wire.canonical import Json
from vera.wire.envelope import Envelope
from vera.wire.tombstone import Target, parse_tombstone


class ErasurePlan(NamedTuple):
    target: Target
    envelope: Envelope | None  # None if the message is already erased on this node.


@dataclass(frozen=True)
class Erased:
    """A message that is erased on this node."""

    id: str
    record: Posted  # The erasure record.
    unconfirmed_relays: tuple[str, ...]  # The URLs of the relays that may still have the text.
    error: VeraError | None  # Why there are such relays.

    def to_json(self) -> dict[str, Json]:
        fields = {"erased": self.id, "unconfirmed_relays": list(self.unconfirmed_relays)}
        return fields | self.record.to_json()


class ErasureService:
    def __init__(self, node_directory: NodeDirectory, sync_service: SyncService) -> None:
        self._node_directory = node_directory
        self._store = node_directory.store
        self._sync_service = sync_service

    def plan_erasure(self, message_id: str, *, only_own: bool = False) -> ErasurePlan:
        """Pull, and return what `erase_message` would erase. Raises if this key may not."""
        # A push would publish the message if it is still in the outbox.
        sync_error = self._sync_service.sync_relays(push=False).error
        plan = self._find_message(message_id, sync_error)
        if plan.envelope and plan.envelope.is_record:
            raise Refused(
                f"{plan.target.id} is a record of permits, decisions or calls, not a message, "
                "and records cannot be erased",
                kind="not_erasable",
            )
        self._check_authority(plan.target, only_own=only_own)
        return plan

    def erase_message(self, message_id: str, *, only_own: bool = False) -> Erased:
        """Erase a message here, publish the record, and check each relay. It can be repeated.

        With `only_own`, an admin's authority is not used.
        """
        target, envelope = self.plan_erasure(message_id, only_own=only_own)
        if envelope:
            for original in self._list_replaced_originals(envelope):
                self._sign_record(Target.from_envelope(original), hash_leaf(original.line))
            record = self._sign_record(target, hash_leaf(envelope.line))
        else:
            record = self._sign_record(target, self._select_leaf(target))
        apply_erasures(self._node_directory, retry_deferred=True)

        report = self._sync_service.sync_relays(pull=False)
        errors = {}
        for result in report.relay_results:
            if error := result.error or self._confirm_at_relay(result.relay, target):
                errors[result.relay.url] = error
        posted = self._sync_service.build_posted(record, report)
        if record.sender != self._node_directory.key:  # The outbox tracks only this key's records.
            posted = replace(posted, published=len(errors) < len(report.relay_results))
        return Erased(target.id, posted, tuple(errors), next(iter(errors.values()), None))

    def _find_message(self, message_id: str, sync_error: VeraError | None) -> ErasurePlan:
        lookup = self._node_directory.lookup
        envelope = lookup.find_envelope(message_id)
        tombstone = lookup.find_tombstone(message_id)
        if envelope and tombstone and tombstone.digest != envelope.digest:
            # Otherwise a repeated command could erase a second message.
            raise InputError(f"several ids start with {message_id.strip()}", "give a longer prefix")
        if envelope:
            return ErasurePlan(Target.from_envelope(envelope), envelope)
        if tombstone and self._store.read_erasures(tombstone.target):
            return ErasurePlan(tombstone.target, None)
        message = f"no message here has the id {message_id.strip()}"
        if sync_error:
            message += f", and {sync_error.message}"
        raise InputError(message, Remedy.LIST_MESSAGES, kind="unknown_target")

    def _check_authority(self, target: Target, *, only_own: bool) -> None:
        own_key = self._node_directory.key
        is_author = self._node_directory.get_policy().get_current_key(target.sender) == own_key
        if not is_author and only_own:
            raise Refused(f"{target.id} is another key's message", kind="not_authorized")
        authorities = [create_authority(self._node_directory)]
        if not is_author and not self._node_directory.trust_files.anchors.read().roots:
            # Such a node is its own root, which makes it an admin nowhere else.
            for relay in self._sync_service.relays.list_relays():
                with self._sync_service.open_connection(relay.url) as connection:
                    roots = connection.fetch_member_discovery().roots
                authorities.append(create_authority(self._node_directory, roots))
        if not all(item.get_current_authority(own_key, target.sender) for item in authorities):
            raise Refused(
                f"only the author of {target.id} or an admin can erase it, with a key that is "
                "neither revoked nor retired",
                Remedy.LIST_ADMINS,
                kind="not_authorized",
            )

    def _list_replaced_originals(self, envelope: Envelope) -> list[Envelope]:
        """Return the unpublished envelopes with the same body that a recovery has signed again."""
        if envelope.sender != self._node_directory.key:
            return []
        digests = ReplacementTable(self._node_directory.state).list_replaced_digests()
        originals = map(self._node_directory.lookup.find_envelope, map(bytes.hex, digests))
        return [
            original
            for original in originals
            if original
            and original.digest != envelope.digest
            and not original.is_record
            and original.fields["body"] == envelope.fields["body"]
        ]

    def _select_leaf(self, target: Target) -> bytes:
        """Return the leaf of an erased line. Neither a void nor a false record may choose it."""
        authority = create_authority(self._node_directory)
        leaf = max(self._store.read_erasures(target), key=authority.find_authority).leaf
        tombstone = self._store.find_tombstone(target)
        if tombstone and tombstone.leaf == leaf:
            return leaf
        with open(self._store.journal.path, "rb") as log_file:
            for line_number, line in enumerate(log_file, 1):
                if hash_leaf(line.removesuffix(b"\n")) == leaf:
                    raise Refused(
                        f"the erasure record of {target.id} is false: it would hide line "
                        f"{line_number} of this node's log, which has another id",
                        "its signer or the relay is dishonest",
                        kind="false_erasure",
                    )
        return leaf

    def _sign_record(self, target: Target, leaf: bytes) -> Envelope:
        """Return a record that is in force or is this key's, and sign one if there is none."""
        # Other nodes cannot see this node's allow-list, so they may need an admin's record.
        authority = create_authority(self._node_directory, use_allowlist=False)
        abandoned_digests = self._store.get_abandoned_digests()
        for erasure in self._store.read_erasures(target):
            current = authority.get_current_authority(erasure.eraser, target.sender)
            is_usable = current is Authority.MEMBER or erasure.eraser == self._node_directory.key
            if (
                is_usable
                and erasure.leaf == leaf
                and erasure.envelope.digest not in abandoned_digests
            ):
                return erasure.envelope
        [posted] = self._sync_service.publish_drafts(
            [build_erasure_draft(target, leaf)], push=False
        )
        record = self._node_directory.lookup.find_envelope(posted.digest)
        assert record is not None
        return record

    def _confirm_at_relay(self, relay: Relay, target: Target) -> VeraError | None:
        """Return None if `relay` serves a tombstone for `target`, or lacks it."""
        if not relay.native:
            return Refused(f"{relay.url} is a legacy relay, and cannot erase", kind="not_erased")
        try:
            line = self._fetch_line(relay, target)
            [served] = parse_lines([line])
            if isinstance(served, Envelope) and served.link == target.link:
                # A relay may store the message with another stamp, and so with another leaf.
                self._sign_record(target, hash_leaf(line))
                apply_erasures(self._node_directory, retry_deferred=False)
                self._sync_service.sync_relays([relay], pull=False)
                line = self._fetch_line(relay, target)
        except VeraError as error:
            return error
        if not line or parse_tombstone(line):
            return None
        return Refused(
            f"{relay.url} has the erasure record, but still serves message {target.id}",
            "its operator must upgrade it, or an admin under the relay's root must erase it",
            kind="not_erased",
        )

    def _fetch_line(self, relay: Relay, target: Target) -> bytes:
        with self._sync_service.open_connection(relay.url) as connection:
            client = VerifyingClient(connection, relay, self._sync_service.relays)
            return client.fetch_line(target.id)
