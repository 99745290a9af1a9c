"""Checks the lines of one relay's snapshot, its checkpoints and its witness quorum."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from vera import limits
from vera.audit.model import AuditOptions, RelayAudit
from vera.audit.snapshot import Snapshot
from vera.directory.erasure_authority import create_offline_authority
from vera.errors import Invalid
from vera.log.chain_check import ChainCheck
from vera.log.head import open_stored_hashes
from vera.log.line_reader import ProgressCallback
from vera.log.report import Problem
from vera.log.tombstone_check import TombstoneCheck
from vera.sync.evidence import EvidenceStore
from vera.system.clock import get_time_ms
from vera.text.formatting import format_timestamp
from vera.transparency import merkle
from vera.transparency.checkpoint import Checkpoint, Quorum, WitnessStatus
from vera.transparency.proofs import SplitViewProof


def check_relay(
    snapshot: Snapshot,
    all_snapshots: Sequence[Snapshot],
    options: AuditOptions,
    temporary_directory: Path,
    progress: ProgressCallback,
) -> tuple[RelayAudit, ChainCheck]:
    """Return the audit of `snapshot` and the check of its lines. They share one `Report`."""
    # 1. The lines.
    with open(temporary_directory / "log.tree", "wb") as tree_file:
        chain_check = ChainCheck(snapshot.log_path, snapshot.log_path.stat().st_size, tree_file)
        chain_check.check_lines(progress)
    if chain_check.tombstones or chain_check.erasures:
        # The temporary directory has no trust files, so only the log's permits count.
        create_authority = partial(
            create_offline_authority, temporary_directory, roots=options.roots or snapshot.roots
        )
        # A relay could make any key a member under a root that it names itself.
        TombstoneCheck(
            chain_check,
            create_authority,
            is_published=True,
            reports_unknown_authors=bool(options.roots),
        ).check_tombstones()
    tree = chain_check.tree
    errors = chain_check.report.errors
    for problem in snapshot.problems:
        errors.add(problem)
    if chain_check.tail:
        errors.add(Problem("torn_tail", "the last line is incomplete", line=tree.size + 1))
    if options.keys and snapshot.key not in options.keys:
        errors.add(Problem("key_changed", f"its key {snapshot.key} is not an expected key"))

    # 2 and 3. The current checkpoint, and then the others.
    checkpoint = snapshot.checkpoint
    other_checkpoints = _list_other_checkpoints(snapshot, tree.size, all_snapshots, options)
    if checkpoint is None:
        if other_checkpoints and not snapshot.problems:
            detail = "it has signed checkpoints before, but serves none"
            errors.add(Problem("unsigned_checkpoint", detail))
    elif checkpoint.size != tree.size or checkpoint.root != tree.root:
        errors.add(Problem("root_mismatch", "its lines do not match its signed checkpoint"))
    else:
        for other_checkpoint in other_checkpoints:
            if other_checkpoint.size > checkpoint.size:
                errors.add(_build_size_problem(snapshot, checkpoint, other_checkpoint))
            elif proof := _find_split_view(checkpoint, other_checkpoint, temporary_directory):
                detail = f"it signed another history for its first {other_checkpoint.size:,} lines"
                proof_path = save_proof(options.evidence_directory, "split_view", str(proof))
                errors.add(Problem("split_view", detail, proof=proof_path))

    # 4. The witnesses.
    relay_audit = RelayAudit(snapshot.source, snapshot.key, checkpoint, chain_check.report)
    if options.quorum:
        try:
            relay_audit.witness_status = _verify_witness_quorum(snapshot, options.quorum)
        except Invalid as error:
            errors.add(Problem(error.kind, error.message))
    return relay_audit, chain_check


def save_proof(evidence_directory: Path | None, kind: str, proof: str) -> str | None:
    """Return the path of the proof file, or None if no file was saved."""
    if evidence_directory is None:
        return None
    path = EvidenceStore(evidence_directory).save_evidence(kind, proof)
    return str(path) if path else None


def _list_other_checkpoints(
    snapshot: Snapshot, line_count: int, all_snapshots: Sequence[Snapshot], options: AuditOptions
) -> list[Checkpoint]:
    """Return the checkpoints that must each match a prefix of the log in `snapshot`."""
    checkpoints = [*snapshot.witnessed_checkpoints, *options.checkpoints]
    for other_snapshot in all_snapshots:
        if other_snapshot.checkpoint is None:
            continue
        # Two sources of one relay are read at different times, so either log may be longer. A
        # longer log is a conflict only if it is known to be the older one.
        is_older = snapshot.is_live and not other_snapshot.is_live
        if is_older or other_snapshot.checkpoint.size <= line_count:
            checkpoints.append(other_snapshot.checkpoint)
    return [checkpoint for checkpoint in checkpoints if checkpoint.relay == snapshot.key]


def _build_size_problem(
    snapshot: Snapshot, checkpoint: Checkpoint, larger_checkpoint: Checkpoint
) -> Problem:
    kind = "rollback" if snapshot.is_live else "copy_too_old"
    detail = (
        f"it has {checkpoint.size:,} lines, but another checkpoint has {larger_checkpoint.size:,}"
    )
    return Problem(kind, detail)


def _find_split_view(
    checkpoint: Checkpoint, earlier_checkpoint: Checkpoint, tree_directory: Path
) -> SplitViewProof | None:
    """Return a proof unless `earlier_checkpoint` is a prefix of the tree in `tree_directory`."""
    prefix_size = earlier_checkpoint.size
    with open_stored_hashes(tree_directory) as read_hash:
        if merkle.compute_subtree_root(read_hash, 0, prefix_size) == earlier_checkpoint.root:
            return None
        if prefix_size in (0, checkpoint.size):
            return SplitViewProof(earlier_checkpoint, checkpoint)
        leaf_index = prefix_size - 1
        leaf_hash = read_hash(merkle.count_stored_hashes(leaf_index))
        inclusion_path = merkle.build_inclusion_proof(read_hash, leaf_index, checkpoint.size)
        return SplitViewProof(earlier_checkpoint, checkpoint, leaf_hash, inclusion_path)


def _verify_witness_quorum(snapshot: Snapshot, quorum: Quorum) -> WitnessStatus:
    status = quorum.get_witness_status(snapshot.witnessed_checkpoints)
    if status is None:
        raise Invalid("not_witnessed", f"it has not been cosigned by {quorum}")
    if snapshot.is_live and abs(get_time_ms() - status.witnessed_at_ms) > limits.MAX_WITNESS_AGE_MS:
        message = (
            f"it has not been cosigned by {quorum} since {format_timestamp(status.witnessed_at_ms)}"
        )
        raise Invalid("not_witnessed", message)
    return status
