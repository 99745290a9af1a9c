"""`GatePolicy`: a gate's current configuration, applied to the calls of one interface."""

from collections.abc import Callable, Mapping

from vera.gate.call_context import build_call_context
from vera.governance.service import CouncilService
from vera.policy.config import GateConfig
from vera.policy.evaluation import evaluate_call
from vera.policy.model import PolicyDecision, ToolCall
from vera.wire.canonical import Json

# Turns a tool's name and the arguments that voters see into the call that the policy evaluates.
type CallBuilder = Callable[[str, Mapping[str, Json]], ToolCall]


def build_local_call(tool: str, arguments: Mapping[str, Json]) -> ToolCall:
    """Return the call with this process's working directory as its workspace."""
    return ToolCall(tool, arguments, build_call_context())


class GatePolicy:
    def __init__(
        self,
        config: GateConfig,
        build_call: CallBuilder,
        councils: CouncilService,
    ) -> None:
        self.config = config  # To reload the policy, assign a configuration of the same council.
        self._build_call = build_call
        self._councils = councils

    def evaluate_call(self, tool: str, arguments: Mapping[str, Json]) -> PolicyDecision:
        """Return what the policy requires of a call, whatever its mode."""
        return evaluate_call(self.config.policy, self._build_call(tool, arguments))
