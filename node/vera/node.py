"""`Node`: the public API of one identity. Each method delegates to a service."""

from collections.abc import Callable, Generator, Iterable, Sequence
from typing import BinaryIO

from vera import limits
from vera.errors import InputError, VeraError
from vera.messages.message import Message
from vera.messages.query import Selection
from vera.messages.service import Asked, Inbox, log_outage
from vera.node_services import NodeServices
from vera.sync.relay_registry import Relay
from vera.sync.results import Posted, ReceiveCounts, SyncReport
from vera.system.clock import get_time_ms
from vera.trust.levels import Level
from vera.wire.canonical import Json
from vera.wire.strict_json import validate_json
lazy from vera.council.decision import Decision, DecisionState
lazy from vera.directory.erasure_authority import create_authority_factory
lazy from vera.log.repair import RepairResult, repair_log
lazy from vera.log.report import Report
lazy from vera.log.verify import verify_log
lazy from vera.messages import profiles
lazy from vera.messages.attachment_files import AttachmentSource
lazy from vera.messages.erasure import Erased
lazy from vera.messages.threads import Thread
lazy from vera.status import (
    Peer,
    Status,
    WaitingCounts,
    get_status,
    list_peers,
    list_peers_with_skill,
)
lazy from vera.sync.export_import import export_log, import_log
lazy from vera.sync.join import JoinResult, join_relay
lazy from vera.sync.restore import AcceptResult, accept_relay
lazy from vera.transparency.proofs import ForkProof, InclusionProof
lazy from vera.wire.discovery import Discovery
lazy from vera.wire.url import normalize_relay_url

_MAX_ASK_SECONDS = 1e9


