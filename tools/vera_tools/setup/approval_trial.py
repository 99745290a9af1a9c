"""Takes one call through an agent's hook, from its proposal to the hook's final reply."""

from typing import Self

from vera import Node, limits
from vera.capability.records import CALL_ACTION_KIND
from vera.council.decision import Decision
from vera.errors import VeraError
from vera.policy.model import RequireApproval
from vera_tools.protect.model import Protection
from vera_tools.protect.policy_file import read_policy_file
from vera_tools.setup.hook_calls import HookCall, HookReply, predict_decision, send_hook_call

TEST_COMMAND = "vera doctor --test-approval"
_HOOK_POLL_SECONDS = 0.5


def can_run_trial(node: Node, protection: Protection) -> bool:
    """Return whether `TEST_COMMAND` would become a proposal on which only this seat votes."""
    config = read_policy_file(protection.policy_path)
    charter = node.councils.find_council(config.council).charter
    decision = predict_decision(protection, config.policy, TEST_COMMAND)
    is_stopped = isinstance(decision, RequireApproval) and not config.policy.is_observing
    is_only_voter = list(charter.electorate) == [node.key]
    return is_stopped and is_only_voter and charter.can_propose(protection.key)


class ApprovalTrial:
    """Sends `command` to the hook of `protection`. `voter` must be able to sign."""

    def __init__(self, voter: Node, protection: Protection, command: str = TEST_COMMAND) -> None:
        self._voter = voter
        self._protection = protection
        self._command = command
        self._call = HookCall(protection, command)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._call.__exit__(*exception_info)

    def wait_for_proposal(self) -> Decision:
        """Raises `VeraError` if the hook exits without proposing the call."""
        excluded_ids: list[str] = []
        for _ in range(int(2 * limits.HOOK_REPLY_SECONDS / _HOOK_POLL_SECONDS)):
            has_exited = self._call.has_exited
            for decision in self._voter.proposals(wait=_HOOK_POLL_SECONDS, exclude=excluded_ids):
                if self._is_own_proposal(decision):
                    return decision
                excluded_ids.append(decision.proposal.digest)
            if has_exited:
                reply = self._call.wait_for_reply()
                detail = reply.message or f"it exited with {reply.exit_code}"
                raise VeraError(f"the hook made no proposal: {detail}", "run `vera doctor`")
        raise VeraError("the hook made no proposal in time", "run `vera doctor`", kind="timeout")

    def cast_vote(self, decision: Decision, vote: str) -> HookReply:
        """Vote on `decision`, and return the hook's reply to the call."""
        self._voter.vote(decision.proposal.digest, vote)
        return self.wait_for_reply(is_approved=vote == "yes")

    def wait_for_reply(self, *, is_approved: bool) -> HookReply:
        reply = self._call.wait_for_reply()
        if is_approved and not reply.is_allowed:
            # The hook's wait may have ended before the vote. An agent then repeats its call.
            reply = send_hook_call(self._protection, self._command)
        return reply

    def _is_own_proposal(self, decision: Decision) -> bool:
        """A real agent may have proposed another call in the meantime."""
        match self._voter.councils.action(decision):
            case {"value": {"kind": kind, "arguments": {"command": self._command}}}:
                return kind == CALL_ACTION_KIND and self._is_own_proposer(decision)
        return False

    def _is_own_proposer(self, decision: Decision) -> bool:
        with Node(self._protection.hook_directory) as agent:
            return decision.proposal.proposer == agent.key
