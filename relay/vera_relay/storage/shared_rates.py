"""Shares the rate limits of a relay's processes through `vera_rate_buckets`, in the background."""

import asyncio
import logging
import time
from collections.abc import Mapping

from vera import limits
from vera.errors import StoreError
from vera_relay.rate_limit import RateLimiter
from vera_relay.storage.postgres import Database

# The database's clock is the only one that the processes share.
_NOW = "extract(epoch FROM now())::float8"
# The order of the rows prevents a deadlock between two processes. For an array of any type but
# text, asyncpg would query the catalog and set `jit`, which behind a pooler stays in a session.
_ADD_CHARGES = f"""INSERT INTO vera_rate_buckets AS bucket
    SELECT limiter, decode(client, 'hex'), {_NOW} + seconds::float8
    FROM unnest($1::text[], $2::text[], $3::text[]) AS charge (limiter, client, seconds)
    ORDER BY limiter, client
    ON CONFLICT (limiter, client)
    DO UPDATE SET full_at = excluded.full_at + greatest(bucket.full_at - {_NOW}, 0)"""
_SELECT_BUCKETS = f"""WITH deleted AS (
    DELETE FROM vera_rate_buckets WHERE (limiter, client) IN (
        SELECT limiter, client FROM vera_rate_buckets WHERE full_at <= {_NOW}
        FOR UPDATE SKIP LOCKED))
    SELECT limiter, client, full_at - {_NOW} FROM vera_rate_buckets WHERE full_at > {_NOW}
    ORDER BY full_at DESC LIMIT {limits.MAX_SHARED_RATE_BUCKETS}"""

logger = logging.getLogger("vera.relay")


class SharedRates:
    def __init__(self, database: Database, limiters: Mapping[str, RateLimiter]) -> None:
        self._database = database
        self._limiters = {name: limiter for name, limiter in limiters.items() if limiter.is_enabled}
        for limiter in self._limiters.values():
            limiter.start_recording()

    async def exchange_periodically(self) -> None:
        while True:
            await asyncio.sleep(limits.RATE_EXCHANGE_SECONDS)
            try:
                await self.exchange_charges()
            except StoreError as error:  # Each process still applies the limits by itself.
                logger.debug("rate limits are not shared: %s", error)

    async def exchange_charges(self) -> None:
        """Add this process's new charges to the shared buckets, and adopt their totals."""
        if not self._limiters:
            return
        charges = [
            (name, client.encode(errors="surrogatepass").hex(), str(seconds))
            for name, limiter in self._limiters.items()
            for client, seconds in limiter.pop_recorded_charges().items()
        ]
        if charges:
            await self._database.execute_statement(_ADD_CHARGES, *zip(*charges, strict=True))
        rows = await self._database.fetch_rows(_SELECT_BUCKETS)
        now = time.monotonic()
        for name, client, refill_seconds in rows:
            if limiter := self._limiters.get(name):
                limiter.merge_bucket(client.decode(errors="surrogatepass"), now + refill_seconds)
