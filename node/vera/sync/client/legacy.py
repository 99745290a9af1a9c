"""The client for the two other implementations of agent-commons/1, which have only `/messages`.

One serves the newest page after a cursor, and reports in `total` how many messages matched. The
other serves the oldest page in the order of the senders' timestamps, and sets `truncated` when it
stops listing at 1,000 messages.
"""

import io
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from vera import limits
from vera.errors import Invalid
from vera.log.line_reader import read_chunks
from vera.sync.client.protocol import Page, PublishResult, RelayClient
from vera.system.clock import get_time_ms
from vera.text.escaping import quote_untrusted
from vera.text.formatting import format_count
from vera.wire.bundle import BundleParser
from vera.wire.canonical import Json, to_safe_integer
from vera.wire.envelope import ID_PATTERN, Envelope

# An envelope that is refused for one of these reasons never becomes acceptable.
_PERMANENT_REASONS = ("seq_not_increasing", "bad_pow", "bad_sig", "too_large", "body_too_large")


class _Feed(NamedTuple):
    """One response of `GET /messages`."""

    lines: list[bytes]
    cursor: str | None
    total_count: int | None
    is_truncated: bool


class LegacyClient(RelayClient):
    def fetch_pages(self, cursor: str | None, wait_seconds: int = 0) -> Iterator[Page]:
        feed = self._fetch_feed(cursor)
        if feed.total_count is None:
            yield from self._fetch_oldest_first(feed)
            return
        line_count = len(feed.lines)
        out_of_reach = None
        if feed.total_count > line_count:
            skipped_text = format_count(feed.total_count - line_count, "older message")
            out_of_reach = f"it serves only its newest page, and skipped {skipped_text}"
        yield Page(feed.lines, feed.cursor or cursor, line_count, line_count, out_of_reach)

    def publish_envelopes(self, envelopes: Sequence[Envelope]) -> Iterator[PublishResult]:
        transport = self.connection.transport
        headers = {"Content-Type": "application/json"}
        for envelope in envelopes:
            response = transport.send_request("/messages", envelope.line, headers)
            body = response.parse_json()
            reason = body.get("reason")
            if body.get("ok") is True and body.get("id") == envelope.id:
                yield PublishResult(None if body.get("accepted") is True else "duplicate")
            elif response.status == 401 or not isinstance(reason, str) or reason == "duplicate":
                raise self.connection.build_response_error(response, "the result of a post")
            else:
                yield _parse_refusal(reason, body, envelope)

    def _fetch_oldest_first(self, feed: _Feed) -> Iterator[Page]:
        """Yield `feed` and the pages that follow it.

        The pages have no cursor to save: a later message with an old timestamp would sort before
        that cursor, and would never be fetched.
        """
        visited_cursors: set[str] = set()
        line_count = 0
        while feed.lines and len(visited_cursors) < limits.MAX_LEGACY_PAGES:
            if feed.cursor is None or feed.cursor in visited_cursors:
                break
            visited_cursors.add(feed.cursor)
            line_count += len(feed.lines)
            yield Page(feed.lines, None, line_count, line_count)
            feed = self._fetch_feed(feed.cursor)
        out_of_reach = None
        if feed.lines or feed.is_truncated:
            listed_text = format_count(line_count, "message")
            out_of_reach = f"it lists only its first {listed_text}, and has more"
        yield Page(feed.lines, None, line_count, line_count, out_of_reach)

    def _fetch_feed(self, cursor: str | None) -> _Feed:
        path = f"/messages?limit={limits.MAX_PAGE_ENVELOPES}"
        if cursor:
            path += f"&since={cursor}"
        response = self.connection.send_get(path, max_bytes=limits.MAX_LEGACY_RESPONSE_BYTES)
        parser = BundleParser(read_chunks(io.BytesIO(response.body), len(response.body)))
        try:
            lines = list(islice(parser, limits.MAX_BATCH_LINES))
            metadata = parser.parse_remainder()
        except Invalid:
            raise self.connection.build_response_error(response, "a feed") from None
        if response.status != 200 or not _is_feed_metadata(metadata):
            raise self.connection.build_response_error(response, "a feed")
        return _Feed(
            lines,
            _parse_cursor(metadata.get("cursor")),
            to_safe_integer(metadata.get("total")),
            metadata.get("truncated") is True,
        )


def _is_feed_metadata(value: Json) -> bool:
    """Return whether `value` is a successful feed from which the messages were removed."""
    return isinstance(value, dict) and value.get("ok") is True and value.get("messages") == []


def _parse_cursor(value: Json) -> str | None:
    if isinstance(value, str) and ID_PATTERN.fullmatch(value):
        return value
    return None


def _parse_refusal(reason: str, body: dict[str, Json], envelope: Envelope) -> PublishResult:
    if reason == "bad_ts":
        age_seconds = (get_time_ms() - envelope.ts) // 1000
        detail = (
            "the relay's maximum message age is 5 minutes, "
            f"and this one is {age_seconds:,} s old by the local clock"
        )
        return PublishResult(reason, detail, is_permanent=True)
    if reason == "blocked" and body.get("reasons") == ["clock_skew"]:
        detail = "the local clock is more than 5 minutes ahead of the relay's"
        return PublishResult("clock_skew", detail)
    return PublishResult(reason, quote_untrusted(reason), is_permanent=reason in _PERMANENT_REASONS)
