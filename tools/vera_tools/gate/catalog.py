"""Reads a server's lists, and keeps its current tool definitions."""

import asyncio
import json
import logging
import time
from collections.abc import Awaitable, Callable
from functools import lru_cache
from hashlib import sha256
from math import inf

from vera import limits
from vera.text.escaping import quote_untrusted
from vera_tools.gate.jsonrpc import Message, NoResponseError, NotSentError, get_object, get_result
from vera_tools.gate.shapes import ITEM_SHAPES, find_mismatch, remove_null_fields

# Sends one list request with the given parameters, and returns the response.
type PageReader = Callable[[Message], Awaitable[Message]]

# What a model reads about a tool, and what a person confirms.
PINNED_FIELDS = ("name", "title", "description", "inputSchema", "outputSchema", "annotations")

logger = logging.getLogger("vera.gate")


@lru_cache(maxsize=1024)
def warn_once(message: str) -> None:
    logger.warning("%s", message)


async def fetch_list(read_page: PageReader, field: str) -> Message:
    """Return one result whose list `field` has the well-formed items of every page."""
    items = []
    params: Message = {}
    for _ in range(limits.MAX_UPSTREAM_PAGES):
        result = get_result(await read_page(params))
        if not isinstance(result.get(field), list):
            raise NoResponseError(f"the result has no list `{field}`")
        items += result[field]
        cursor = result.pop("nextCursor", None)
        if not cursor or cursor == params.get("cursor"):
            break
        params = {"cursor": cursor}
    else:
        warn_once(f"the server's {field} are cut off after {limits.MAX_UPSTREAM_PAGES} pages")

    valid_items = []
    for item in items:
        if mismatch := find_mismatch(item, ITEM_SHAPES[field]):
            name = quote_untrusted(item.get("name") if isinstance(item, dict) else item)
            warn_once(f"omitted {name} from the server's {field}: {mismatch} is missing or invalid")
        else:
            remove_null_fields(item, ITEM_SHAPES[field])
            valid_items.append(item)
    return result | {field: valid_items}


def compute_definition_digest(tool: Message) -> str:
    # RFC 8785 cannot encode the 64-bit bounds that some schemas have.
    definition = {name: tool[name] for name in PINNED_FIELDS if name in tool}
    return sha256(
        json.dumps(definition, sort_keys=True, separators=(",", ":")).encode()
    ).hexdigest()


def is_read_only(tool: Message) -> bool:
    return get_object(tool, "annotations").get("readOnlyHint") is True


class ToolCatalog:
    def __init__(self, read_page: PageReader, on_change: Callable[[], None]) -> None:
        self.tools: dict[str, Message] = {}
        self._read_page = read_page
        self._on_change = on_change
        self._digests: dict[str, str] = {}
        self._lock = asyncio.Lock()
        self._fetched_at = -inf  # When the request for `tools` was sent.
        self._invalidated_at = -inf

    def invalidate(self) -> None:
        self._invalidated_at = time.monotonic()

    def get_digest(self, name: str) -> str:
        if name not in self._digests:
            self._digests[name] = compute_definition_digest(self.tools[name])
        return self._digests[name]

    async def refresh(self, max_age_seconds: float) -> None:
        """Fetch the tools, unless they were requested within `max_age_seconds` and are valid."""
        oldest_time = max(time.monotonic() - max_age_seconds, self._invalidated_at)
        if self._fetched_at > oldest_time:
            return
        async with self._lock:
            if self._fetched_at > oldest_time:
                return
            try:
                async with asyncio.timeout(limits.MAX_UPSTREAM_START_SECONDS):
                    await self.fetch_tools(self._read_page)
            except TimeoutError:
                timeout_seconds = limits.MAX_UPSTREAM_START_SECONDS
                raise NotSentError(f"it listed no tools in {timeout_seconds} s") from None
            except NoResponseError as error:
                raise NotSentError(error.cause) from None  # The call itself was not sent.

    async def fetch_tools(self, read_page: PageReader) -> Message:
        """Return the result of `tools/list`, and keep its definitions."""
        requested_at = time.monotonic()
        result = await fetch_list(read_page, "tools")
        # Of two definitions with one name, only the first is pinned, so only that one is listed.
        tools: dict[str, Message] = {}
        for tool in result["tools"]:
            tools.setdefault(tool["name"], tool)
        if requested_at >= self._fetched_at:
            self._fetched_at = requested_at
            if tools != self.tools:
                self.tools = tools
                self._digests.clear()
                self._on_change()
        return result | {"tools": list(self.tools.values())}
