"""Throughput and peak memory of the operations that process a whole log."""

import os
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

from bench.harness import (
    BenchmarkContext,
    measure_command,
    measure_seconds,
    print_row,
    require_count,
    require_true,
)
from vera import Node, limits
from vera.audit import audit_relays
from vera.sync.client.transport import Transport


def benchmark_ingest(context: BenchmarkContext) -> None:
    """Measure how fast an empty node stores the log, from a file and from a relay."""
    archive_path = context.prepare_archive()

    def import_archive(node: Node) -> None:
        with open(archive_path, "rb") as archive:
            accepted_count = node.import_from(archive).accepted
        require_count(accepted_count, context.message_count, "imported envelopes")

    def join_relay(node: Node) -> None:
        accepted_count = node.join(relay.url).received.accepted
        require_count(accepted_count, context.message_count, "pulled envelopes")

    def measure_rate(fill_node: Callable[[Node], None]) -> float:
        with context.create_temporary_directory() as directory, Node(directory) as node:
            return context.message_count / measure_seconds(lambda: fill_node(node))

    context.report_rate("Import", lambda: measure_rate(import_archive), "2.5 V")
    with context.start_full_relay() as relay:
        context.report_rate("Catch-up from a relay", lambda: measure_rate(join_relay), "2.5 V")


def benchmark_verification(context: BenchmarkContext) -> None:
    def verify_node() -> None:
        require_true(node.verify().ok, "verify().ok")

    def audit_relay() -> None:
        require_true(audit_relays(relay.url).report.ok, "audit_relays().report.ok")

    def measure_rate(check_log: Callable[[], None]) -> float:
        return context.message_count / measure_seconds(check_log)

    with Node(context.prepare_full_node()) as node:
        context.report_rate("`verify`", lambda: measure_rate(verify_node), "1.6 V")
    with context.start_full_relay() as relay:
        context.report_rate("`audit`", lambda: measure_rate(audit_relay), "1.6 V")


def benchmark_feed(context: BenchmarkContext) -> None:
    def download_page(position: int) -> bytes:
        path = f"/log?from={position}&limit={limits.MAX_BATCH_LINES}"
        return transport.send_request(path, max_bytes=2 * limits.MAX_PAGE_BYTES).body

    def download_log() -> None:
        for position, byte_count in page_sizes.items():
            require_count(len(download_page(position)), byte_count, "bytes")

    with context.start_full_relay() as relay, closing(Transport(relay.url)) as transport:
        # Counting a page's lines takes as long as downloading it, so it precedes the timed runs.
        page_sizes = {}
        line_count = 0
        while line_count < context.message_count:
            page = download_page(line_count)
            page_sizes[line_count] = len(page)
            line_count += page.count(b"\n")
        seconds = context.compute_median(partial(measure_seconds, download_log))
    print_row("Serving the feed", f"{context.message_count / seconds:,.0f}/s", "1,000,000/s")


def benchmark_memory(context: BenchmarkContext) -> None:
    with context.create_temporary_directory() as directory, context.start_full_relay() as relay:
        importing_node = directory / "importing"
        joining_node = directory / "joining"
        commands = [
            (importing_node, "import", ["--in", str(context.prepare_archive())]),
            (joining_node, "join", ["--url", relay.url]),
            (importing_node, "verify", []),
            (directory, "audit", ["--url", relay.url]),
            (importing_node, "export", ["--out", os.devnull]),
            (joining_node, "inbox", []),
        ]
        peak_megabytes = {}
        for node_directory, command, arguments in commands:
            usage = measure_command(node_directory, command, *arguments)
            peak_megabytes[command] = usage.peak_megabytes
        status_path = Path(f"/proc/{relay.process.pid}/status")
        if status_path.exists():
            peak_megabytes["relay"] = _read_peak_megabytes(status_path)
    result = ", ".join(f"{name} {peak:.0f}" for name, peak in peak_megabytes.items())
    print_row("Peak memory, MB", result, "150")


def _read_peak_megabytes(status_path: Path) -> float:
    """Return the peak resident set size from a Linux process status file."""
    _, _, text_after_label = status_path.read_text().partition("VmHWM:")
    kilobytes = int(text_after_label.split()[0])
    return kilobytes / 1e3
