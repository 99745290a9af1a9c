"""The relay's throughput and latency, on the standard workload and on other workloads."""

import io
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import uvloop

from bench import http_load, workload
from bench.harness import (
    UNLIMITED_RELAY_OPTIONS,
    BenchmarkContext,
    measure_seconds,
    print_row,
    require_count,
    run_server,
)
from bench.postgres import LocalPostgres
from bench.workload import Chains
from vera import Node
from vera.system.clock import get_time_ms
from vera.wire import encryption
from vera.wire.envelope import Draft, sign_draft
from vera.wire.keys import Signer
from vera_tools.local_relay import LocalRelay

UNBATCHED_CHAIN_LENGTH = 256
BATCHED_CHAIN_LENGTH = 960
BATCH_SIZE = 64
READER_COUNT = 2_000
STALLED_READER_COUNT = 100
FAN_OUT_POST_COUNT = 5


def _build_text_draft(signer: Signer, seq: int, text_length: int = 480) -> Draft:
    return Draft("announce", "topic", {"text": str(seq).ljust(text_length, "x")})


def _build_float_draft(signer: Signer, seq: int) -> Draft:
    return Draft("announce", "topic", {f"größe {n}": seq / (n + 7) for n in range(16)})


def _build_private_draft(signer: Signer, seq: int) -> Draft:
    recipients = [workload.SIGNERS[0].key]
    body = encryption.encrypt_body({"text": str(seq).ljust(480, "x")}, signer.key, recipients)
    return Draft("announce", "topic", body, to=recipients)


class Workload(NamedTuple):
    label: str
    build_draft: Callable[[Signer, int], Draft]
    connection_count: int
    envelopes_per_connection: int
    batch_size: int = BATCH_SIZE
    has_key_per_envelope: bool = False


# Inputs for which the relay and the importer are not optimized.
OTHER_WORKLOADS = (
    Workload("30 KB bodies", partial(_build_text_draft, text_length=30_000), 8, 256),
    Workload("Floats and non-ASCII keys", _build_float_draft, 64, 192),
    Workload("Private messages", _build_private_draft, 64, 192),
    Workload("10,000 senders", _build_text_draft, 50, 200, has_key_per_envelope=True),
    Workload("One sender, on one connection", _build_text_draft, 1, 10_000, batch_size=1_000),
)


def benchmark_acks(context: BenchmarkContext) -> None:
    # `POST /messages` requires a recent `ts`, so these envelopes do not come from the cache.
    recent_chains = workload.sign_chains(UNBATCHED_CHAIN_LENGTH)
    cached_chains = _load_cached_chains(context)
    with (
        context.create_temporary_directory() as directory,
        LocalRelay(directory, *UNLIMITED_RELAY_OPTIONS) as relay,
    ):
        latency_seconds = uvloop.run(
            http_load.measure_delivery_seconds(relay.port, recent_chains[0])
        )
    measure_unbatched = partial(_measure_new_relay, context, recent_chains, 1)
    measure_batched = partial(_measure_new_relay, context, cached_chains, BATCH_SIZE)
    context.report_rate("Durable acks, 64 connections, one in flight", measure_unbatched, "0.75 V")
    context.report_rate("Durable acks, batches of 64", measure_batched, "1.4 V")
    print_row("From POST to a waiting reader, median", f"{latency_seconds * 1000:.2f} ms", "0.6 ms")
    if LocalPostgres.find_program_directory() is None:
        return
    with LocalPostgres() as postgres:
        context.report_rate("On PostgreSQL, one in flight", partial(measure_unbatched, postgres))
        context.report_rate(
            "On PostgreSQL, batches of 64", partial(measure_batched, postgres), "half of the above"
        )


def benchmark_fan_out(context: BenchmarkContext) -> None:
    def measure_latency_ms(stalled_count: int) -> float:
        draft = Draft("announce", None, "news")
        lines = [
            sign_draft(draft, Signer(), 1, None, get_time_ms()).line
            for _ in range(FAN_OUT_POST_COUNT)
        ]
        return 1000 * uvloop.run(
            http_load.measure_fan_out_seconds(relay.port, lines, READER_COUNT, stalled_count)
        )

    with context.start_full_relay() as relay:
        normal_ms = measure_latency_ms(stalled_count=0)
        stalled_ms = measure_latency_ms(STALLED_READER_COUNT)
    print_row(
        f"One post reaches the last of {READER_COUNT:,} waiting readers",
        f"{normal_ms:.0f} ms; "
        f"{stalled_ms:.0f} ms beside {STALLED_READER_COUNT} that have stopped reading",
        "",
    )


