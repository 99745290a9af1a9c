"""A gate for the council of a `LiveCouncil`, with convenience methods for the tests."""

import json

import pytest

from vera import AwaitingAssent, Denied
from vera.capability.caller_token import sign_caller_token
from vera.capability.enforcer import Enforcer
from vera.capability.model import CallRequest
from vera.policy.config import GateConfig
from vera.system.clock import get_time_ms
from vera_recount import recount

ARGUMENT_LIMITS = {"to": {"one_of": ["ops", "dev"]}, "note": {"max_length": 5, "optional": True}}

_TOKEN_LIFETIME_MS = 10**7


class _InterceptingStore:
    """Wraps a store, and runs `before_lock` between the enforcer's first and second decision."""

    def __init__(self, store, before_lock):
        self._store = store
        self._before_lock = before_lock

    def __getattr__(self, name):
        return getattr(self._store, name)

    def acquire_lock(self):
        self._before_lock()
        return self._store.acquire_lock()


class GateHarness:
    """Guards the tool `send`. `effects` holds the arguments of each call that was executed."""

    def __init__(self, ops, node=None, upstream=None, **settings):
        self.ops = ops
        self.node = node or ops.gate
        self.effects = []
        settings = {"tools": {"send": "deploy"}, "wait_seconds": 0, **settings}
        self.service = self.node.open_gate(GateConfig(ops.id, **settings), upstream or {"test": 1})

    def sign_token(self, caller):
        """Return a token for the node `caller`, or for the gate's own key if it is None."""
        signer = (caller or self.node).node_directory.signer
        return sign_caller_token(signer, self.node.key, get_time_ms() + _TOKEN_LIFETIME_MS)

    def attempt_call(self, caller=None, tool="send", **arguments):
        """Return "ran", or the `Denied` exception."""
        try:
            with self.service.guard_call(tool, arguments, self.sign_token(caller)):
                self.effects.append(arguments)
        except Denied as denial:
            return denial
        return "ran"

    def propose_call(self, caller=None, **arguments):
        """Return the digest of the call's pending proposal."""
        with pytest.raises(AwaitingAssent) as raised:
            self.service.authorize_call("send", arguments, self.sign_token(caller))
        return raised.value.proposal

    def approve_call(self, caller=None, **arguments):
        proposal = self.propose_call(caller, **arguments)
        self.ops.approve_proposal(proposal)
        return proposal

    def grant_standing_capability(
        self, limits=ARGUMENT_LIMITS, voters=None, rule="deploy", **terms
    ):
        """Propose a capability for `bot`, vote for it, mint it, and return its id."""
        default_terms = {
            "gate": self.node.key,
            "bundle": self.service.store.bundle,
            "holder": self.ops.bot.key,
            "tool": "send",
            "uses": 3,
            "lifetime_ms": 10**8,
        }
        posted = self.ops.bot.capabilities.propose_capability(
            self.ops.id, rule, arguments=limits, **(default_terms | terms)
        )
        if voters is None:
            voters = [self.ops.ana, self.ops.ci]
        for voter in voters:
            voter.vote(posted.digest, "yes")
        self.node.sync()
        self.service.mint_capabilities()
        return posted.digest

    def present_capability(
        self, capability, caller=None, before_lock=None, tool="send", **arguments
    ):
        """Present `capability` directly to the enforcer, and return the enforcer's reason."""
        self.node.sync()
        request = CallRequest(capability, tool, arguments, self.sign_token(caller))
        enforcer = self.service.enforcer
        if before_lock is not None:
            enforcer = Enforcer(_InterceptingStore(self.service.store, before_lock))
        result = enforcer.start_call(request)
        if result.is_allowed:
            self.effects.append(arguments)
            self.service.finish_call(result, "succeeded")
        return result.reason

    def recount_trail(self, proposal, exporter=None):
        """Export the trail from the node `exporter`, and return the report of `vera-recount`."""
        exporter = exporter or self.node
        exporter.sync()
        trail = json.dumps(exporter.trails.export_trail(proposal)).encode()
        return recount(trail, self.ops.id, rule="deploy", gate=self.node.key, at=get_time_ms())

    def list_outcomes(self, proposal, exporter=None):
        """Return the outcome of each run in the proposal's trail, which must be valid."""
        report = self.recount_trail(proposal, exporter)
        assert report["valid"], report
        return [run["outcome"] for run in report["executed"]]
