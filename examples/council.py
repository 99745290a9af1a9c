"""A council of four processes votes on two deployments, through a local relay.

python examples/council.py
"""

import asyncio
import sys
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path

from vera import AsyncNode, Node, verify_attestation
from vera_tools.local_relay import LocalRelay

MEMBER_DOMAINS = {"ana": "human", "ci": "infra", "planner": "agent", "reviewer": "agent"}
ACTIONS = [{"release": "1.4", "tested": True}, {"release": "1.5", "tested": False}]
CHARTER_TEMPLATE = """
name = "ops"
proposers = ["{proposer_key}"]

[members]
{member_lines}

[rules.deploy]
threshold = "bft"
required_domains = ["human", "infra"]
"""


def run_member(node_directory: str) -> None:
    """Vote on every proposal. The member `ci` votes against an untested release."""
    with Node(node_directory) as node:
        is_ci = node.directory.name == "ci"
        while True:
            for decision in node.proposals(wait=60):
                action = node.councils.action(decision)["value"]
                is_tested = action.get("tested") is True
                vote = "no" if is_ci and not is_tested else "yes"
                node.vote(decision.proposal.digest, vote)


def format_charter(members: dict[str, Node], proposer_key: str) -> str:
    member_lines = [
        f'{name} = {{ key = "{node.key}", domain = "{MEMBER_DOMAINS[name]}" }}'
        for name, node in members.items()
    ]
    return CHARTER_TEMPLATE.format(proposer_key=proposer_key, member_lines="\n".join(member_lines))


async def run_council(directory: Path) -> None:
    async with AsyncExitStack() as stack:
        # Start a private relay, and invite the members to it.
        stack.enter_context(LocalRelay(directory / "founder", "--private"))
        founder = await stack.enter_async_context(AsyncNode(directory / "founder"))
        members = {name: stack.enter_context(Node(directory / name)) for name in MEMBER_DOMAINS}
        for node in members.values():
            invite = founder.blocking.members.invite()
            node.join(invite.link.text())

        # Create the council, and start one process for each member.
        charter = format_charter(members, founder.key)
        council_id = founder.blocking.councils.create(charter).council
        for node in members.values():
            node.councils.trust(council_id)
            process = await asyncio.create_subprocess_exec(sys.executable, __file__, node.directory)
            stack.push_async_callback(process.wait)
            stack.callback(process.terminate)

        # Propose each action, wait for the result, and verify its attestation.
        for action in ACTIONS:
            release = action["release"]
            proposal = await founder.propose(f"Deploy {release}", action)
            await founder.tally(proposal.digest, wait=60)
            attestation = await founder.attest(proposal.digest)
            if verify_attestation(attestation, council_id, action=action):
                print(f"{release}: deploy")
            else:
                print(f"{release}: do not deploy")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        run_member(sys.argv[1])
    else:
        with tempfile.TemporaryDirectory() as temporary_directory:
            asyncio.run(run_council(Path(temporary_directory)))
