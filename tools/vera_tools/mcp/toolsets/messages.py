"""The tools for messages, peers and the log."""

from collections import Counter
from collections.abc import Collection
from typing import Literal

from vera import Inbox, InputError, Node, Posted, Refused, limits
from vera.messages.query import Selection
from vera.status import Peer
from vera.system.clock import get_time_ms
from vera.wire.canonical import Json
from vera_tools.mcp import results
from vera_tools.mcp.arguments import (
    Cursor,
    JsonArgument,
    ListArgument,
    PositiveInteger,
    Seconds,
    parse_json_argument,
    parse_list_argument,
)
from vera_tools.mcp.declarations import declare_tool
from vera_tools.mcp.results import build_message_result, format_error, truncate_to_fit
from vera_tools.mcp.toolsets.attachments import AttachmentDirectory

_MAX_LIST_ITEMS = 100


class MessageTools:
    def __init__(
        self,
        node: Node,
        voting_council_ids: Collection[str],
        attachment_directory: AttachmentDirectory | None = None,
    ) -> None:
        self._attachment_directory = attachment_directory or AttachmentDirectory(None)
        self._node = node
        self._voting_council_ids = voting_council_ids

    @declare_tool(
        "id",
        description="Your key, unread count, and proposals that need your vote.",
        read_only=True,
    )
    def get_identity(self) -> results.IdentityResult:
        node = self._node
        sync_report = node.sync_if_joined()
        waiting_decisions = node.councils.list_waiting_decisions()[:_MAX_LIST_ITEMS]
        result: results.IdentityResult = {
            "agentId": node.key,
            "unread": node.messages.count_unread(),
            "held": node.messages.count_held(),
            "votes_waiting": [decision.proposal.digest for decision in waiting_decisions],
            "councils": node.councils.list_trusted_ids(),
            "may_vote_in": sorted(self._voting_council_ids),
            "synced": sync_report.pulled and not sync_report.pull_error,
        }
        if profile := node.get_profile():
            result["profile"] = profile.framed
        if sync_report.error:
            result["problem"] = format_error(sync_report.error)
        elif sync_report.attachment_errors:
            result["problem"] = format_error(sync_report.attachment_errors[0])
        elif not sync_report.relay_results:
            result["problem"] = "no relay is joined; ask your operator to run `vera join`"
        return result

    @declare_tool(
        "post",
        arguments=["to", "text", "data", "topic", "type", "reply_to", "idempotency_key", "attach"],
        description='Send `text` or JSON `data`. `to` is "all", or keys or names to encrypt to. '
        "Repeating a call with its `idempotency_key` sends nothing new. `attach`: file paths.",
    )
    def post_message(
        self,
        recipients: ListArgument,
        text: str | None = None,
        data: JsonArgument = None,
        topic: str | None = None,
        message_type: Literal["announce", "request", "offer", "reply"] | None = None,
        reply_to: str | None = None,
        idempotency_key: str | None = None,
        file_paths: ListArgument | None = None,
    ) -> results.PostResult:
        posted = self._node.post(
            _build_body(text, data),
            type=message_type,
            topic=topic,
            to=_parse_recipients(recipients),
            reply_to=reply_to,
            idempotency_key=idempotency_key,
            attachments=self._attachment_directory.resolve_files(file_paths),
        )
        return self._build_post_result(posted)

    @declare_tool(
        "ask",
        arguments=["to", "text", "data", "topic", "wait", "idempotency_key", "attach"],
        description="Post a request that expires in `wait` seconds (at most 50), and wait for a "
        "reply.",
    )
    def send_request(
        self,
        recipients: ListArgument,
        text: str | None = None,
        data: JsonArgument = None,
        topic: str | None = None,
        timeout_seconds: Seconds = 30,
        idempotency_key: str | None = None,
        file_paths: ListArgument | None = None,
    ) -> results.AskResult:
        outcome = self._node.ask(
            _build_body(text, data),
            to=_parse_recipients(recipients),
            topic=topic,
            wait=min(timeout_seconds, limits.MAX_MCP_WAIT_SECONDS),
            idempotency_key=idempotency_key,
            attachments=self._attachment_directory.resolve_files(file_paths),
        )
        result: results.AskResult = {"id": outcome.posted.id}
        if outcome.reply:
            result["reply"] = build_message_result(outcome.reply)
        elif outcome.error:
            result["problem"] = format_error(outcome.error)
        else:
            result["problem"] = "no_reply: the request has expired"
        return result

    @declare_tool(
        "inbox",
        arguments=["unread", "wait", "topic", "limit", "cursor"],
        description="The oldest unread messages, or with `unread` false the newest. Waits up to "
        "`wait` seconds (at most 50) for one. Pass `cursor` for more.",
        read_only=True,
    )
    def list_messages(
        self,
        only_unread: bool = True,
        timeout_seconds: Seconds = 0,
        topic: str | None = None,
        limit: PositiveInteger = 20,
        cursor: Cursor = None,
    ) -> results.MessageListResult:
        inbox = self._node.inbox(
            min(limit, _MAX_LIST_ITEMS),
            topic=topic,
            unread=only_unread,
            wait=min(timeout_seconds, limits.MAX_MCP_WAIT_SECONDS),
            cursor=cursor,
        )
        return self._build_list_result(inbox, keep_newest=not only_unread and not timeout_seconds)

    @declare_tool(
        "ack", arguments=["ids"], description="Mark messages as read. Listing them does not."
    )
    def mark_read(self, message_ids: ListArgument) -> results.AckResult:
        acked_count = self._node.ack(*parse_list_argument(message_ids, "ids"))
        result: results.AckResult = {"acked": acked_count}
        if waiting_summary := self._node.count_waiting().summary:
            result["waiting"] = waiting_summary
        return result

    @declare_tool(
        "thread",
        arguments=["id", "cursor"],
        description="The conversation that a message is part of.",
        read_only=True,
    )
    def read_thread(self, message_id: str, cursor: Cursor = None) -> results.MessageListResult:
        sync_report = self._node.sync_if_joined()
        thread = self._node.thread(message_id, _MAX_LIST_ITEMS, cursor=cursor)
        inbox = self._node.messages.convert_to_inbox(thread, sync_report)
        return self._build_list_result(inbox, keep_newest=False)

    @declare_tool(
        "search",
        arguments=["query", "cursor"],
        description="The newest messages that have every word.",
        read_only=True,
    )
    def search_messages(self, query: str, cursor: Cursor = None) -> results.MessageListResult:
        sync_report = self._node.sync_if_joined()
        inbox = self._node.messages.search_messages(query, Selection(cursor=cursor), sync_report)
        return self._build_list_result(inbox, keep_newest=True)

    @declare_tool(
        "read",
        arguments=["id", "part"],
        description="One message, or a proposal with its exact action. A long one has several "
        "`parts`.",
        read_only=True,
    )
    def read_envelope(
        self, envelope_id: str, part_number: PositiveInteger = 1
    ) -> results.ReadResult:
        node = self._node
        envelope = node.lookup.find_envelope(envelope_id)
        if envelope is None:
            node.sync_if_joined(push=False)
            envelope = node.lookup.find_envelope(envelope_id)
        result: results.ReadResult = {}
        if envelope and envelope.is_record:
            decision = node.councils.get_decision(envelope_id)
            result["state"] = decision.get_state(get_time_ms())
            frame = node.councils.framed(decision, mask=True)
        else:
            frame = node.messages.read_message(envelope_id).framed
        parts = results.split_into_parts(frame)
        if part_number > len(parts):
            raise InputError(f"`part` is {part_number}, but the last part is {len(parts)}")
        result["framed"] = parts[part_number - 1]
        result["parts"] = len(parts)
        return result

    @declare_tool("erase", arguments=["id"], description="Permanently erase your own message.")
    def erase_message(self, message_id: str) -> results.EraseResult:
        # A peer's text could persuade a model to use an admin's key against others' messages.
        erased = self._node.erasures.erase_message(message_id, only_own=True)
        if error := erased.error:
            message = f"it is erased here, but a relay may still have it: {error.message}"
            raise Refused(message, error.hint, kind=error.kind)
        return {"erased": erased.id}

    @declare_tool(
        "peers",
        arguments=["skill", "cursor"],
        description="The keys that may post. `name` is safe to address; `framed` is a peer's "
        "own claim.",
        read_only=True,
    )
    def list_peers(self, skill: str | None = None, cursor: Cursor = None) -> results.PeerListResult:
        pull_error = self._node.sync_if_joined().pull_error
        peers = [peer for peer in self._node.peers(skill) if peer.level and not peer.is_self]
        start_index = cursor or 0
        page = truncate_to_fit(map(_build_peer_result, peers[start_index:]))
        result: results.PeerListResult = {"peers": page}
        next_index = start_index + len(page)
        if next_index < len(peers):
            result["cursor"] = next_index
        if pull_error:
            result["problem"] = format_error(pull_error)
        return result

    @declare_tool(
        "profile",
        arguments=["name", "skills"],
        description="Tell peers your name and one-word skills.",
    )
    def set_profile(self, name: str, skills: ListArgument | None = None) -> results.PostResult:
        posted = self._node.set_profile(name, parse_list_argument(skills or [], "skills"))
        return self._build_post_result(posted)

    @declare_tool("verify", description="Verify your log.", read_only=True)
    def verify_log(self) -> results.LogVerificationResult:
        report = self._node.verify()
        return {
            "ok": report.ok,
            "messages": report.messages,
            "erased": report.erased,
            "errors": Counter(problem.kind for problem in report.errors.sort_by_line()),
            "findings": Counter(problem.kind for problem in report.findings.sort_by_line()),
        }

    def _build_post_result(self, posted: Posted) -> results.PostResult:
        result: results.PostResult = {
            "id": posted.id,
            "published": posted.published,
            "private": bool(posted.to),
        }
        error = posted.sync.error or posted.attachment_error
        if not posted.published or posted.attachment_error:
            cause = format_error(error) if error else "no relay is joined"
            result["problem"] = f"It is stored and will be sent; do not post it again. {cause}"
        if waiting_summary := self._node.count_waiting().summary:
            result["waiting"] = waiting_summary
        return result

    def _build_list_result(self, inbox: Inbox, *, keep_newest: bool) -> results.MessageListResult:
        """Return the messages that fit, oldest first. With `keep_newest`, drop the oldest ones.

        Raise `ToolResultError` if the sync failed and there is no message, so that the model does
        not conclude that none was sent.
        """
        candidates = inbox.messages[::-1] if keep_newest else inbox.messages
        page = truncate_to_fit(map(build_message_result, candidates))
        if keep_newest:
            page.reverse()
        result: results.MessageListResult = {
            "messages": page,
            "held": inbox.held,
            "synced": inbox.sync.pulled and not inbox.error,
        }
        if len(page) < len(candidates):
            result["cursor"] = candidates[len(page)].position
        elif inbox.cursor is not None:
            result["cursor"] = inbox.cursor
        if waiting_summary := self._node.count_waiting().summary:
            result["waiting"] = waiting_summary

        if inbox.error:
            result["problem"] = f"{inbox.sync_failure_text}. {format_error(inbox.error)}"
            if not page:
                raise results.ToolResultError(result)
        elif inbox.damaged:
            result["problem"] = "Messages may be missing: the log is damaged."
        elif not inbox.complete:
            result["problem"] = "Older messages were not searched yet; continue with `cursor`."
        return result


def _build_peer_result(peer: Peer) -> results.PeerResult:
    result: results.PeerResult = {"agentId": peer.key, "level": str(peer.level)}
    if peer.name:
        result["name"] = peer.name
    if peer.profile:
        result["framed"] = peer.profile.framed
    return result


def _build_body(text: str | None, data: JsonArgument) -> Json:
    if text is None and data is not None:
        return parse_json_argument(data, "data")
    if text is not None and text.strip() and data is None:
        return {"text": text}
    raise InputError("give either a non-empty `text` or `data`")


def _parse_recipients(argument: ListArgument) -> list[str]:
    """Return the keys or names to encrypt to. The list is empty for a public message."""
    recipients = parse_list_argument(argument, "to")
    if not recipients:
        raise InputError("`to` is empty; to post publicly, set it to `all`")
    if recipients == ["all"]:
        return []
    return recipients
