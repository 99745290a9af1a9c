"""A C2SP tlog-witness. It cosigns a checkpoint only if that extends the last one it cosigned."""

import logging
import sqlite3
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler

from vera import limits
from vera.directory.identity import Identity
from vera.directory.paths import has_identity
from vera.errors import InputError, Invalid, StoreError
from vera.system import files, sqlite
from vera.system.clock import get_time_ms
from vera.transparency import merkle
from vera.transparency.checkpoint import Checkpoint, get_log_verifier
from vera.wire import keys
from vera.wire.signed_notes import (
    LOG_SIGNATURE_TYPE,
    WITNESS_SIGNATURE_TYPE,
    Note,
    Verifier,
    decode_base64,
    parse_decimal,
)
from vera_relay.errors import RequestError
from vera_relay.http.request_body import UploadLimiter, UploadReservation, defer_continue_response
from vera_relay.http.responses import TEXT_MEDIA_TYPE
from vera_relay.http.runner import listen_on_port
from vera_relay.rate_limit import RateLimiter

MIGRATIONS = (
    "CREATE TABLE IF NOT EXISTS logs (origin TEXT PRIMARY KEY, checkpoint TEXT NOT NULL)",
)
_MAX_PROOF_HASHES = 63

logger = logging.getLogger("vera.witness")


@dataclass(frozen=True)
class WitnessInfo:
    url: str
    verifier: Verifier
    origins: list[str]


@dataclass(frozen=True)
class _CosignRequest:
    old_size: int
    proof: list[bytes]
    checkpoint: Checkpoint


def parse_log_key(text: str) -> Verifier:
    """Parse a vera relay's key, or any log's verifier key, whose name is the log's origin."""
    verifier = get_log_verifier(text) if keys.is_key(text) else Verifier.parse(text)
    if verifier.type != LOG_SIGNATURE_TYPE:
        raise InputError("that is a witness's key, not a log's", "give the relay's key")
    return verifier


@asynccontextmanager
async def serve_witness(
    directory: Path, host: str, port: int, name: str | None, logs: Sequence[Verifier]
) -> AsyncIterator[WitnessInfo]:
    """Run a witness of `logs` for the duration of the context."""
    witness_directory = directory / "witness"
    database_path = witness_directory / "witness.sqlite"
    if has_identity(witness_directory) and not database_path.exists():
        raise StoreError(
            f"{database_path} is missing, and without it this key could cosign two histories",
            f"put it back, or remove {witness_directory} to start with a new key",
        )
    files.make_directory(witness_directory)
    with closing(sqlite.open_versioned(database_path, MIGRATIONS)) as database:
        signer = Identity(witness_directory).signer
        name = name or f"vera-witness/{keys.abbreviate_key(signer.key)}"
        routes = _WitnessRoutes(database, signer, name, logs)
        async with listen_on_port(routes.create_application(), host, port) as url:
            yield WitnessInfo(url, routes.verifier, [log.name for log in logs])


