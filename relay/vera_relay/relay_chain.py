"""Signs records into the log with the relay's own key."""

import asyncio

from vera.system.clock import get_time_ms
from vera.wire.envelope import Draft, Envelope, sign_draft
from vera_relay.errors import RequestError
from vera_relay.sequencer import Sequencer
from vera_relay.storage.factory import RelayStorage


class RelayChain:
    """A caller holds `lock` from its check of the log until `append_draft` returns.

    If another process of this relay appends in between, the chain would fork, so the append fails
    and the caller checks the log again.
    """

    def __init__(self, storage: RelayStorage, sequencer: Sequencer) -> None:
        self.lock = asyncio.Lock()
        self._signer = storage.signer
        self._log = storage.log.local
        self._sequencer = sequencer

    async def append_draft(self, draft: Draft, timestamp_ms: int | None = None) -> Envelope:
        last_seq, last_link = self._log.get_chain_tip(self._signer.key)
        timestamp_ms = timestamp_ms or get_time_ms()
        envelope = sign_draft(draft, self._signer, last_seq + 1, last_link, timestamp_ms)
        [result] = await self._sequencer.submit_envelopes([envelope])
        if result.reason:
            detail = f"the record could not be appended: {result.reason}"
            raise RequestError(503, "busy", detail, retry_after_seconds=1)
        return envelope
