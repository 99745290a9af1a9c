"""Commands that verify and repair a log, on this node or at a relay."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated

from vera.directory.erasure_authority import create_authority_factory
from vera.directory.identity import Identity
from vera.directory.trust_files import TrustFiles
from vera.errors import InputError, Invalid, Misconduct, Refused, StoreError
from vera.log.report import Problems, Report
from vera.log.verify import verify_log
from vera.text.escaping import quote_untrusted
from vera.text.formatting import format_count
from vera.transparency.checkpoint import Checkpoint, Quorum
from vera.wire import keys
from vera_tools.cli.context import CommandContext, describe_source
from vera_tools.cli.declaration import create_app, register_command
from vera_tools.cli.options import QuorumOption, WitnessesOption, make_argument, make_option
from vera_tools.cli.sync_output import format_witness_status
from vera_tools.cli.tables import format_table
lazy from vera.audit import AuditOptions, RelayAudit, audit_relays

_MAX_PROBLEMS_PRINTED = 50
# A directory with none of these files holds no log to verify.
_STORE_FILE_NAMES = ("identity.json", "log.jsonl", "head.json")

app = create_app()


@register_command(app, "verify", "vera verify", "vera verify --dir ./alice/relay")
def verify_local_log(context: CommandContext) -> None:
    """Verify every line of the log, and its recorded head. Changes nothing.

    Errors are damage to the log. Findings are caused by a sender: a gap or a fork in its chain.
    """
    directory = context.resolve_directory()
    if not any((directory / name).exists() for name in _STORE_FILE_NAMES):
        raise InputError(f"{directory} is not a node's directory", "check --dir")
    report = verify_log(
        directory, context.output.show_progress, create_authority_factory(directory)
    )
    error = None
    if not report.ok:
        error = StoreError(
            f"the log has {format_count(report.errors.total_count, 'error')}",
            f"restore it from a backup, or run `{context.format_command('repair')}`",
            kind="log_damaged",
        )
    context.print_result(report.to_json(), _format_report(report, show_relay=False), error)


@register_command(app, "repair", "vera repair")
def repair_log(context: CommandContext) -> None:
    """Rebuild a damaged log from its valid lines, and keep the original.

    Lost lines are fetched again at the next sync, if a relay has them.
    """
    repair = context.get_node().repair_log()
    errors = repair.report_before.errors
    if repair.backup_directory:
        original_path = str(repair.backup_directory)
        summary = (
            f"Repaired {format_count(errors.total_count, 'error')}. The original: {original_path}"
        )
    else:
        original_path = None
        summary = "The log is valid; nothing was changed."
    result = {
        "repaired": original_path is not None,
        "original": original_path,
        "errors": errors.to_json(),
    }
    context.print_result(result, [summary])


@register_command(
    app,
    "audit",
    "vera audit --url http://127.0.0.1:8787",
    "vera audit --url URL --checkpoint yesterday.txt --witness VKEY --save copy/",
    "vera audit --url URL1 --url URL2 --evidence proofs/",
    "vera audit --copy copy/ --key RELAY_KEY",
    "relay-audit http://127.0.0.1:8787",
)
def run_audit(
    context: CommandContext,
    *,
    url_arguments: Annotated[tuple[str, ...], make_argument("URL", "The same as --url.")] = (),
    url_options: Annotated[
        tuple[str, ...],
        make_option("--url", "URL", "A relay; several are compared. Default: the joined ones."),
    ] = (),
    copy_directories: Annotated[
        tuple[str, ...], make_option("--copy", "DIRECTORY", "A saved copy, to audit offline.")
    ] = (),
    pinned_keys: Annotated[
        tuple[str, ...], make_option("--key", "KEY", "The key that a relay must have.")
    ] = (),
    checkpoint_files: Annotated[
        tuple[str, ...],
        make_option("--checkpoint", "FILE", "An earlier checkpoint, or another node's."),
    ] = (),
    attestation_files: Annotated[
        tuple[str, ...],
        make_option("--attestation", "FILE", "Compare this attestation with the log."),
    ] = (),
    witnesses: WitnessesOption = (),
    quorum_size: QuorumOption = None,
    save_directory: Annotated[
        str | None,
        make_option("--save", "DIRECTORY", "Save a copy of the log and its checkpoints."),
    ] = None,
    evidence_directory: Annotated[
        str | None,
        make_option("--evidence", "DIRECTORY", "Write proofs of forks and split views here."),
    ] = None,
) -> None:
    """Verify a relay's log: every signature and chain, its root and its witnesses.

    It needs no identity, unless the relay is private.
    """
    sources: list[str | Path] = [*url_arguments, *url_options, *map(Path, copy_directories)]
    if not sources and context.has_identity():
        sources = [relay.url for relay in context.get_node().relays.list_relays()]
    if not sources:
        raise InputError("name a relay to audit", "add --url URL", kind="usage")
    for key in pinned_keys:
        if not keys.is_key(key):
            message = f"--key takes a relay's full key, not {quote_untrusted(key)}"
            raise InputError(message, "`vera discover` shows it")
    if save_directory:
        _check_save_directory(Path(save_directory))
    audit_options = AuditOptions(
        keys=pinned_keys,
        checkpoints=[_read_checkpoint(context, name) for name in checkpoint_files],
        quorum=Quorum.from_keys(witnesses, quorum_size),
        attestations={describe_source(name): context.read_json(name) for name in attestation_files},
        roots=_get_pinned_roots(context),
        snapshot_directory=Path(save_directory) if save_directory else None,
        evidence_directory=Path(evidence_directory) if evidence_directory else None,
        get_member_identity=partial(_get_member_identity, context),
    )
    audit = audit_relays(*sources, options=audit_options, progress=context.output.show_progress)

    error = None
    if not audit.report.ok:
        message = f"the audit fails, with {format_count(audit.report.errors.total_count, 'error')}"
        error = Misconduct(message, kind="audit_failed")
    if copy_directories and not (pinned_keys or checkpoint_files):
        context.output.print_warning(
            "a copy names its own key, and anyone can make one", "add --key with the relay's"
        )
    lines = [_format_relay_audit(relay_audit) for relay_audit in audit.relays]
    lines += _format_report(audit.report, show_relay=len(audit.relays) > 1)
    context.print_result(audit.to_json(), lines, error)


def _get_pinned_roots(context: CommandContext) -> frozenset[str]:
    return TrustFiles(context.resolve_directory()).anchors.read().roots


def _check_save_directory(directory: Path) -> None:
    if (directory / "log.jsonl").exists() and not (directory / "copy.json").exists():
        message = f"{directory} has a log that is not a saved copy"
        raise InputError(message, "save to a new directory")


def _get_member_identity(context: CommandContext, url: str) -> Identity:
    """Return the identity that signs requests to the private relay at `url`.

    The node must have joined `url`, since any other server could forward the signature to a relay.
    """
    node = context.get_node()
    if node.relays.find_by_url(url) is None:
        message = f"{url} is for members only, and this directory has not joined it"
        raise Refused(message, "use a member's --dir", kind="not_a_member")
    return node.identity


def _read_checkpoint(context: CommandContext, file_name: str) -> Checkpoint:
    try:
        return Checkpoint.parse_self_signed(context.read_text(file_name).strip() + "\n")
    except Invalid as error:
        hint = "`vera checkpoint --out FILE` writes one"
        raise InputError(f"{describe_source(file_name)}: {error.message}", hint) from None


def _format_relay_audit(audit: RelayAudit) -> str:
    parts = [audit.source, f"key {audit.key}" if audit.key else "no key"]
    if audit.checkpoint:
        parts.append(f"checkpoint of {format_count(audit.checkpoint.size, 'line')}")
        if audit.witness_status:
            parts.append(format_witness_status(audit.witness_status, audit.checkpoint.size))
    return ", ".join(parts)


def _format_report(report: Report, *, show_relay: bool) -> Iterator[str]:
    outcome = "OK" if report.ok else "FAILED"
    senders = format_count(report.senders, "sender")
    erased = f", and {report.erased:,} erased" if report.erased else ""
    yield f"{outcome}: {format_count(report.messages, 'message')} from {senders}{erased}"
    yield from _format_problems("ERROR", report.errors, show_relay=show_relay)
    yield from _format_problems("FINDING", report.findings, show_relay=show_relay)


def _format_problems(title: str, problems: Problems, *, show_relay: bool) -> Iterator[str]:
    rows = []
    for problem in problems.sort_by_line()[:_MAX_PROBLEMS_PRINTED]:
        relay = problem.relay if show_relay else None
        sender = keys.abbreviate_key(problem.sender) if problem.sender else None
        detail = f"{problem.detail}; proof: {problem.proof}" if problem.proof else problem.detail
        rows.append((problem.kind, problem.fault, relay, problem.line, sender, detail))
    yield from _format_sparse_table((title, "FAULT", "RELAY", "LINE", "SENDER", "DETAIL"), rows)
    if problems.total_count > len(rows):
        yield f"... and {problems.total_count - len(rows):,} more"


def _format_sparse_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> list[str]:
    """Format a table without its empty columns, and with `-` in each other empty cell."""
    used_indexes = []
    for index in range(len(header)):
        if any(row[index] for row in rows):
            used_indexes.append(index)
    visible_rows = []
    for row in rows:
        visible_rows.append([row[index] or "-" for index in used_indexes])
    return format_table([header[index] for index in used_indexes], visible_rows)
