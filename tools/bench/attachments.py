"""The time and the memory that an attachment of the maximum size takes, beside its SHA-256."""

import hashlib
import os
from pathlib import Path
from statistics import median

from bench.harness import (
    UNLIMITED_RELAY_OPTIONS,
    BenchmarkContext,
    measure_command,
    measure_seconds,
    print_row,
    require_true,
)
from vera import Level, Node, limits
from vera_tools.local_relay import LocalRelay

SIZE_MIB = limits.MAX_ATTACHMENT_BYTES // limits.MIB
_QUOTA_OPTIONS = ("--attachment-quota", "100000", "--attachment-total-quota", "100000")
_TARGET = "0.5 of hashing"


def benchmark_attachments(context: BenchmarkContext) -> None:
    with context.create_temporary_directory() as directory:
        path = directory / "content"
        with open(path, "wb") as file:
            file.writelines(os.urandom(limits.MIB) for _ in range(SIZE_MIB))
        with (
            LocalRelay(directory / "relay", *UNLIMITED_RELAY_OPTIONS, *_QUOTA_OPTIONS) as relay,
            Node(directory / "sender") as sender,
            Node(directory / "reader") as reader,
        ):
            sender.join(relay.url)
            reader.join(relay.url)
            reader.allow(sender.key, Level.POSTER)
            for label, recipients in (("public", []), ("private", [reader.key])):
                runs = [
                    _measure_steps(sender, reader, path, recipients)
                    for _ in range(context.run_count)
                ]
                _print_steps(label, runs)
            _print_memory(sender, reader, path, relay)


def _measure_steps(
    sender: Node, reader: Node, path: Path, recipients: list[str]
) -> dict[str, float]:
    """Return the seconds that each step takes."""
    digest = ""

    def hash_file() -> None:
        nonlocal digest
        with open(path, "rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()

    output_path = path.with_name("output")
    output_path.unlink(missing_ok=True)
    seconds = {"hash": measure_seconds(hash_file)}
    seconds["into the outbox"] = measure_seconds(
        lambda: sender.post("file", to=recipients, attachments=[path], push=False)
    )
    seconds["upload"] = measure_seconds(
        lambda: require_true(sender.sync().to_json()["complete"], "the upload")
    )
    reader.sync()
    seconds["download"] = measure_seconds(lambda: reader.attachments.save_file(digest, output_path))
    return seconds


def _print_steps(label: str, runs: list[dict[str, float]]) -> None:
    for step in ("into the outbox", "upload", "download"):
        milliseconds = 1000 * median(run[step] for run in runs)
        ratio = median(run["hash"] / run[step] for run in runs)
        result = f"{milliseconds:,.0f} ms = {ratio:.2f} of hashing"
        print_row(f"A {label} attachment of {SIZE_MIB} MiB: {step}", result, _TARGET)


def _print_memory(sender: Node, reader: Node, path: Path, relay: LocalRelay) -> None:
    post = measure_command(sender.directory, "post", "--to", reader.key, "--attach", str(path))
    digest = reader.inbox(1).messages[0].attachments[0].digest
    get = measure_command(reader.directory, "attachment", "get", digest, "--out", f"{path}.out")
    result = f"`post` {post.peak_megabytes:.0f} MB, `attachment get` {get.peak_megabytes:.0f} MB"
    status_path = Path(f"/proc/{relay.process.pid}/status")
    if status_path.exists():
        kilobytes = int(status_path.read_text().partition("VmHWM:")[2].split()[0])
        result += f", the relay {kilobytes / 1000:.0f} MB"
    print_row(f"Peak memory with a private attachment of {SIZE_MIB} MiB", result, "150 MB")