class Node(NodeServices):
    # Relays.

    def join(
        self, url: str, *, token: str | None = None, root: str | None = None, also: bool = False
    ) -> JoinResult:
        """Pin the relay's key, pull its log and push the outbox. `url` may be an invite link."""
        if root:
            root = self.lookup.find_anchor_key(root)
        return join_relay(self.node_directory, self.sync_service, url, token, root, also=also)

    def accept_relay(self, url: str | None = None, key: str | None = None) -> AcceptResult:
        """Accept a restored relay's current log, and publish again the envelopes that it lost."""
        return accept_relay(self.node_directory, self.sync_service, url, key)

    def leave_relay(self, url: str) -> None:
        self.relays.remove_relay(normalize_relay_url(url))

    def sync(
        self,
        url: str | None = None,
        *,
        token: str | None = None,
        pull: bool = True,
        push: bool = True,
    ) -> SyncReport:
        """Pull from every joined relay, or from `url`, then push. The report has any failure."""
        relays = self.sync_service.require_relays(url, token)
        return self.sync_service.sync_relays(relays, pull=pull, push=push, is_urgent=True)

    def sync_if_joined(self, *, push: bool = True) -> SyncReport:
        """Like `sync`, but a node that has joined no relay gets an empty report, not an error."""
        return self.sync_service.sync_relays(push=push)

    def watch_changes(self) -> Generator[SyncReport]:
        """Sync, then yield a report whenever something may have changed."""
        return self.sync_service.watch_changes(None)

    def sync_until(
        self, predicate: Callable[[SyncReport], bool], timeout: float, *, offline: bool = False
    ) -> SyncReport:
        """Sync until `predicate` accepts a report or `timeout` seconds pass. Returns the last."""
        return self.sync_service.wait_until(predicate, timeout, offline=offline)

    def get_relay(self, url: str | None) -> Relay:
        """Return the joined relay at `url`, or the only joined one."""
        return self.sync_service.get_relay(url)

    def fetch_member_discovery(self, url: str) -> Discovery:
        with self.sync_service.open_connection(url) as connection:
            return connection.fetch_member_discovery()

    # Writing messages.

    def post(
        self,
        body: Json,
        *,
        type: str | None = None,
        topic: str | None = None,
        to: Sequence[str] = (),
        reply_to: str | None = None,
        expires: int | None = None,
        push: bool = True,
        idempotency_key: str | None = None,
        url: str | None = None,
        token: str | None = None,
        attachments: Sequence[AttachmentSource] = (),
    ) -> Posted:
        """Sign a message and publish it. If no relay accepts it now, it stays in the outbox.

        With `to`, or in reply to a private message, the body is encrypted. A repeated
        `idempotency_key` returns the first message and signs nothing. `url` must name a joined
        relay; a node that has joined none joins it. Each of `attachments` is a path, or a name with
        bytes or a binary file; they are encrypted if the body is.
        """
        return self._publisher.publish_message(
            body,
            message_type=type,
            topic=topic,
            recipients=to,
            reply_to=reply_to,
            expires=expires,
            push=push,
            idempotency_key=idempotency_key,
            url=url,
            token=token,
            attachments=attachments,
        )

    def ask(
        self,
        body: Json,
        *,
        to: Sequence[str] = (),
        topic: str | None = None,
        wait: float = 60,
        idempotency_key: str | None = None,
        attachments: Sequence[AttachmentSource] = (),
    ) -> Asked:
        """Post a request that expires in `wait` seconds, and wait that long for a reply."""
        if not 0 < wait < _MAX_ASK_SECONDS:
            raise InputError(f"a request needs a wait of more than 0 seconds, not {wait}")
        self.sync_service.require_relays()
        expires = get_time_ms() + int(wait * 1000)
        posted = self.post(
            body,
            type="request",
            topic=topic,
            to=to,
            expires=expires,
            idempotency_key=idempotency_key,
            attachments=attachments,
        )
        remaining_seconds = max(0, expires - get_time_ms()) / 1000
        return self.messages.wait_for_reply(posted, remaining_seconds)

    def set_profile(
        self, name: str | None = None, skills: Sequence[str] = (), *, push: bool = True
    ) -> Posted:
        """Replace this key's profile. Peers see it as an unverified claim."""
        return self._publisher.publish_profile(name, skills, push=push)

    def retract(self, message_id: str, reason: str | None = None, *, push: bool = True) -> Posted:
        return self._publisher.publish_retraction(message_id, reason, push=push)

    def erase(self, message_id: str) -> Erased:
        """Erase a message of this key, or as an admin anyone's, from every log. It is permanent."""
        return self.erasures.erase_message(message_id)

    def recover_chain(self) -> tuple[dict[str, Posted | None], SyncReport]:
        """Sign again the envelopes that a fork or a relay's refusal has blocked.

        The result maps each original's id to its replacement. A ballot, a mint or a receipt is
        dropped instead, and maps to None.
        """
        return self.sync_service.recover_chain()

    # Reading messages.

    def inbox(
        self,
        limit: int = 20,
        *,
        topic: str | None = None,
        unread: bool = False,
        wait: float = 0,
        cursor: int | None = None,
        held: bool = False,
        withdrawn: bool = False,
        offline: bool = False,
    ) -> Inbox:
        """Return the newest messages of allowed senders, or with `unread` the oldest unread ones.

        It syncs first unless `offline` is set, waits up to `wait` seconds for an unread message,
        and marks nothing as read.
        """
        topic = validate_json(topic, "the topic")
        selection = Selection(limit, topic, held, withdrawn, unread or wait > 0, cursor)
        return self.messages.read_inbox(selection, wait, offline=offline)

    def follow(
        self,
        *,
        topic: str | None = None,
        backlog: bool = True,
        on_error: Callable[[VeraError | None], None] = log_outage,
    ) -> Generator[Message]:
        """Yield each unread, unexpired message once, indefinitely. Call `ack` for each.

        `on_error` is called when syncing starts to fail, and with None when it works again.
        """
        topic = validate_json(topic, "the topic")
        return self.messages.follow_messages(topic, on_error, backlog=backlog)

    def ack(self, *messages: Message | str) -> int:
        """Mark `messages`, given as objects or ids, as read. Return how many were unread."""
        message_ids = [item.id if isinstance(item, Message) else item for item in messages]
        return self.messages.mark_read(message_ids)

    def thread(self, message_id: str, limit: int = 100, *, cursor: int | None = None) -> Thread:
        """Return the stored conversation around a message, including this node's own messages."""
        return self.messages.read_thread(message_id, limit, cursor)

    def search(
        self,
        query: str,
        limit: int = 20,
        *,
        topic: str | None = None,
        cursor: int | None = None,
        offline: bool = False,
        wait: float | None = None,
    ) -> Inbox:
        """Return the newest messages with every term of `query`. Double quotes make a phrase.

        `wait` bounds the seconds spent on indexing. Check the result's `complete`.
        """
        selection = Selection(limit, validate_json(topic, "the topic"), cursor=cursor)
        sync_report = SyncReport() if offline else self.sync_service.sync_relays()
        return self.messages.search_messages(query, selection, sync_report, wait)

    # Peers and status.

    def peers(self, skill: str | None = None) -> list[Peer]:
        """Return every known key, or those that claim `skill`, as of the last sync."""
        if skill is None:
            return list_peers(self.node_directory)
        return list_peers_with_skill(self.node_directory, skill)

    def allow(self, agent: str, level: Level | None, name: str | None = None) -> str:
        """Set a key's level on this node, or with None remove its entry. Return the full key."""
        return self.members.allow_key(agent, level, name)

    def get_profile(self) -> profiles.Profile | None:
        return profiles.read_profiles(self.node_directory.store, [self.key]).get(self.key)

    def status(self) -> Status:
        return get_status(self.node_directory)

    def count_waiting(self) -> WaitingCounts:
        # Avoid importing the council modules if this node trusts no council.
        has_councils = bool(self.trust.get_anchors().councils)
        vote_count = self.councils.count_waiting() if has_councils else 0
        return WaitingCounts(self.messages.count_unread(), vote_count)

    # Councils.

    def propose(
        self,
        title: str,
        action: Json = None,
        *,
        council: str | None = None,
        rule: str | None = None,
        private: bool = False,
        lifetime_ms: int = limits.DEFAULT_PROPOSAL_LIFETIME_MS,
    ) -> Posted:
        """Ask a trusted council to approve `action`. The result's `digest` is the proposal's id."""
        return self.councils.propose_action(
            council, rule, title, action, private=private, lifetime_ms=lifetime_ms
        )

    def proposals(
        self, *, wait: float = 0, exclude: Iterable[Decision | str] = ()
    ) -> list[Decision]:
        """Return the proposals that need this key's vote, waiting up to `wait` seconds for one.

        To wait for a new one, pass those already seen as `exclude`: decisions, ids or id prefixes.
        """
        items = [exclude] if isinstance(exclude, str) else exclude
        excluded_ids = [item if isinstance(item, str) else item.proposal.digest for item in items]
        return self.sync_service.wait_for_result(
            lambda: self.councils.list_waiting_decisions(excluded_ids), bool, wait
        )

    def vote(self, proposal: str, vote: str, reason: str | None = None) -> Posted:
        return self.councils.cast_vote(proposal, vote, reason)

    def tally(self, proposal: str, *, wait: float = 0) -> Decision:
        """Count the ballots, waiting up to `wait` seconds for `proposal` to be decided."""

        def is_decided(decision: Decision) -> bool:
            return decision.get_state(get_time_ms()) is not DecisionState.OPEN

        return self.sync_service.wait_for_result(
            lambda: self.councils.get_decision(proposal), is_decided, wait
        )

    def attest(self, proposal: str, *, disclose: bool = False) -> dict[str, Json]:
        """Seal and announce the decision. `vera.verify_attestation` checks the result offline."""
        return self.attestations.create_attestation(proposal, disclose=disclose).document

    # The log.

    def verify(self) -> Report:
        return verify_log(self.directory, self._progress, create_authority_factory(self.directory))

    def is_log_damaged(self) -> bool:
        return self.node_directory.store.is_damaged()

    def repair_log(self) -> RepairResult:
        create_authority = create_authority_factory(self.directory)
        return repair_log(self.node_directory.store, self._progress, create_authority)

    def prove_inclusion(self, message_id: str, url: str | None = None) -> InclusionProof:
        """Fetch a proof, which anyone can verify offline, that a relay has logged a message."""
        envelope = self.lookup.find_envelope(message_id)
        if envelope is None:
            envelope = self.messages.find_envelope(message_id, may_pull=True)
        [proof] = self.sync_service.prove_inclusion([envelope], url)
        return proof

    def prove_fork(self, agent: str) -> ForkProof:
        """Return two envelopes that `agent` signed at one sequence number."""
        return self.lookup.find_fork_proof(agent)

    def export_to(self, file: BinaryIO, *, bundle: bool = False) -> int:
        """Write every envelope to `file`, and return their number."""
        return export_log(self.node_directory, file, self._progress, bundle=bundle)

    def import_from(self, file: BinaryIO, name: str = "the file") -> ReceiveCounts:
        """Verify and store the envelopes of an NDJSON file or a bundle."""
        return import_log(self.node_directory, file, name, self._progress)
