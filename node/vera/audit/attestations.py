"""Compares attestations with a relay's log, which contains any ballot that an attestation omits."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from vera.capability.records import parse_capability
from vera.council.attestation import list_decisive_lines, recount_attestation
from vera.council.decision import Decision
from vera.errors import Invalid
from vera.governance.announcements import get_announcement_topic, verify_announcement
from vera.governance.executions import ExecutionHistory
from vera.governance.repository import CouncilRepository
from vera.log.ingest import parse_lines
from vera.log.line_reader import batch_lines
from vera.log.report import Problem, Report
from vera.log.store import Store
from vera.system import files
from vera.wire.canonical import Json
from vera.wire.envelope import Envelope, parse_envelope


def check_attestations(
    record_lines: Iterable[bytes],
    documents_by_name: Mapping[str, Json],
    temporary_directory: Path,
    report: Report,
) -> None:
    """Check the attestations announced in `record_lines`, and those in `documents_by_name`.

    `record_lines` are the log's records, whose signatures the caller has verified. A problem with
    an announcement is a finding attributed to its sender. A problem with a provided document is an
    error, and so fails the audit.
    """
    store_directory = temporary_directory / "records"
    files.make_directory(store_directory)
    with closing(Store(store_directory, None)) as store:
        _import_records(record_lines, store)
        checker = _AttestationChecker(store)
        topic_prefix = get_announcement_topic("")
        for position in store.query_index(
            lambda index: index.records.list_record_positions(topic_prefix)
        ):
            envelope = store.read_at_position(position)
            if envelope is None:
                continue
            for problem in checker.check_announcement(envelope, position):
                finding = replace(
                    problem,
                    sender=envelope.sender,
                    seq=envelope.seq,
                    ids=(envelope.id,),
                    fault="sender",
                )
                report.findings.add(finding)
        for name, document in documents_by_name.items():
            for problem in checker.check_document(document):
                detail = f"{name}: {problem.detail}"
                report.errors.add(Problem(problem.kind, detail, fault="attestation"))


def _import_records(record_lines: Iterable[bytes], store: Store) -> None:
    for batch in batch_lines(record_lines):
        results = parse_lines(batch)
        store.append_envelopes(result for result in results if isinstance(result, Envelope))


class _AttestationChecker:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._repository = CouncilRepository(store)

    def check_announcement(self, envelope: Envelope, position: int) -> Iterator[Problem]:
        try:
            decision = verify_announcement(envelope, self._repository).decision
        except Invalid as error:
            yield Problem("bad_attestation", error.message)
            return
        yield from self._compare_with_log(decision, position)

    def check_document(self, document: Json) -> Iterator[Problem]:
        council_id = document.get("council") if isinstance(document, dict) else None
        try:
            decision = recount_attestation(document, str(council_id))
        except Invalid as error:
            yield Problem("bad_attestation", error.message)
            return
        yield from self._compare_with_log(decision, announcement_position=None)

        council = self._repository.find_council(decision.proposal.council)
        if council is None:
            return
        logged_decision = self._repository.get_decision(council, decision.proposal)
        if logged_decision is None or not logged_decision.end_reason:
            return
        if not self._is_approved_at_execution(decision):
            yield Problem(
                "council_amended", logged_decision.explain_reason(logged_decision.end_reason)
            )

    def _compare_with_log(
        self, decision: Decision, announcement_position: int | None
    ) -> Iterator[Problem]:
        """Yield the differences between the attested `decision` and the ballots in the log."""
        digests = [parse_envelope(line).digest for line in list_decisive_lines(decision)]
        subject = f"the attestation of {decision.proposal.digest[:16]}"
        if not self._store.query_index(lambda index: all(map(index.has_digest, digests))):
            detail = f"{subject} has a proposal or a ballot that the log lacks"
            yield Problem("ballot_not_logged", detail)
        if decision.approved and self._is_approved_at_execution(decision):
            return

        # Recount with the ballots that precede the announcement, and then with all ballots.
        recounts = (("ballot_omitted", announcement_position), ("attestation_outdated", None))
        for kind, end_position in recounts:
            logged_decision = self._repository.count_ballots(
                decision.charter, decision.proposal, decision, end_position
            )
            if logged_decision.approved != decision.approved:
                explanation = logged_decision.explain_reason(logged_decision.reason)
                detail = f"{subject} says {decision.reason}; with the log's ballots {explanation}"
                yield Problem(kind, detail)
                return

    def _is_approved_at_execution(self, decision: Decision) -> bool:
        """Return whether a gate executed the proposal, and the earlier ballots approve it.

        Later ballots do not change the record of an executed decision. The count uses the order of
        the log and not the ballots that the receipt lists, so that a proposer cannot hide an
        earlier refusal by omitting it from a receipt.
        """
        gate_key = self._find_gate_key(decision)
        if gate_key is None:
            return False
        first_run = ExecutionHistory(self._store, decision.proposal, gate_key).find_first_run()
        if first_run is None:
            return False
        position = self._store.find_position(first_run.digest)
        decision_at_execution = self._repository.count_ballots(
            decision.charter, decision.proposal, before=position
        )
        return decision_at_execution.approved

    def _find_gate_key(self, decision: Decision) -> str | None:
        """Return the key of the gate that may execute the proposal, if there is one."""
        proposal = decision.proposal
        if proposal.sealed:
            return proposal.proposer
        action = self._repository.read_action(decision, None)
        if not action:
            return None
        capability = parse_capability(proposal, action["value"])
        return capability.audience if capability else None