def benchmark_other_workloads(context: BenchmarkContext) -> None:
    for variant in OTHER_WORKLOADS:
        with ProcessPoolExecutor() as pool:
            chains = list(pool.map(partial(_sign_chain, variant), range(variant.connection_count)))
        context.report_rate(
            f"{variant.label}: acks in batches of {variant.batch_size:,}",
            partial(_measure_new_relay, context, chains, variant.batch_size),
        )
        context.report_rate(
            f"{variant.label}: import", partial(_measure_import_rate, context, chains)
        )
    context.report_rate(
        "Members only, with two witnesses: acks in batches of 64",
        partial(_measure_witnessed_relay, context, _load_cached_chains(context)),
    )


def _load_cached_chains(context: BenchmarkContext) -> Chains:
    archive_path = context.work_directory / "batched.jsonl"
    workload.write_archive(BATCHED_CHAIN_LENGTH * workload.SENDER_COUNT, archive_path)
    lines = archive_path.read_bytes().splitlines()
    return [lines[index :: workload.SENDER_COUNT] for index in range(workload.SENDER_COUNT)]


def _sign_chain(variant: Workload, sender_index: int) -> list[bytes]:
    signer = workload.SIGNERS[sender_index]
    link = None
    lines = []
    for seq in range(1, variant.envelopes_per_connection + 1):
        draft = variant.build_draft(signer, seq)
        if variant.has_key_per_envelope:
            envelope = sign_draft(draft, Signer(), 1, None, get_time_ms())
        else:
            envelope = sign_draft(draft, signer, seq, link, get_time_ms())
        link = envelope.link
        lines.append(envelope.line)
    return lines


def _measure_ack_rate(relay: LocalRelay, chains: Chains, batch_size: int) -> float:
    path = "/log" if batch_size > 1 else "/messages"
    request_lists = []
    for lines in chains:
        batches = batched(lines, batch_size, strict=False)
        request_lists.append([http_load.encode_post(path, b"\n".join(batch)) for batch in batches])
    envelope_count = sum(map(len, chains))
    return uvloop.run(http_load.measure_ack_rate(relay.port, request_lists, envelope_count))


def _measure_new_relay(
    context: BenchmarkContext,
    chains: Chains,
    batch_size: int,
    postgres: LocalPostgres | None = None,
) -> float:
    """Return the ack rate of an empty open relay, on a new database of `postgres` if given."""
    options = list(UNLIMITED_RELAY_OPTIONS)
    if postgres is not None:
        options += ["--database", postgres.create_database()]
    with (
        context.create_temporary_directory() as directory,
        LocalRelay(directory, *options) as relay,
    ):
        return _measure_ack_rate(relay, chains, batch_size)


def _measure_witnessed_relay(context: BenchmarkContext, chains: Chains) -> float:
    """Return the ack rate of a private relay whose checkpoints two witnesses cosign."""
    with ExitStack() as stack:
        directory = stack.enter_context(context.create_temporary_directory())
        relay_key = _create_private_relay(directory)
        options = ["--private", "--rate-limit", "0"]
        for name in ("first", "second"):
            arguments = ("--dir", directory / name, f"--log={relay_key}", "--port", 0)
            witness = stack.enter_context(run_server("witness", *arguments))
            options.append(f"--witness={witness['key']}@{witness['url']}")
        relay = stack.enter_context(LocalRelay(directory, *options))
        return _measure_ack_rate(relay, chains, BATCH_SIZE)


def _create_private_relay(directory: Path) -> str:
    """Create a relay whose members are the workload's senders, stop it, and return its key."""
    with LocalRelay(directory, "--private") as relay, Node(directory) as root:
        workload.publish_grants(root, [signer.key for signer in workload.SIGNERS])
    return relay.key


def _measure_import_rate(context: BenchmarkContext, chains: Chains) -> float:
    archive = b"\n".join(b"\n".join(lines) for lines in chains)
    envelope_count = sum(map(len, chains))

    def import_archive() -> None:
        accepted_count = node.import_from(io.BytesIO(archive)).accepted
        require_count(accepted_count, envelope_count, "imported envelopes")

    with context.create_temporary_directory() as directory, Node(directory) as node:
        return envelope_count / measure_seconds(import_archive)
