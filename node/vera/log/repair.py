"""Rewrites a damaged log with only its valid lines, after making a backup of the original."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from vera.log.chain_check import ChainCheck
from vera.log.index import discard_index
from vera.log.line_reader import ProgressCallback
from vera.log.report import Report
from vera.log.store import Store
from vera.log.tombstone_check import AuthorityFactory
from vera.log.tombstones import finish_overwrite
from vera.log.verify import check_directory
from vera.system import files
from vera.system.clock import get_time_ms


@dataclass(frozen=True)
class RepairResult:
    report_before: Report  # the verification of the log before the repair
    backup_directory: Path | None  # the backup directory, or None if the log needed no repair


def repair_log(
    store: Store, progress: ProgressCallback, create_authority: AuthorityFactory | None = None
) -> RepairResult:
    directory = store.directory
    with store.lock_for_writing():
        if store.journal.path.exists():
            finish_overwrite(store.journal.path)
        chain_check = check_directory(directory, progress, create_authority)
        if chain_check.report.ok:
            return RepairResult(chain_check.report, None)
        backup_directory = _back_up_log(directory)
        _write_valid_lines(chain_check, store.journal.path)
        # These are deleted after the rewrite, so that an interrupted repair still shows as damage.
        for name in ("checkpoint", "head.json"):
            (directory / name).unlink(missing_ok=True)
        store.close()
        discard_index(directory)
        store.query_index(lambda index: index.extent)  # Any query rebuilds the head and the index.
        return RepairResult(chain_check.report, backup_directory)


def _back_up_log(directory: Path) -> Path:
    backup_directory = directory / f"damaged-{get_time_ms()}"
    files.make_directory(backup_directory)
    for name in ("log.jsonl", "head.json", "log.tree", "checkpoint"):
        if not (directory / name).exists():
            continue
        with (
            open(directory / name, "rb") as source,
            files.open_atomic_writer(backup_directory / name) as destination,
        ):
            shutil.copyfileobj(source, destination)
    return backup_directory


def _write_valid_lines(chain_check: ChainCheck, log_path: Path) -> None:
    with files.open_atomic_writer(log_path) as log_file:
        for line_number, line in enumerate(chain_check.read_lines(), 1):
            if line.strip() and line_number not in chain_check.error_line_numbers:
                log_file.write(line + b"\n")
