"""Runs a request that checks the log and then appends to the relay's own chain."""

import asyncio
from collections.abc import Awaitable, Callable

from aiohttp import web

from vera_relay.errors import RequestError
from vera_relay.http.responses import build_error_response
from vera_relay.relay_chain import RelayChain

type _Attempt = Callable[[], Awaitable[web.Response]]


async def run_chain_request(
    chain: RelayChain, check_and_append: _Attempt, max_attempts: int
) -> web.Response:
    """Call `check_and_append` under the lock, and again if another process appends first."""
    # Even if the client disconnects, the lock must be held until the record is in the log.
    return await asyncio.shield(_retry_under_lock(chain, check_and_append, max_attempts))


async def _retry_under_lock(
    chain: RelayChain, check_and_append: _Attempt, max_attempts: int
) -> web.Response:
    async with chain.lock:
        for _ in range(max_attempts):
            try:
                return await check_and_append()
            except RequestError as error:
                # asyncio would log an exception from a shielded task whose client has left.
                response = build_error_response(error)
                if error.reason != "busy":
                    break
        return response
