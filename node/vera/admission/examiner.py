"""The operator's steps: issue challenges, score answers, and sign and verify verdicts."""

import os
from dataclasses import dataclass, field
from hashlib import sha256
from typing import NamedTuple, Self

from vera import limits
from vera.admission.examination_table import Examination, ExaminationTable
from vera.challenge import DEFAULT_WINDOW_MS, Bank, make_challenge, score_answers
from vera.directory.node_directory import NodeDirectory
from vera.errors import InputError, Invalid, Refused
from vera.framing.frames import build_frame
from vera.framing.tagging import detect_tags
from vera.remedies import Remedy
from vera.sync.client.connection import Connection
from vera.system.clock import get_time_ms
from vera.text.escaping import quote_untrusted
from vera.trust import admission_records
from vera.wire import keys
from vera.wire.canonical import Json, encode_canonical, parse_json, to_safe_integer

_MIN_REQUEST_PREFIX_CHARS = 4
_CHALLENGE_SEED_BYTES = 32


class Score(NamedTuple):
    correct: int
    total: int


@dataclass(frozen=True)
class Applicant:
    request_id: str
    key: str
    # "requested", "challenged", "answered", "passed", "refused" or "member"; or the error kind
    # with which its verdict failed verification.
    stage: str
    score: Score | None  # None unless this node issued the challenge and scored the answers.
    untrusted_texts: dict[str, str] = field(repr=False)  # Its `note` and its `statement`.

    @property
    def tags(self) -> list[str]:
        return detect_tags(list(self.untrusted_texts.values()))

    @property
    def framed_note(self) -> str | None:
        if not self.untrusted_texts:
            return None
        digest = sha256(encode_canonical(list(self.untrusted_texts.values()))).hexdigest()
        header_lines = [f"from: an applicant for {self.key}"]
        return build_frame(digest[:32], header_lines, self.tags, self.untrusted_texts.items())

    def to_json(self) -> dict[str, Json]:
        score = None
        if self.score is not None:
            score = {"correct": self.score.correct, "total": self.score.total}
        return {
            "request": self.request_id,
            "agentId": self.key,
            "stage": self.stage,
            "score": score,
            "framed": self.framed_note,
        }


@dataclass(frozen=True)
class _QueueEntry:
    """One application as the relay reports it. `bind` and `verdict` are not verified yet."""

    request_id: str
    applicant_key: str
    is_challenged: bool
    is_answered: bool
    answer_delay_ms: int  # From the challenge to the answers, by the relay's clock.
    bind: Json
    verdict: Json
    untrusted_texts: dict[str, str]

    @classmethod
    def from_json(cls, document: Json) -> Self | None:
        """Return None if `document` lacks a well-formed request id or key."""
        if not isinstance(document, dict):
            return None
        if not admission_records.is_request_id(document.get("requestId")):
            return None
        if not keys.is_key(document.get("joinKey")):
            return None
        challenged_at_ms = to_safe_integer(document.get("challengedAt")) or 0
        answered_at_ms = to_safe_integer(document.get("answeredAt")) or 0
        untrusted_texts = {}
        for field_name in ("note", "statement"):
            if isinstance(document.get(field_name), str):
                untrusted_texts[field_name] = document[field_name]
        return cls(
            request_id=document["requestId"],
            applicant_key=document["joinKey"],
            is_challenged=bool(document.get("challengedAt")),
            is_answered=bool(document.get("answeredAt")),
            answer_delay_ms=answered_at_ms - challenged_at_ms,
            bind=document.get("bind"),
            verdict=document.get("verdict"),
            untrusted_texts=untrusted_texts,
        )

    def has_valid_bind(self) -> bool:
        try:
            bound_key = admission_records.verify_bind(self.bind, self.request_id)
        except Invalid:
            return False
        return bound_key == self.applicant_key


