"""The demo's step about the gate: a call that is blocked, approved, executed and recounted."""

from collections.abc import Mapping

from vera import AwaitingAssent, Node, guarded
from vera.system.clock import get_time_ms
from vera.wire.canonical import encode_indented
from vera_recount import recount
from vera_tools.demo.output import DemoOutput


def show_gated_call(output: DemoOutput, council_id: str, members: Mapping[str, Node]) -> None:
    output.start_step("An agent tries to deploy. The gate runs it only with assent, and only once")
    gate_node = members["monitor"]
    deployed_releases: list[str] = []

    @guarded(gate_node, council=council_id, rule="deploy", wait_seconds=0, name="deploy")
    def deploy_release(release: str) -> None:
        deployed_releases.append(release)

    def attempt_deployment(release: str) -> str:
        """Return the digest of the proposal that blocks the call, or "" if the call ran."""
        try:
            deploy_release(release)
        except AwaitingAssent as error:
            return error.proposal or ""
        return ""

    proposal_digest = attempt_deployment("1.5")
    output.print_outcome(
        f'deploy("1.5") is blocked, and opens proposal {proposal_digest[:16]}.',
        not deployed_releases,
    )

    for name in ("team", "monitor", "agent-1", "agent-2"):
        members[name].vote(proposal_digest, "yes")
    is_blocked = bool(attempt_deployment("6.6"))
    output.print_outcome('The council approves. deploy("6.6") is still blocked.', is_blocked)

    deploy_release("1.5")
    has_new_proposal = attempt_deployment("1.5") not in ("", proposal_digest)
    output.print_outcome(
        'deploy("1.5") runs. Calling it again needs a new vote.',
        has_new_proposal and deployed_releases == ["1.5"],
    )
    _show_recount(output, gate_node, council_id, proposal_digest)


def _show_recount(
    output: DemoOutput, gate_node: Node, council_id: str, proposal_digest: str
) -> None:
    trail = encode_indented(gate_node.trails.export_trail(proposal_digest))
    report = recount(trail, council_id, gate=gate_node.key, at=get_time_ms())
    output.print_outcome("\nA second verifier recounts the trail, from one file:", report["valid"])
    proposal = report["proposed"]
    output.print_text(f"  proposed  {proposal['tool']}, under the rule {proposal['rule']}")
    output.print_outcome(
        f"  approved  by {report['approvals']} of {report['electorate_size']}", report["approved"]
    )
    executions = report["executed"]
    output.print_outcome(f"  executed  once: {executions[0]['outcome']}", len(executions) == 1)
