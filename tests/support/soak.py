"""Drives calls, votes and random SIGKILLs at once, and collects the evidence for the checks."""

import itertools
import json
import random
import re
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field

from support.faults import kill_process
from support.log_consistency import assert_logs_consistent
from support.soak_processes import CommandCaller, ConsoleVoter, HookCaller, McpCaller, append_event
from vera.errors import VeraError

_CALL_ID_PATTERN = re.compile(r"\b(?:hook|mcp|run)-call-\d+")
_PENDING_PATTERN = re.compile(r"proposal ([0-9a-f]{64}) waits")
_DENIAL_PATTERN = re.compile(r"denied, (\w+):")
# The votes of the first and the second console. The rule needs a yes from both.
_APPROVAL = ("yes", "yes")
_REFUSAL = ("yes", "no")
_VETO = ("no",)
_NO_QUORUM = ("yes",)
_VOTE_CYCLE = (_APPROVAL, _REFUSAL, _APPROVAL, _APPROVAL, _NO_QUORUM, _APPROVAL)
_RETRY_INTERVAL_SECONDS = 0.05
_FRACTION_AFTER_ASSENT = 0.75
_MAX_ASSENT_WAIT_SECONDS = 8
_MAX_KILL_DELAY_SECONDS = 0.3
_PROGRESS_TIMEOUT_SECONDS = 120


@dataclass
class SoakEvidence:
    council: str
    gate_keys: dict = field(default_factory=dict)  # By caller name.
    # What the stubs and the voter recorded: ("assent" or "write", call id), in order.
    events: list = field(default_factory=list)
    # What the processes acknowledged.
    successful_calls: set = field(default_factory=set)
    pending_proposals: set = field(default_factory=set)
    votes: set = field(default_factory=set)  # (proposal, voter's key, vote)
    # What a member read from the relay, by proposal.
    call_ids: dict = field(default_factory=dict)
    trails: dict = field(default_factory=dict)
    logged_votes: set = field(default_factory=set)

    approved_proposals: set = field(default_factory=set)
    kill_counts: Counter = field(default_factory=Counter)
    response_counts: Counter = field(default_factory=Counter)