class Examiner:
    """Verifies what the relay reports. Expected labels and scores never leave this node."""

    def __init__(self, node_directory: NodeDirectory, connection: Connection) -> None:
        self._node_directory = node_directory
        self._connection = connection
        self._table = ExaminationTable(node_directory.state)

    def process_applications(
        self, bank: Bank | None = None, window_ms: int = DEFAULT_WINDOW_MS
    ) -> bool:
        """Perform the next operator step of each application. Return whether any advanced."""
        has_advanced = False
        for entry in self._fetch_queue():
            if self._process_entry(entry, bank, window_ms):
                has_advanced = True
        return has_advanced

    def list_applicants(self) -> list[Applicant]:
        return [self._build_applicant(entry) for entry in self._fetch_queue()]

    def get_passed_key(self, request_prefix: str) -> str:
        """Return the key of an applicant who passed. Raise `Refused` for a refusal verdict."""
        entry = self._fetch_entry(request_prefix)
        decision, key = self._verify_verdict(entry)
        if decision != "granted":
            message = f"the verdict on application {entry.request_id} is a refusal"
            raise Refused(message, kind="not_granted")
        return key

    def refuse_application(self, request_prefix: str) -> str:
        """Publish a refusal, and return the applicant's key."""
        entry = self._fetch_entry(request_prefix)
        self._publish_verdict(entry, "refused", None)
        return entry.applicant_key

    def _process_entry(self, entry: _QueueEntry, bank: Bank | None, window_ms: int) -> bool:
        if entry.verdict:
            return False
        examination = self._find_examination(entry)
        if examination and examination.decision:
            # The relay lacks the verdict. Send the stored one, and never score other answers.
            self._publish_verdict(entry, examination.decision, examination.correct_count)
        elif not entry.is_challenged:
            self._issue_challenge(entry, bank, window_ms)
        elif examination and entry.is_answered and entry.has_valid_bind():
            self._score_application(entry, examination)
        else:
            return False
        return True

    def _issue_challenge(self, entry: _QueueEntry, bank: Bank | None, window_ms: int) -> None:
        seed = os.urandom(_CHALLENGE_SEED_BYTES)
        challenge = make_challenge(seed, bank=bank, window_ms=window_ms)
        self._table.add_examination(
            entry.request_id,
            entry.applicant_key,
            challenge.public,
            challenge.expected,
            get_time_ms(),
        )
        # The stored challenge is an earlier one if this request already had one.
        examination = self._find_examination(entry)
        if examination is None:
            return
        body = {"requestId": entry.request_id, "challenge": parse_json(examination.challenge_json)}
        if not self._post_step("challenge", body):
            self._table.delete_examination(entry.request_id)

    def _score_application(self, entry: _QueueEntry, examination: Examination) -> None:
        challenge = parse_json(examination.challenge_json)
        answers = self._fetch_json(f"answers?requestId={entry.request_id}").get("answers")
        if not isinstance(answers, list):
            answers = []
        result = score_answers(examination.expected_labels, answers, challenge["passRatio"])
        is_in_time = 0 <= entry.answer_delay_ms <= challenge["windowMs"]
        decision = "granted" if result.passed and is_in_time else "refused"
        self._publish_verdict(entry, decision, result.correct)

    def _publish_verdict(
        self, entry: _QueueEntry, decision: str, correct_count: int | None
    ) -> None:
        self._table.save_decision(entry.request_id, decision, correct_count)
        verdict = admission_records.sign_verdict(
            self._node_directory.signer, entry.request_id, decision, entry.applicant_key
        )
        self._post_step("verdict", verdict)

    def _verify_verdict(self, entry: _QueueEntry) -> tuple[str, str]:
        """Return the decision and the key that it applies to. Raise `Invalid` for a bad verdict."""
        examination = self._find_examination(entry)
        if examination and examination.decision == "refused":
            # The local refusal takes precedence over any older verdict that the relay reports.
            return "refused", examination.applicant_key
        decision, _operator = admission_records.verify_verdict(entry.verdict, entry.request_id)
        if decision == "refused":
            return "refused", entry.applicant_key
        anchors = self._node_directory.trust_files.anchors.read()
        policy = self._node_directory.get_policy()
        operators = policy.select_usable_keys([*policy.trust.list_admins(), *anchors.operators])
        legacy_operators = policy.select_usable_keys(anchors.legacy_operators)
        return admission_records.adopt_verdict(
            entry.request_id, entry.verdict, entry.bind, operators, legacy_operators
        )

    def _build_applicant(self, entry: _QueueEntry) -> Applicant:
        key = entry.applicant_key
        if entry.verdict:
            try:
                decision, key = self._verify_verdict(entry)
                stage = "passed" if decision == "granted" else "refused"
            except Invalid as error:
                stage = error.kind
        elif entry.is_answered:
            stage = "answered"
        elif entry.is_challenged:
            stage = "challenged"
        else:
            stage = "requested"
        if self._node_directory.get_policy().is_member(key):
            stage = "member"

        score = None
        examination = self._find_examination(entry)
        if examination and examination.correct_count is not None:
            score = Score(examination.correct_count, len(examination.expected_labels))
        return Applicant(entry.request_id, key, stage, score, entry.untrusted_texts)

    def _find_examination(self, entry: _QueueEntry) -> Examination | None:
        return self._table.find_examination(entry.request_id, entry.applicant_key)

    def _fetch_entry(self, request_prefix: str) -> _QueueEntry:
        queue = self._fetch_queue()
        # An applicant chooses its own id, so an exact match takes precedence over longer ids.
        matches = [entry for entry in queue if entry.request_id == request_prefix]
        if not matches and len(request_prefix) >= _MIN_REQUEST_PREFIX_CHARS:
            matches = [entry for entry in queue if entry.request_id.startswith(request_prefix)]
        if len(matches) != 1:
            raise InputError(
                f"request id {quote_untrusted(request_prefix)} does not identify one application",
                Remedy.LIST_APPLICANTS,
            )
        return matches[0]

    def _fetch_queue(self) -> list[_QueueEntry]:
        documents = self._fetch_json("requests").get("requests")
        if not isinstance(documents, list):
            raise Invalid("bad_reply", "`requests` in the relay's response is not a list")
        entries = map(_QueueEntry.from_json, documents[: limits.MAX_STORED_APPLICATIONS])
        return [entry for entry in entries if entry is not None]

    def _fetch_json(self, path: str) -> dict[str, Json]:
        response = self._connection.send_get(
            f"/admission/{path}", signed=True, max_bytes=limits.MAX_LEGACY_RESPONSE_BYTES
        )
        response_body = response.parse_json()
        if response_body.get("ok") is not True:
            raise self._connection.build_response_error(
                response, "an operator's view of the applicants"
            )
        return response_body

    def _post_step(self, step: str, body: dict[str, Json]) -> bool:
        """Return False if another operator has already performed `step`."""
        response = self._connection.send_post(f"/admission/{step}", body, signed=True)
        if response.status not in (201, 409):
            raise self._connection.build_response_error(response, f"a response to the {step}")
        return response.status == 201
