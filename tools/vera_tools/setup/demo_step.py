"""The demo's step about a coding agent, whose client is a stub that executes nothing."""

from contextlib import ExitStack
from pathlib import Path

from vera import Node
from vera_tools.demo.output import DemoOutput
from vera_tools.hooks.command import Client, stop_daemon
from vera_tools.protect.model import Host, Scope
from vera_tools.protect.service import protect_client
from vera_tools.setup.hook_calls import HookReply, send_hook_call
from vera_tools.setup.initialization import create_council

_DESTROY_COMMAND = "terraform destroy"


def show_protected_agent(output: DemoOutput, person: Node, home: Path) -> None:
    """`person` is the root of a relay. The client's settings are written under `home`."""
    output.start_step(f"A coding agent works freely, until it tries `{_DESTROY_COMMAND}`")
    output.print_text("A stub client sends each command to the real hook, and executes none.\n")
    workspace = home / "project"
    workspace.mkdir(parents=True)
    council_id = create_council(person)
    host = Host({"HOME": str(home)}, system_root=home)
    protection = protect_client(
        person, Client.CLAUDE_CODE, scope=Scope.USER, wait_seconds=0, host=host
    ).protection

    def send_command(command: str) -> HookReply:
        return send_hook_call(protection, command, workspace)

    def print_call(command: str, outcome: str, is_true: bool) -> None:
        output.print_outcome(f"{command:<32}{outcome}", is_true)

    with ExitStack() as stack:
        stack.callback(person.councils.remove_trust, council_id)
        stack.callback(stop_daemon, protection.directory)
        for command in ("npm test", "rm -rf build && git status", "terraform plan"):
            print_call(command, "allowed", send_command(command).is_allowed)

        is_blocked = send_command(_DESTROY_COMMAND).is_blocked
        [decision] = person.proposals()
        digest = decision.proposal.digest
        print_call(_DESTROY_COMMAND, f"waits for the council: proposal {digest[:16]}", is_blocked)
        command = f"vera vote {digest[:8]} yes"
        print_call(command, "denied: only a person may vote", send_command(command).is_blocked)

        person.vote(digest, "yes")
        output.print_text("\nA person reads the exact call, and approves it.\n")
        print_call(_DESTROY_COMMAND, "allowed", send_command(_DESTROY_COMMAND).is_allowed)
        print_call(_DESTROY_COMMAND, "needs a new vote", send_command(_DESTROY_COMMAND).is_blocked)