class Soak:
    """Only a call's first proposal can be approved, so no call may have a second effect."""

    def __init__(self, ops, directory, seed):
        self.evidence = SoakEvidence(ops.id)
        self._ops = ops
        self._rng = random.Random(seed)
        self._events_path = directory / "events"
        self._events_path.touch()
        self._callers = [
            caller_class(ops, directory, self._events_path)
            for caller_class in (HookCaller, McpCaller, CommandCaller)
        ]
        self._voters = [ConsoleVoter(ops.ana), ConsoleVoter(ops.ci)]
        self._planned_votes = {}
        self._is_kill_phase_over = threading.Event()
        self._is_stopped = threading.Event()
        self._has_assent = threading.Event()
        self._assent_events = {caller.name: threading.Event() for caller in self._callers}

    def collect_evidence(self, duration_seconds):
        with ExitStack() as stack:
            for participant in (*self._callers, *self._voters):
                stack.enter_context(closing(participant))
            executor = stack.enter_context(ThreadPoolExecutor(len(self._callers) + 1))
            stack.callback(self._is_stopped.set)
            voting = executor.submit(self._cast_votes)
            calling = [executor.submit(self._send_calls, caller) for caller in self._callers]
            for future in (voting, *calling):
                future.add_done_callback(self._stop_after_failure)
            self._kill_processes(duration_seconds)
            self._is_kill_phase_over.set()
            for future in calling:
                future.result()
        voting.result()
        self._read_logs()
        return self.evidence

    def _stop_after_failure(self, future):
        if future.exception() is not None:
            self._is_stopped.set()

    def _kill_processes(self, duration_seconds):
        """Kill each process once in each round, in random order."""
        kill_functions = {"relay": self._restart_relay}
        for index, voter in enumerate(self._voters):
            kill_functions[f"console {index + 1}"] = voter.kill_console
        triggers = dict.fromkeys(kill_functions, self._has_assent)
        for caller in self._callers:
            kill_functions |= caller.kill_functions
            triggers |= dict.fromkeys(caller.kill_functions, self._assent_events[caller.name])
        deadline = time.monotonic() + duration_seconds
        while time.monotonic() < deadline and not self._is_stopped.is_set():
            for name in self._rng.sample(list(kill_functions), len(kill_functions)):
                self._wait_for_kill_time(triggers[name], duration_seconds / len(triggers))
                self._retry_until_true(kill_functions[name], f"the kill of {name}")
                self.evidence.kill_counts[name] += 1

    def _wait_for_kill_time(self, assent_event, timeout_seconds):
        """Most kills follow a deciding vote, because a gate then starts the call."""
        if self._rng.random() < _FRACTION_AFTER_ASSENT:
            assent_event.clear()
            assent_event.wait(min(timeout_seconds, _MAX_ASSENT_WAIT_SECONDS))
        time.sleep(self._rng.uniform(0, _MAX_KILL_DELAY_SECONDS))

    def _restart_relay(self):
        assert kill_process(self._ops.relay.process), "the relay exited by itself"
        self._ops.relay.start()
        return True

    def _retry_until_true(self, function, description):
        deadline = time.monotonic() + _PROGRESS_TIMEOUT_SECONDS
        while not function() and not self._is_stopped.wait(_RETRY_INTERVAL_SECONDS):
            assert time.monotonic() < deadline, f"{description} timed out"

    def _send_calls(self, caller):
        self.evidence.gate_keys[caller.name] = caller.gate_key
        for index, votes in enumerate(itertools.cycle(_VOTE_CYCLE)):
            has_succeeded = any(caller.name in call for call in {*self.evidence.successful_calls})
            if self._is_stopped.is_set() or (self._is_kill_phase_over.is_set() and has_succeeded):
                return
            self._repeat_call(caller, f"{caller.name}-call-{index}", votes)

    def _repeat_call(self, caller, call_id, votes):
        """Repeat the call until it is refused, even after it has run, or until it has no quorum."""
        self._planned_votes[call_id] = votes
        final_kinds = ("ran_again", "pending" if votes is _NO_QUORUM else "refused")
        self._retry_until_true(lambda: self._send_call(caller, call_id) in final_kinds, call_id)

    def _send_call(self, caller, call_id):
        response = caller.send_call(call_id)
        assert "Traceback" not in response.text, response.text
        if response.has_run:
            kind = "ran_again" if call_id in self.evidence.successful_calls else "ran"
            self.evidence.successful_calls.add(call_id)
        elif match := _PENDING_PATTERN.search(response.text):
            kind = "pending"
            self.evidence.pending_proposals.add(match[1])
        elif match := _DENIAL_PATTERN.search(response.text):
            kind = match[1]
        else:
            kind = "interrupted"
        self.evidence.response_counts[kind] += 1
        return kind

    def _cast_votes(self):
        while not self._is_stopped.is_set():
            with suppress(VeraError):  # The relay is restarting.
                for proposal in self._list_new_proposals(wait_seconds=1):
                    self._vote_on_proposal(proposal)

    def _list_new_proposals(self, wait_seconds):
        observer = self._ops.bot
        for decision in observer.proposals(wait=wait_seconds, exclude=self.evidence.call_ids):
            action_text = json.dumps(observer.councils.action(decision))
            proposal = decision.proposal.digest
            self.evidence.call_ids[proposal] = _CALL_ID_PATTERN.search(action_text)[0]
            yield proposal

    def _vote_on_proposal(self, proposal):
        call_id = self.evidence.call_ids[proposal]
        votes = self._planned_votes[call_id]
        if votes is _APPROVAL:
            self._planned_votes[call_id] = _VETO
        for voter, vote in zip(self._voters, votes, strict=False):
            if votes is _APPROVAL and voter is self._voters[-1]:
                voter.start_console()
                append_event(self._events_path, "assent", call_id)
                self.evidence.approved_proposals.add(proposal)
                self._has_assent.set()
                self._assent_events[call_id.partition("-")[0]].set()
            self._retry_until_true(
                lambda voter=voter, vote=vote: self._submit_vote(voter, proposal, vote),
                f"the vote on {call_id}",
            )

    def _submit_vote(self, voter, proposal, vote):
        is_acknowledged = voter.submit_vote(proposal, vote)
        if is_acknowledged:
            self.evidence.votes.add((proposal, voter.key, vote))
        return is_acknowledged

    def _read_logs(self):
        ops, evidence = self._ops, self.evidence
        # The observer syncs last. It has written nothing, so its log is a copy of the relay's.
        assert_logs_consistent(ops.relay, ops.ana, ops.ci, ops.gate, ops.bot2, ops.bot)
        list(self._list_new_proposals(wait_seconds=0))
        for line in self._events_path.read_text().splitlines():
            kind, arguments = json.loads(line)
            evidence.events.append((kind, arguments["call"]))
        for proposal in evidence.call_ids:
            evidence.trails[proposal] = ops.bot.trails.export_trail(proposal)
            ballots = ops.bot.councils.get_decision(proposal).latest.count.effective_ballots
            evidence.logged_votes |= {(proposal, key, item.vote) for key, item in ballots.items()}
