"""The demo's step about councils: a proposal that agents alone cannot pass."""

from collections.abc import Mapping

from vera import Node, verify_attestation
from vera_tools.demo.output import DemoOutput

_AGENT_NAMES = ("agent-1", "agent-2", "agent-3", "agent-4")
MEMBER_DOMAINS = {"team": "human", "monitor": "infra", **dict.fromkeys(_AGENT_NAMES, "agent")}
_RULES_TOML = '[rules.deploy]\nthreshold = "2/3"\nrequired_domains = ["human", "infra"]'


def show_council_vote(output: DemoOutput, members: Mapping[str, Node]) -> str:
    """Create a council of `members`, vote on one proposal, and return the council's id."""
    output.start_step("Four of six members, all agents, approve a deployment; it does not pass")
    council_id = _create_council(members)
    output.print_text(
        "The rule: two-thirds, with the assent of a human and of the infrastructure.\n"
    )
    councils = members["agent-1"].councils
    proposal = councils.propose_action(council_id, "deploy", "Deploy 1.4", {"release": "1.4"})
    output.print_text(councils.framed(councils.get_decision(proposal.digest)) + "\n")

    for name in _AGENT_NAMES:
        members[name].councils.cast_vote(proposal.digest, "yes")
    attestations = members["team"].attestations
    decision = attestations.create_attestation(proposal.digest).decision
    output.print_outcome(
        f"4 of 6 is two-thirds, but {decision.explain_reason(decision.reason)}.",
        decision.reason == "domain_assent_failed",
    )

    for name in ("team", "monitor"):
        members[name].councils.cast_vote(proposal.digest, "yes")
    attestation = attestations.create_attestation(proposal.digest).document
    output.print_outcome(
        "They approve. With only the council's id, anyone can recount one file offline.",
        bool(verify_attestation(attestation, council_id)),
    )
    return council_id


def _create_council(members: Mapping[str, Node]) -> str:
    charter_lines = ['name = "ops"', "[members]"]
    for name, domain in MEMBER_DOMAINS.items():
        charter_lines.append(f'{name} = {{ key = "{members[name].key}", domain = "{domain}" }}')
    charter_lines.append(_RULES_TOML)
    admin = members["team"]
    council_id = admin.councils.create("\n".join(charter_lines)).council
    for member in members.values():
        if member is not admin:
            member.join(admin.members.invite().link.text())
            member.councils.trust(council_id)
    return council_id