class _WitnessRoutes:
    def __init__(
        self, database: sqlite3.Connection, signer: keys.Signer, name: str, logs: Sequence[Verifier]
    ) -> None:
        # Parsing the formatted key validates `name`.
        self.verifier = Verifier.parse(str(Verifier(name, WITNESS_SIGNATURE_TYPE, signer.key)))
        self._database = database
        self._signer = signer
        self._logs_by_origin = {log.name: log for log in logs}
        self._origins_by_hash = {sha256(log.name.encode()).hexdigest(): log.name for log in logs}
        self._uploads = UploadLimiter(RateLimiter(tokens_per_second=0))

    def create_application(self) -> web.Application:
        application = web.Application(middlewares=[_convert_errors])
        router = application.router
        router.add_post(
            "/add-checkpoint", self._add_checkpoint, expect_handler=defer_continue_response
        )
        router.add_get("/{origin_hash}/checkpoint", self._get_checkpoint, allow_head=False)
        return application

    async def _get_checkpoint(self, request: web.Request) -> web.Response:
        origin = self._origins_by_hash.get(request.match_info["origin_hash"])
        checkpoint = self._load_checkpoint(origin) if origin else None
        if checkpoint is None:
            raise web.HTTPNotFound
        return _build_text_response(200, str(checkpoint))

    async def _add_checkpoint(self, request: web.Request) -> web.Response:
        with UploadReservation(self._uploads) as reservation:
            body = await reservation.read_body(request, limits.MAX_WITNESS_REQUEST_BYTES)
        cosign_request = _parse_cosign_request(body)
        checkpoint = cosign_request.checkpoint
        log = self._logs_by_origin.get(checkpoint.origin)
        if log is None:
            return _build_text_response(404, "this witness is not configured for that origin\n")
        if not _is_signed_by(checkpoint.note, log):
            return _build_text_response(403, "the log's signature is missing or invalid\n")
        if cosign_request.old_size > checkpoint.size:
            return _build_text_response(400, "the old size is larger than the checkpoint's size\n")
        # The comparison and the update are one transaction, which commits before the response.
        self._database.execute("BEGIN IMMEDIATE")
        with self._database:
            return self._cosign_if_consistent(cosign_request, log)

    def _cosign_if_consistent(self, request: _CosignRequest, log: Verifier) -> web.Response:
        checkpoint = request.checkpoint
        previous = self._load_checkpoint(checkpoint.origin)
        old_size = previous.size if previous else 0
        old_root = previous.root if previous else merkle.EMPTY_ROOT
        if request.old_size != old_size:
            return _build_text_response(409, f"{old_size}\n", "text/x.tlog.size")
        proof = request.proof
        if not merkle.is_consistent(old_size, old_root, checkpoint.size, checkpoint.root, proof):
            logger.warning("%s: refused a checkpoint of size %d", log.name, checkpoint.size)
            # Version 1.0.0 of the protocol specifies 409 for a different root at the same size.
            is_root_conflict = 0 < old_size == checkpoint.size and not proof
            message = f"the checkpoint does not extend the cosigned one of size {old_size}\n"
            return _build_text_response(409 if is_root_conflict else 422, message)
        note = checkpoint.note.filter_signatures(log)
        note = note.add_signature(self._signer, self.verifier, get_time_ms() // 1000)
        self._database.execute("REPLACE INTO logs VALUES (?, ?)", (checkpoint.origin, str(note)))
        return _build_text_response(200, note.filter_signatures(self.verifier).signature_lines)

    def _load_checkpoint(self, origin: str) -> Checkpoint | None:
        query = "SELECT checkpoint FROM logs WHERE origin = ?"
        row = self._database.execute(query, (origin,)).fetchone()
        return Checkpoint.parse_unverified(row[0]) if row else None


@web.middleware
async def _convert_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPNotFound, web.HTTPMethodNotAllowed:
        return _build_text_response(404, "not found\n")
    except RequestError as error:
        return _build_text_response(error.status, f"{error.detail}\n")
    except sqlite3.DatabaseError as error:
        logger.error("cannot use witness.sqlite: %s", error)
        return _build_text_response(503, "the witness's database is unavailable\n")


def _parse_cosign_request(body: bytes) -> _CosignRequest:
    try:
        header, _, note = body.decode().partition("\n\n")
        size_line, *proof_lines = header.split("\n")
        if not size_line.startswith("old ") or len(proof_lines) > _MAX_PROOF_HASHES:
            detail = f"the body must start with `old SIZE` and at most {_MAX_PROOF_HASHES} hashes"
            raise RequestError(400, "bad_request", detail)
        return _CosignRequest(
            old_size=parse_decimal(size_line.removeprefix("old ")),
            proof=[decode_base64(line) for line in proof_lines],
            checkpoint=Checkpoint.parse_unverified(note),
        )
    except (Invalid, UnicodeDecodeError) as error:
        raise RequestError(400, "bad_request", str(error)) from None


def _is_signed_by(note: Note, log: Verifier) -> bool:
    try:
        return note.verify_signature_time(log) is not None
    except Invalid:
        return False


def _build_text_response(status: int, body: str, media_type: str = TEXT_MEDIA_TYPE) -> web.Response:
    return web.Response(status=status, body=body.encode(), headers={"Content-Type": media_type})
