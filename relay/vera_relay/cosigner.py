"""Collects witness cosignatures in the background, so that no acknowledgement waits for one."""

import asyncio
import logging
import time
from collections import OrderedDict
from dataclasses import dataclass, field
from urllib.parse import urlsplit

import aiohttp

from vera import limits
from vera.errors import InputError, Invalid, StoreError
from vera.system.backoff import Backoff
from vera.text.escaping import quote_untrusted
from vera.transparency.checkpoint import Checkpoint, parse_witness_key
from vera.wire.signed_notes import Note, Verifier, encode_base64, parse_decimal
from vera.wire.url import is_loopback, normalize_relay_url
from vera_relay.checkpoint_signer import CheckpointSigner

# Within one interval every witness receives the same checkpoint, so one note holds all signatures.
_INTERVAL_SECONDS = 0.5
_INITIAL_RETRY_SECONDS = 1
_MAX_RETRY_SECONDS = 30
_MAX_CACHED_CHECKPOINTS = 64

logger = logging.getLogger("vera.relay")


@dataclass(eq=False)
class Witness:
    verifier: Verifier
    url: str
    assumed_size: int = 0  # This relay's record of the size that the witness last cosigned.
    last_cosigned: CosignedCheckpoint | None = None
    last_error: str | None = None


@dataclass(eq=False)
class CosignedCheckpoint:
    checkpoint: Checkpoint
    cosignatures: dict[Witness, tuple[str, bytes]] = field(default_factory=dict)

    def format_note(self) -> str:
        note = self.checkpoint.note
        return str(Note(note.text, (*note.signatures, *self.cosignatures.values())))


def parse_witness(text: str) -> Witness:
    verifier_key, separator, url_suffix = text.strip().partition("@http")
    if not separator:
        raise InputError("a witness is given as VERIFIER_KEY@URL", "`vera witness` prints it")
    return Witness(parse_witness_key(verifier_key), normalize_relay_url(f"http{url_suffix}"))


class Cosigner:
    def __init__(self, checkpoint_signer: CheckpointSigner, witnesses: list[Witness]) -> None:
        self.witnesses = witnesses
        self._checkpoint_signer = checkpoint_signer
        self._checkpoints_by_size: OrderedDict[int, CosignedCheckpoint] = OrderedDict()
        self._selected_at = 0.0

    def format_latest_note(self) -> str:
        """Return the latest checkpoint, with any cosignatures that it has received."""
        checkpoint = self._checkpoint_signer.get_latest_checkpoint()
        cosigned = self._checkpoints_by_size.get(checkpoint.size)
        return cosigned.format_note() if cosigned else str(checkpoint)

    def format_witnessed_notes(self) -> list[str]:
        """Return the last checkpoint that each witness cosigned, without duplicates."""
        checkpoints = dict.fromkeys(witness.last_cosigned for witness in self.witnesses)
        return [cosigned.format_note() for cosigned in checkpoints if cosigned]

    async def collect_cosignatures(self, witness: Witness) -> None:
        """Submit each new checkpoint to `witness` until cancelled."""
        timeout = aiohttp.ClientTimeout(total=limits.MAX_WITNESS_RESPONSE_SECONDS)
        use_proxy = not is_loopback(urlsplit(witness.url).hostname or "")
        backoff = Backoff(_INITIAL_RETRY_SECONDS, _MAX_RETRY_SECONDS)
        renew_at = 0.0
        async with aiohttp.ClientSession(timeout=timeout, trust_env=use_proxy) as session:
            while True:
                delay_seconds = _INTERVAL_SECONDS
                candidate = self._select_checkpoint()
                if candidate is not witness.last_cosigned or time.monotonic() >= renew_at:
                    error = await self._request_cosignature(session, witness, candidate)
                    if error and error != witness.last_error:
                        logger.warning("witness %s: %s", witness.url, error)
                    witness.last_error = error
                    if error:
                        renew_at = 0.0
                        delay_seconds = backoff.get_next_delay()
                    else:
                        renew_at = time.monotonic() + limits.MAX_WITNESS_RENEWAL_SECONDS
                        backoff.reset_delay()
                # The tasks of all witnesses wake at the same interval boundary.
                await asyncio.sleep(delay_seconds - time.monotonic() % _INTERVAL_SECONDS)

    def _select_checkpoint(self) -> CosignedCheckpoint:
        """Return the checkpoint that all witnesses receive in the current interval."""
        checkpoints = self._checkpoints_by_size
        now = time.monotonic()
        if not checkpoints or now - self._selected_at > _INTERVAL_SECONDS / 2:
            self._selected_at = now
            latest = self._checkpoint_signer.get_latest_checkpoint()
            checkpoints.setdefault(latest.size, CosignedCheckpoint(latest))
            if len(checkpoints) > _MAX_CACHED_CHECKPOINTS:
                checkpoints.popitem(last=False)
        return next(reversed(checkpoints.values()))

    async def _request_cosignature(
        self, session: aiohttp.ClientSession, witness: Witness, candidate: CosignedCheckpoint
    ) -> str | None:
        """Add the cosignature of `witness` to `candidate`. Return an error message on failure."""
        checkpoint = candidate.checkpoint
        try:
            status, body = await self._post_checkpoint(session, witness, checkpoint)
            if status == 409:  # The body is the size that the witness last cosigned.
                witness.assumed_size = parse_decimal(body.removesuffix("\n"))
                status, body = await self._post_checkpoint(session, witness, checkpoint)
            if status != 200:
                return f"HTTP {status} {quote_untrusted(body.strip())}"
            note = Note.parse(f"{checkpoint.note.text}\n{body}").filter_signatures(witness.verifier)
            if note.verify_signature_time(witness.verifier) is None:
                return f"the response has no signature by the configured key {witness.verifier}"
        except (aiohttp.ClientError, OSError, Invalid, StoreError) as error:
            return quote_untrusted(str(error) or type(error).__name__)
        candidate.cosignatures[witness] = note.signatures[0]
        witness.assumed_size = checkpoint.size
        witness.last_cosigned = candidate
        return None

    async def _post_checkpoint(
        self, session: aiohttp.ClientSession, witness: Witness, checkpoint: Checkpoint
    ) -> tuple[int, str]:
        """Return the status and body of the response to `POST /add-checkpoint`."""
        old_size = witness.assumed_size
        if old_size > checkpoint.size:
            witness.assumed_size = 0
            message = f"the witness cosigned {old_size} lines, but the log has {checkpoint.size}"
            raise Invalid("rollback", message)
        hashes = self._checkpoint_signer.build_consistency_proof(old_size, checkpoint.size)
        lines = [f"old {old_size}", *map(encode_base64, hashes), "", str(checkpoint)]
        request_body = "\n".join(lines).encode()
        url = f"{witness.url}/add-checkpoint"
        async with session.post(url, data=request_body, allow_redirects=False) as response:
            return response.status, await _read_response_text(response)


async def _read_response_text(response: aiohttp.ClientResponse) -> str:
    max_bytes = limits.MAX_WITNESS_REQUEST_BYTES
    body = b""
    async for chunk in response.content.iter_any():
        body += chunk
        if len(body) > max_bytes:
            raise Invalid("reply_too_large", f"the response exceeds {max_bytes:,} bytes")
    return body.decode(errors="replace")
