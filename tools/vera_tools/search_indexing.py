"""Keeps the search index up to date in a long-running process."""

import asyncio
import sqlite3
from functools import partial

from vera import AsyncNode, VeraError

_STEP_DELAY_SECONDS = 0.01
_IDLE_DELAY_SECONDS = 2


async def maintain_search_index(node: AsyncNode, *, may_create: bool) -> None:
    """Index messages in short steps, the newest first. Runs until it is cancelled.

    Without `may_create`, this waits for the directory's first search.
    """
    index_batch = partial(node.blocking.messages.update_search_index, 0, may_create=may_create)
    while True:
        try:
            is_idle = await node.run(index_batch)
        except VeraError, OSError, sqlite3.DatabaseError:
            is_idle = True  # The next search reports the same error.
        await asyncio.sleep(_IDLE_DELAY_SECONDS if is_idle else _STEP_DELAY_SECONDS)
