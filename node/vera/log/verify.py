"""Verifies a directory's log, and compares it with the recorded head. No file is modified."""

import os
from itertools import islice
from pathlib import Path

from vera.errors import StoreError
from vera.log.chain_check import ChainCheck
from vera.log.head import Head, read_head, read_last_checkpoint
from vera.log.head_diff import find_differences
from vera.log.line_reader import ProgressCallback, batch_lines, ignore_progress
from vera.log.report import Problem, Report
from vera.log.tombstone_check import AuthorityFactory, TombstoneCheck
from vera.log.tombstones import read_accepted_records
from vera.system import files
from vera.transparency import merkle
from vera.transparency.checkpoint import Checkpoint


def verify_log(
    directory: Path,
    progress: ProgressCallback = ignore_progress,
    create_authority: AuthorityFactory | None = None,
) -> Report:
    """`create_authority` evaluates the erasure records that `directory` has not accepted yet."""
    accepted_digests = read_accepted_records(directory)
    report = check_directory(directory, progress, create_authority).report
    if not report.ok and read_accepted_records(directory) != accepted_digests:
        # A concurrent erasure may have written a tombstone whose record was not read.
        report = check_directory(directory, progress, create_authority).report
    return report


def check_directory(
    directory: Path, progress: ProgressCallback, create_authority: AuthorityFactory | None
) -> ChainCheck:
    """Like `verify_log`, but return the completed check, which can read the lines again."""
    # 1. Read the checkpoint and the head before the log. A concurrent writer only appends, so the
    # log then has every line that they record.
    head_problem = None
    try:
        checkpoint = read_last_checkpoint(directory)
        head = read_head(directory)
    except StoreError as error:
        if error.kind != "bad_head":
            raise
        checkpoint = None
        head = None
        head_problem = Problem("bad_head", error.message)

    # 2. Verify each line. A missing log file has no fingerprint, and counts as empty.
    log_path = directory / "log.jsonl"
    initial_fingerprint = files.compute_fingerprint(log_path)
    if initial_fingerprint:
        chain_check = ChainCheck(log_path, log_path.stat().st_size)
    else:
        chain_check = ChainCheck(Path(os.devnull), 0)
    prefix_root = chain_check.check_lines(progress, head.size if head else 0)
    errors = chain_check.report.errors
    if chain_check.tombstones or chain_check.erasures:
        TombstoneCheck(
            chain_check,
            create_authority,
            is_published=checkpoint is not None,
            accepted_digests=read_accepted_records(directory),
        ).check_tombstones()

    # 3. An incomplete last line is an error, unless a concurrent writer is appending it.
    if chain_check.tail.strip() and files.compute_fingerprint(log_path) == initial_fingerprint:
        detail = "the last line is incomplete; the next write moves it to a separate file"
        errors.add(Problem("torn_tail", detail, line=chain_check.tree.size + 1))

    # 4. Compare the lines with the head, and then with the checkpoint.
    if head_problem:
        errors.add(head_problem)
    elif head and prefix_root.hex() != head.root:
        _report_head_mismatch(directory, head, chain_check)
    if checkpoint and errors.total_count == 0 and not _has_checkpoint_root(chain_check, checkpoint):
        detail = f"the log does not have the root of its last checkpoint, of size {checkpoint.size}"
        errors.add(Problem("head_mismatch", detail))
    return chain_check


def _report_head_mismatch(directory: Path, head: Head, chain_check: ChainCheck) -> None:
    errors = chain_check.report.errors
    for problem in find_differences(directory, head, chain_check):
        errors.add(problem)
    if errors.total_count == 0:
        detail = f"the log does not have its recorded Merkle root, of size {head.size}"
        errors.add(Problem("head_mismatch", detail))


def _has_checkpoint_root(chain_check: ChainCheck, checkpoint: Checkpoint) -> bool:
    tree = merkle.Frontier()
    for lines in batch_lines(islice(chain_check.read_lines(), checkpoint.size)):
        tree.extend(lines)
    return tree.root == checkpoint.root
