"""The applicant's steps: request, bind, answer, verdict. A later run resumes at the saved step."""

import os
import time
from dataclasses import dataclass
from pathlib import Path

from vera import limits
from vera.admission.application_table import ApplicationTable, Stage
from vera.admission.solver import Solver, parse_answers
from vera.directory.node_directory import NodeDirectory
from vera.errors import InputError, Invalid, Misconduct, Refused
from vera.remedies import Remedy
from vera.sync.client.connection import Connection
from vera.system import files
from vera.system.backoff import Backoff
from vera.trust import admission_records
from vera.wire import keys
from vera.wire.canonical import Json, encode_canonical, encode_indented
from vera.wire.strict_json import validate_json

_INITIAL_POLL_DELAY_SECONDS = 0.1
_MAX_POLL_DELAY_SECONDS = 4.0
_REQUEST_ID_BYTES = 24


@dataclass(frozen=True)
class ApplicationStatus:
    request_id: str
    stage: str  # A `Stage`, or the verdict: "granted" or "refused".
    challenge_path: Path | None = None  # Set while the challenge has no answers.
    operator_key: str | None = None  # The key that signed the verdict.


class Application:
    """This node's application at the relay of `connection`. `restart` discards saved state."""

    def __init__(
        self, node_directory: NodeDirectory, connection: Connection, *, restart: bool = False
    ) -> None:
        self._node_directory = node_directory
        self._connection = connection
        self._table = ApplicationTable(node_directory.state)
        saved_row = self._table.find_application(connection.url)
        if saved_row is None or restart:
            self._request_id = keys.encode_base64url(os.urandom(_REQUEST_ID_BYTES))
            self._stage = Stage.NEW
        else:
            self._request_id = saved_row.request_id
            self._stage = saved_row.stage

    def advance_stages(
        self, solver: Solver | None, note: str | None, timeout_seconds: float
    ) -> ApplicationStatus:
        """Perform each possible step, waiting up to `timeout_seconds` for each operator step.

        If `solver` is None, save the challenge to a file and stop there.
        """
        note_length = len(validate_json(note or "", "the note"))
        if note_length > limits.MAX_NOTE_CHARS:
            raise InputError(
                f"the note has {note_length} characters; the limit is {limits.MAX_NOTE_CHARS}"
            )
        if self._stage is Stage.NEW:
            self._send_request(note)
        if self._stage is not Stage.ANSWERED and self._poll_step("verdict", 0) is None:
            response_body = self._poll_step("challenge", timeout_seconds)
            if response_body is None:
                return ApplicationStatus(self._request_id, self._stage.value)
            challenge = _validate_challenge(response_body.get("challenge"))
            challenge_path = self._node_directory.path / "challenge.json"
            files.replace_file(challenge_path, encode_indented(challenge))
            if self._stage is Stage.REQUESTED:
                self._send_bind()
            if solver is None:
                return ApplicationStatus(self._request_id, self._stage.value, challenge_path)
            self._send_answers(solver, challenge)
        return self._wait_for_verdict(timeout_seconds)

    def _send_request(self, note: str | None) -> None:
        # Save the id before the relay receives it, so that a retry after a crash uses the same id.
        self._save_stage(Stage.NEW)
        body = {"joinKey": self._node_directory.key}
        if note:
            body["note"] = note
        self._post_step("request", body, duplicate_reason="request_exists")
        self._save_stage(Stage.REQUESTED)

    def _send_bind(self) -> None:
        bind = admission_records.sign_bind(self._node_directory.signer, self._request_id)
        self._post_step("bind", bind)
        self._save_stage(Stage.BOUND)

    def _send_answers(self, solver: Solver, challenge: dict[str, Json]) -> None:
        content, source_name = solver(challenge)
        answers = parse_answers(content, source_name, challenge)
        self._post_step("answer", {"answers": answers}, duplicate_reason="already_answered")
        self._save_stage(Stage.ANSWERED)

    def _wait_for_verdict(self, timeout_seconds: float) -> ApplicationStatus:
        verdict = self._poll_step("verdict", timeout_seconds)
        if verdict is None:
            return ApplicationStatus(self._request_id, self._stage.value)
        decision, operator = admission_records.verify_verdict(verdict, self._request_id)
        own_key = self._node_directory.key
        if "keySig" in verdict and not admission_records.is_verdict_for_key(verdict, own_key):
            raise Invalid("verdict_key_mismatch", f"the verdict is not signed for key {own_key}")
        return ApplicationStatus(self._request_id, decision, operator_key=operator)

    def _save_stage(self, stage: Stage) -> None:
        self._stage = stage
        self._table.save_application(self._connection.url, self._request_id, stage)

    def _post_step(
        self, step: str, body: dict[str, Json], duplicate_reason: str | None = None
    ) -> None:
        """Post `body`. A refusal with `duplicate_reason` means an earlier attempt succeeded."""
        request_body = admission_records.add_stamp({"requestId": self._request_id, **body})
        response = self._connection.send_post(f"/admission/{step}", request_body)
        response_body = response.parse_json()
        if response_body.get("ok") is True:
            return
        reason = response_body.get("reason")
        if duplicate_reason is not None and reason == duplicate_reason:
            return
        if reason == "not_found":
            raise Refused(
                f"{self._connection.url} does not accept applications", "ask an admin for an invite"
            )
        if response.status in (409, 410):
            raise Refused(
                f"the {step} was refused ({response.format_summary()})", Remedy.RESTART_APPLICATION
            )
        raise self._connection.build_response_error(response, f"a response to the {step}")

    def _poll_step(self, step: str, timeout_seconds: float) -> dict[str, Json] | None:
        """Return the operator's `step`, or None if the relay lacks it after `timeout_seconds`."""
        deadline = time.monotonic() + timeout_seconds
        backoff = Backoff(_INITIAL_POLL_DELAY_SECONDS, _MAX_POLL_DELAY_SECONDS)
        path = f"/admission/{step}?requestId={self._request_id}"
        while True:
            response = self._connection.transport.send_request(path)
            response_body = response.parse_json()
            if response_body.get("ok") is True:
                return response_body
            if response_body.get("known") is False:
                message = f"the relay no longer has application {self._request_id}"
                raise Refused(message, Remedy.RESTART_APPLICATION)
            if response_body.get("reason") != f"no_{step}_yet":
                raise self._connection.build_response_error(response, f"a {step}")
            remaining_seconds = deadline - time.monotonic()
            if remaining_seconds <= 0:
                return None
            time.sleep(min(backoff.get_next_delay(), remaining_seconds))


def _validate_challenge(challenge: Json) -> dict[str, Json]:
    if not isinstance(challenge, dict):
        raise Misconduct("the challenge is not a JSON object", kind="bad_challenge")
    for field_name in ("items", "options"):
        if not isinstance(challenge.get(field_name), list):
            raise Misconduct(f"the challenge has no `{field_name}` list", kind="bad_challenge")
    encode_canonical(challenge)  # This raises if the challenge is nested too deeply.
    return challenge
