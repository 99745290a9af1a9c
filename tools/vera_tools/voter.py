"""`Voter`: votes on each waiting proposal as a command's exit code says."""

import json
import logging
import math
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import IO

from vera import Decision, Node, VeraError, allow_credentials, limits
from vera.capability.suspension import parse_resume_action
from vera.council.tally import NO, YES
from vera.system import files
from vera.system.backoff import Backoff
from vera.system.clock import get_time_ms
from vera.system.process_groups import kill_process_group
from vera.text.leaks import mask_leaks
from vera.wire.canonical import Json

_VOTES_BY_EXIT_CODE = {0: YES, 1: NO}
_MAX_REASON_BYTES = 4 * limits.MAX_REASON_CHARS
_MAX_WAIT_SECONDS = 30
_OUTPUT_TIMEOUT_SECONDS = 1

logger = logging.getLogger("vera.voter")


@dataclass(frozen=True)
class VoterSettings:
    argv: Sequence[str]
    council_id: str | None = None
    rule: str | None = None
    timeout_seconds: float = limits.DEFAULT_VOTER_TIMEOUT_SECONDS


@dataclass
class _Retry:
    backoff: Backoff
    due_at: float = 0  # A value of `time.monotonic()`.


class Voter:
    def __init__(
        self, node: Node, settings: VoterSettings, on_vote: Callable[[str, str], None]
    ) -> None:
        """`on_vote` receives the id of each proposal and the vote that was signed on it."""
        self._node = node
        self._settings = settings
        self._on_vote = on_vote
        self._retries: dict[str, _Retry] = {}

    def vote_once(self) -> list[str]:
        """Vote on what waits now, and return the ids that got no vote. Raises if a sync fails."""
        for decision in self._node.proposals():
            self._process_decision(decision)
        if error := self._node.sync().error:
            raise error
        return [digest for digest, retry in self._retries.items() if retry.due_at != math.inf]

    def vote_until_interrupted(self) -> None:
        backoff = _create_backoff()
        while True:
            try:
                for decision in self._wait_for_due_decisions():
                    self._process_decision(decision)
                backoff.reset_delay()
            except VeraError as error:
                logger.warning("cannot read the proposals, and still trying: %s", error.message)
                time.sleep(min(backoff.get_next_delay(), _MAX_WAIT_SECONDS))

    def _wait_for_due_decisions(self) -> list[Decision]:
        waiting_ids = {
            item.proposal.digest for item in self._node.councils.list_waiting_decisions()
        }
        self._retries = {key: item for key, item in self._retries.items() if key in waiting_ids}
        now = time.monotonic()
        delays = {
            key: item.due_at - now for key, item in self._retries.items() if item.due_at > now
        }
        wait_seconds = min([_MAX_WAIT_SECONDS, *delays.values()])
        return self._node.proposals(wait=wait_seconds, exclude=delays)

    def _process_decision(self, decision: Decision) -> None:
        settings = self._settings
        proposal = decision.proposal
        retry = self._retries.setdefault(proposal.digest, _Retry(_create_backoff()))
        is_own_council = settings.council_id in (None, proposal.council)
        if not is_own_council or settings.rule not in (None, proposal.rule):
            retry.due_at = math.inf
            return
        try:
            self._vote_on_proposal(proposal.digest)
        except VeraError as error:
            logger.warning("no vote on %s: %s", proposal.digest[:16], error.message)
            retry.due_at = time.monotonic() + retry.backoff.get_next_delay()
        else:
            del self._retries[proposal.digest]

    def _vote_on_proposal(self, digest: str) -> None:
        node = self._node
        decision = node.councils.get_decision(digest)
        if not decision.is_waiting_for(node.key, get_time_ms()):
            return
        exit_code, output = run_voter_command(self._settings, describe_proposal(node, decision))
        vote = _VOTES_BY_EXIT_CODE.get(exit_code)
        if vote is None:
            raise VeraError(f"the command exited with {exit_code}")
        reason = mask_leaks(output.strip())[: limits.MAX_REASON_CHARS] if vote == NO else None
        # Meanwhile the proposal may have ended, or another process may have voted with this key.
        with files.acquire_file_lock(node.directory / "voter.lock"):
            node.sync_if_joined(push=False)
            if node.councils.get_decision(digest).is_waiting_for(node.key, get_time_ms()):
                with allow_credentials():  # The reason is masked, and must not cost the vote.
                    node.vote(digest, vote, reason or None)
                self._on_vote(digest, vote)


def describe_proposal(node: Node, decision: Decision) -> dict[str, Json]:
    """Return the command's input. Raises `VeraError` if the action cannot be read."""
    digest = decision.proposal.digest
    action = node.councils.action(decision)
    # A time-limited approval whose call is missing would otherwise have the kind `other`.
    if not node.councils.summarize_decision(decision).is_readable:
        raise VeraError("its action has not arrived, or cannot be decrypted")
    history = node.capabilities.get_history(digest)
    argument_limits = None
    if decision.proposal.is_amendment:
        kind = "amendment"
    elif history is None:
        kind = "resume" if parse_resume_action(action["value"]) else "other"
    elif history.is_call:
        kind = "call"
    else:
        kind = "capability"
        salted_limits = history.salted_limits
        argument_limits = salted_limits["value"] if salted_limits else action["value"]["arguments"]
    fields = {"kind": kind, "action": action["value"], "limits": argument_limits}
    return decision.to_json(get_time_ms()) | fields


def run_voter_command(settings: VoterSettings, proposal: Json) -> tuple[int, str]:
    """Return the exit code and the beginning of stdout. No child outlives the call."""
    output = bytearray()
    # With a file, a command that never reads its input cannot block the writer.
    with tempfile.TemporaryFile() as input_file:
        input_file.write(json.dumps(proposal).encode() + b"\n")
        input_file.seek(0)
        try:
            process = subprocess.Popen(
                settings.argv,
                bufsize=0,
                stdin=input_file,
                stdout=subprocess.PIPE,
                start_new_session=True,
            )
        except OSError as error:
            raise VeraError(f"the command cannot start: {error.strerror}") from None
    try:
        reader = threading.Thread(target=_read_output, args=(process.stdout, output), daemon=True)
        reader.start()
        exit_code = process.wait(settings.timeout_seconds)
    except subprocess.TimeoutExpired:
        raise VeraError(f"the command did not exit within {settings.timeout_seconds:g} s") from None
    finally:
        kill_process_group(process.pid)
        process.wait()
    reader.join(_OUTPUT_TIMEOUT_SECONDS)
    return exit_code, bytes(output).decode(errors="replace")


def _read_output(pipe: IO[bytes], output: bytearray) -> None:
    """Read to the end, so that the command never blocks, and keep only the beginning."""
    with pipe:
        while chunk := pipe.read(64 * limits.KIB):
            output += chunk[: _MAX_REASON_BYTES - len(output)]


def _create_backoff() -> Backoff:
    return Backoff(limits.MIN_VOTER_RETRY_SECONDS, limits.MAX_VOTER_RETRY_SECONDS)
