"""Audits one or more relays. `relay_check` has steps 1 to 4, which apply to each relay.

1. Verify each line: its id, stamp, signature and position in its sender's chain.
2. Compare the Merkle root of the lines with the relay's signed checkpoint.
3. Compare every other checkpoint of that relay, witnessed or provided, with the same lines.
4. Check the witness quorum.
5. If there are several relays, compare their logs.
6. Compare the announced and the provided attestations with the ballots in the log.
"""

import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from vera import limits
from vera.audit.attestations import check_attestations
from vera.audit.comparison import compare_logs
from vera.audit.model import AuditOptions, AuditResult, RelayAudit
from vera.audit.relay_check import check_relay, save_proof
from vera.audit.snapshot import Snapshot, download_snapshot, has_snapshot, load_snapshot
from vera.directory.paths import check_output_path
from vera.errors import InputError, Invalid
from vera.log.chain_check import ChainCheck
from vera.log.line_reader import ProgressCallback, ignore_progress
from vera.log.report import Problem, Problems, Report
from vera.transparency.proofs import ForkProof
from vera.wire.envelope import parse_envelope

# An absent envelope may never have been sent, or the relay may have dropped it.
_AMBIGUOUS_FAULT_KINDS = ("gap", "missing", "unconfirmed_erasure")


def audit_relays(
    *sources: str | Path,
    options: AuditOptions | None = None,
    progress: ProgressCallback = ignore_progress,
) -> AuditResult:
    """Audit `sources`, each of which is a relay's URL or the `Path` of a saved snapshot."""
    options = options or AuditOptions()
    _validate_options(options, len(sources))

    # A snapshot from an earlier audit is evidence. The relay must be consistent with it, and it is
    # replaced only if this audit finds no error.
    previous_snapshot = None
    download_directory = options.snapshot_directory
    temporary_parent = None
    if options.snapshot_directory and has_snapshot(options.snapshot_directory):
        previous_snapshot = load_snapshot(options.snapshot_directory)
        download_directory = None
        temporary_parent = options.snapshot_directory  # a rename must stay within one file system
        if previous_snapshot.checkpoint:
            checkpoints = [*options.checkpoints, previous_snapshot.checkpoint]
            options = replace(options, checkpoints=checkpoints)

    with tempfile.TemporaryDirectory(prefix="vera-audit-", dir=temporary_parent) as temporary_name:
        temporary_directory = Path(temporary_name)
        snapshots = []
        for index, source in enumerate(sources):
            if isinstance(source, Path):
                snapshots.append(load_snapshot(source))
            else:
                directory = download_directory or temporary_directory / str(index)
                snapshots.append(
                    download_snapshot(source, directory, progress, options.get_member_identity)
                )
        result = _audit_snapshots(snapshots, options, temporary_directory, progress)
        if previous_snapshot and snapshots[0].is_live and result.report.ok:
            snapshots[0].move_files(previous_snapshot.directory)
        return result


def _validate_options(options: AuditOptions, source_count: int) -> None:
    if not 1 <= source_count <= limits.MAX_AUDITED_RELAYS:
        raise InputError(
            f"an audit takes from 1 to {limits.MAX_AUDITED_RELAYS} relays, not {source_count}"
        )
    if options.snapshot_directory:
        if source_count > 1:
            raise InputError(f"a saved snapshot has one relay, not {source_count}")
        check_output_path(options.snapshot_directory / "log.jsonl")
    if options.evidence_directory:
        check_output_path(options.evidence_directory)


def _audit_snapshots(
    snapshots: list[Snapshot],
    options: AuditOptions,
    temporary_directory: Path,
    progress: ProgressCallback,
) -> AuditResult:
    relay_audits: list[RelayAudit] = []
    chain_checks: list[ChainCheck] = []
    for snapshot in snapshots:
        relay_audit, chain_check = check_relay(
            snapshot, snapshots, options, temporary_directory, progress
        )
        relay_audits.append(relay_audit)
        chain_checks.append(chain_check)

    report = Report()
    _report_unmatched_checkpoints(report, snapshots, options)

    has_several_relays = len(snapshots) > 1
    if has_several_relays:
        union_check = compare_logs(chain_checks, temporary_directory)
    else:
        [union_check] = chain_checks
    report.messages = union_check.report.messages
    report.senders = union_check.report.senders
    report.erased = union_check.report.erased

    for snapshot, chain_check in zip(snapshots, chain_checks, strict=True):
        report.errors.extend(chain_check.report.errors, relay=snapshot.source, fault="relay")
        findings = _attribute_findings(chain_check, options.evidence_directory)
        report.findings.extend(findings, relay=snapshot.source)
    if has_several_relays:
        _report_cross_relay_forks(
            report, _attribute_findings(union_check, options.evidence_directory)
        )

    record_lines = union_check.read_signed_records()
    check_attestations(record_lines, options.attestations, temporary_directory, report)
    return AuditResult(relay_audits, report)


def _report_unmatched_checkpoints(
    report: Report, snapshots: list[Snapshot], options: AuditOptions
) -> None:
    relay_keys = {snapshot.key for snapshot in snapshots}
    for checkpoint in options.checkpoints:
        if checkpoint.relay not in relay_keys:
            detail = f"a provided checkpoint has the key {checkpoint.relay}, but no relay has it"
            report.errors.add(Problem("key_changed", detail, fault="relay"))


def _report_cross_relay_forks(report: Report, union_findings: Problems) -> None:
    """Add the forks in `union_findings` that no single relay's log contains."""
    reported_forks = {
        (problem.sender, problem.seq) for problem in report.findings.items if problem.kind == "fork"
    }
    for problem in union_findings.items:
        if problem.kind == "fork" and (problem.sender, problem.seq) not in reported_forks:
            detail = f"the relays have conflicting envelopes at seq {problem.seq}"
            report.findings.add(replace(problem, detail=detail, line=None))


def _attribute_findings(chain_check: ChainCheck, evidence_directory: Path | None) -> Problems:
    """Return the findings with `fault` set. With `evidence_directory`, a fork also has `proof`."""
    findings = chain_check.report.findings
    fork_lines = _read_fork_lines(chain_check) if evidence_directory else {}
    problems = []
    for problem in findings.items:
        fault = "sender_or_relay" if problem.kind in _AMBIGUOUS_FAULT_KINDS else "sender"
        if problem.kind == "not_erased":
            fault = "relay"
        proof_path = None
        if problem.fork_line_numbers and fork_lines:
            first_line, second_line = (fork_lines[number] for number in problem.fork_line_numbers)
            # An envelope authenticated only by its successor's `prev` hash has no valid
            # signature, so it cannot prove a fork.
            with suppress(Invalid):
                proof = ForkProof(parse_envelope(first_line), parse_envelope(second_line))
                proof.verify_proof()
                proof_path = save_proof(evidence_directory, "fork", str(proof))
        problems.append(replace(problem, fault=fault, proof=proof_path))
    return Problems(problems, findings.total_count)


def _read_fork_lines(chain_check: ChainCheck) -> dict[int, bytes]:
    """Return the lines of all reported forks, by line number."""
    line_numbers: set[int] = set()
    for problem in chain_check.report.findings.items:
        line_numbers.update(problem.fork_line_numbers)
    if not line_numbers:
        return {}
    numbered_lines = enumerate(chain_check.read_lines(), 1)
    return {number: line for number, line in numbered_lines if number in line_numbers}
