"""`vera init`: sets up a person's key, relay, council and policy, and a repository's agents."""

import os
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Annotated

import typer

from vera import Node, limits
from vera.council.charter import HUMAN_DOMAIN
from vera.council.passkeys import Passkey
from vera.directory.identity import decline_passphrase
from vera.errors import InputError, Refused, VeraError
from vera.text.escaping import escape_invisible, escape_untrusted
from vera.wire.canonical import Json
from vera_tools.cli.context import CommandContext
from vera_tools.cli.declaration import create_app, register_command
from vera_tools.cli.options import CouncilOption, ServicePortOption, make_flag, make_option
from vera_tools.cli.passkey_prompts import (
    confirm_code,
    register_local_passkey,
    serve_card_until_enter,
)
from vera_tools.cli.passphrase import prompt_new_passphrase
from vera_tools.cli.recovery_code import format_recovery_code, offer_recovery_code
from vera_tools.cli.tables import format_columns
from vera_tools.hooks.command import Client
lazy from vera_tools.console.enrollment import SeatDescription
lazy from vera_tools.console.localhost import select_console_port
lazy from vera_tools.protect.git import Project
lazy from vera_tools.protect.model import Host, Protection
lazy from vera_tools.protect.service import list_protections
lazy from vera_tools.setup import initialization
lazy from vera_tools.setup.agents import find_clients
lazy from vera_tools.setup.approval_trial import TEST_COMMAND, ApprovalTrial, can_run_trial
lazy from vera_tools.setup.hook_calls import HookReply
lazy from vera_tools.setup.initialization import AgentsSetup, ProjectSetup
lazy from vera_tools.setup.service.control import select_port

app = create_app()


@register_command(
    app,
    "init",
    "vera init",
    "vera init --client claude-code --client codex --yes --passphrase-file FILE",
)
def initialize_project(
    context: CommandContext,
    *,
    clients: Annotated[
        list[Client] | None,
        make_option(
            "--client", "CLIENT", f"One of {', '.join(Client)}; repeatable. Default: those found."
        ),
    ] = None,
    port: ServicePortOption = None,
    council_query: CouncilOption = None,
    rule: Annotated[
        str | None, make_option("--rule", "NAME", "The rule for a new policy. Default: deploy.")
    ] = None,
    use_passkey: Annotated[
        bool, make_flag("--passkey", "Vote with a passkey, in place of a passphrase.")
    ] = False,
    yes: Annotated[bool, make_flag("--yes", "Ask nothing, and skip the test approval.")] = False,
) -> None:
    """Make the coding agents in this repository ask before high-impact calls.

    It creates whatever is missing: your locked key, a private relay, a recovery code, a council, a
    policy, and an agent with a hook for each client.
    """
    if sys.platform == "win32":
        raise InputError("hooks need a POSIX system", "use WSL", kind="unsupported")
    host = Host()
    directory = context.resolve_directory()
    root = _find_project_root(context, host, yes=yes)
    clients = list(dict.fromkeys(clients or find_clients(directory, root, host)))
    may_prompt = not yes and sys.stdin.isatty()
    if use_passkey and not may_prompt:
        hint = "run it at a terminal, without --yes"
        raise InputError("--passkey needs a person to confirm the passkey", hint, kind="usage")
    opener = _open_approver_node(context, port, may_prompt=may_prompt, use_passkey=use_passkey)
    with opener as (node, passkey), closing(_RecoveryCodeReport(context)) as code_report:
        is_first_run = not list_protections(directory)
        warn = context.output.print_warning
        setup = initialization.set_up_project(
            node,
            root,
            clients,
            port=port,
            council=council_query,
            rule=rule,
            host=host,
            warn=warn,
            show_code=code_report.show_code,
            passkey=passkey,
        )
        result = _serialize_setup(node, setup) | code_report.take_json_fields()
        context.print_result(result, _format_setup(node, setup), _combine_errors(setup.agents))
        _print_warnings(context, setup)
        if may_prompt and is_first_run:
            offer_recovery_code(context, node)
        if context.output.as_json or not setup.agents.protections:
            return
        protection = setup.agents.protections[0]
        if node.key in setup.council.charter.passkeys:
            if passkey and can_run_trial(node, protection):
                _run_passkey_trial(context, node, protection, passkey)
            typer.echo(f"\nTo vote with your passkey, run `{context.format_command('console')}`.")
            return
        if node.key not in setup.council.charter.electorate:
            typer.echo(
                "\nYou have no seat in this council, so its members vote on your agents' calls.\n"
                f"To get one, ask a member to run `vera council add --agent={node.key} "
                f"--domain {HUMAN_DOMAIN} --vote`."
            )
            return
        if is_first_run and may_prompt and can_run_trial(node, protection):
            _run_trial(context, node, protection)
    typer.echo(
        f"\nWhen a call waits, `{context.format_command('proposals')}` lists it, and "
        f"`{context.format_command('vote ID yes')}` lets it run.\n"
        f"To vote in a browser, run `{context.format_command('console')}`."
    )


class _RecoveryCodeReport:
    """Prints a new recovery code exactly once: at once, or with --json in the result."""

    def __init__(self, context: CommandContext) -> None:
        self._output = context.output
        self._unprinted_code: str | None = None

    def show_code(self, code: str) -> None:
        if self._output.as_json:
            self._unprinted_code = code
        else:
            typer.echo("\n".join([*format_recovery_code(code), ""]))

    def take_json_fields(self) -> dict[str, Json]:
        code, self._unprinted_code = self._unprinted_code, None
        return {"recovery_code": code} if code else {}

    def close(self) -> None:
        """Print a code that a failed step has kept out of the result."""
        if self._unprinted_code:
            self._output.print_notice("\n".join(format_recovery_code(self._unprinted_code)))


def _find_project_root(context: CommandContext, host: Host, *, yes: bool) -> Path:
    root = Project.from_directory(Path.cwd()).root
    if host.home.resolve().is_relative_to(root):
        # The policy allows deletions inside the workspace.
        raise InputError(
            f"{root} contains your home directory, so it cannot be an agent's workspace",
            "run this in a repository; `vera protect --scope user` then covers all projects",
            kind="not_a_project",
        )
    if (root / ".git").exists():
        return root
    if yes or any(p.find_worktree(root) for p in list_protections(context.resolve_directory())):
        return root
    message = f"{root} is not in a git repository"
    if not sys.stdin.isatty():
        hint = "run this in one, or add --yes to protect this directory"
        raise InputError(message, hint, kind="not_a_project")
    if not context.confirm_action(f"{escape_invisible(message)}. Protect agents that start in it?"):
        raise Refused("nothing was created", kind="declined")
    return root


@contextmanager
def _open_approver_node(
    context: CommandContext, port: int | None, *, may_prompt: bool, use_passkey: bool
) -> Iterator[tuple[Node, Passkey | None]]:
    """Yield the person's node, which is locked unless there is a passkey for its new council.

    A busy port, a missing passphrase or a failed enrollment raises before a key exists.
    """
    has_passphrase_source = may_prompt or context.passphrase_file is not None
    provider = context.read_passphrase if has_passphrase_source else decline_passphrase
    is_new = not context.has_identity()
    passphrase = passkey = None
    if is_new:
        select_port(port)
        passphrase, passkey = _choose_protection(context, may_prompt, use_passkey)
    with Node(context.directory, passphrase=provider) as node:
        initialization.check_joined_relay(node, port)
        is_unlocked = not node.identity.is_locked
        if not node.councils.list_trusted_ids():
            if not is_new and (is_unlocked or use_passkey):
                passphrase, passkey = _choose_protection(context, may_prompt, use_passkey)
        elif use_passkey and node.councils.has_human_seat():
            hint = "run `vera passkey enroll`, which amends it"
            raise InputError("--passkey is for a new council, and you have one", hint, kind="usage")
        elif is_unlocked and node.councils.has_human_seat():
            passphrase = _read_new_passphrase(context, may_prompt=may_prompt)
        if passphrase is not None:
            node.identity.lock_key(passphrase)
        yield node, passkey


def _choose_protection(
    context: CommandContext, may_prompt: bool, use_passkey: bool
) -> tuple[str | None, Passkey | None]:
    """Return the passphrase or the passkey that keeps agents from voting in a new council."""
    if not use_passkey:
        passphrase = _read_new_passphrase(context, may_prompt=may_prompt, offer_passkey=True)
        if passphrase != "":
            return passphrase, None
    seat = SeatDescription(
        initialization.COUNCIL_NAME, initialization.get_user_name(), HUMAN_DOMAIN
    )
    passkey = register_local_passkey(context, seat, select_console_port())
    confirm_code(context, passkey)
    return None, passkey


def _read_new_passphrase(
    context: CommandContext, *, may_prompt: bool, offer_passkey: bool = False
) -> str | None:
    """Return None if the person has opted out of the lock, and "" to accept `offer_passkey`."""
    min_chars = limits.MIN_PASSPHRASE_CHARS
    requirement = f"the passphrase must have at least {min_chars} characters"
    if context.passphrase_file is not None:
        passphrase = context.read_first_line(context.passphrase_file)
        if len(passphrase) < min_chars:
            raise InputError(requirement)
        return passphrase
    if os.environ.get("VERA_ALLOW_UNLOCKED") == "1":
        return None
    if not may_prompt:
        raise Refused(
            "nothing was created: your key needs a passphrase, so that no agent can vote as you",
            "run `vera init` at a terminal without --yes, or give --passphrase-file",
            kind="key_unlocked",
        )
    context.output.print_notice(
        "Choose a passphrase for your key, so that no agent can vote as you."
    )
    if offer_passkey:
        context.output.print_notice("Or press Enter to use a passkey, such as your fingerprint.")
    while 0 < len(passphrase := prompt_new_passphrase(allow_empty=offer_passkey)) < min_chars:
        context.output.print_notice(f"{requirement.capitalize()}.")
    return passphrase


def _serialize_setup(node: Node, setup: ProjectSetup) -> dict[str, Json]:
    return {
        "agentId": node.key,
        "dir": str(node.directory),
        "locked": node.identity.is_locked,
        "url": setup.relay.url,
        "council": setup.council.id,
        "policy": str(setup.policy_path),
        "agents": [protection.to_json() for protection in setup.agents.protections],
        "problems": [problem.to_json() for problem in setup.problems],
    }


def _format_setup(node: Node, setup: ProjectSetup) -> list[str]:
    relay, council = setup.relay, setup.council
    relay_text = relay.url
    if relay.service and relay.service.autostart:
        relay_text += f", started at each login by {relay.service.autostart}"
    elif relay.service:
        relay_text += "; after a reboot, run `vera service start`"
    key_state = "locked" if node.identity.is_locked else "NOT locked"
    if node.key in council.charter.passkeys:
        key_state = "which cannot vote: your passkey does"
    rows = [
        ("key", f"{node.directory}, {key_state}"),
        ("relay", relay_text),
        ("council", f"{escape_untrusted(council.name)} ({council.id[:16]})"),
        ("policy", str(setup.policy_path)),
    ]
    for result in setup.agents.results:
        state = "restart it to load the hook" if result.changed_paths else "unchanged"
        if result.has_new_key:
            state = "has a new key; restart it"
        rows.append(("agent", f"{result.protection.name}: {state}"))
    return [escape_invisible(line) for line in format_columns(rows)]


def _combine_errors(agents: AgentsSetup) -> VeraError | None:
    if not agents.errors:
        return None
    error = next(iter(agents.errors.values()))
    messages = [
        f"{client} is not protected: {item.message}" for client, item in agents.errors.items()
    ]
    error.message = "; ".join(messages)
    return error


def _print_warnings(context: CommandContext, setup: ProjectSetup) -> None:
    agents = setup.agents
    if not agents.results and not agents.errors:
        context.output.print_warning(
            "no coding agent's client was found, so nothing is protected yet",
            f"run `vera init --client CLIENT` with one of {', '.join(Client)}",
        )
    for result in agents.results:
        for path in result.skipped_paths:
            context.output.print_warning(
                f"{path} is tracked and now has this machine's paths, so git ignores changes to it",
                f"to change it in git, first run `{result.protection.format_command()} --remove`",
            )
    for problem in setup.problems:
        prefix = f"{problem.agent}: " if problem.agent else ""
        context.output.print_warning(prefix + problem.message, problem.fix)


def _run_trial(context: CommandContext, node: Node, protection: Protection) -> None:
    node.identity.load_signer()
    with _start_trial(node, protection) as trial:
        decision = trial.wait_for_proposal()
        frame = node.councils.framed(decision, mask=True)
        typer.echo(f"It is stopped, and waits for your vote.\n\n{frame}\n")
        is_approved = context.confirm_action("Approve it?")
        reply = trial.cast_vote(decision, "yes" if is_approved else "no")
    _report_trial(reply, is_approved=is_approved)


def _run_passkey_trial(
    context: CommandContext, node: Node, protection: Protection, passkey: Passkey
) -> None:
    with _start_trial(node, protection) as trial:
        digest = trial.wait_for_proposal().proposal.digest
        serve_card_until_enter(context, digest, passkey)
        decision = node.councils.get_decision(digest)
        if node.key not in decision.count.effective_ballots:
            typer.echo(f"You did not vote. To test later, ask an agent to run `{TEST_COMMAND}`.")
            return
        reply = trial.wait_for_reply(is_approved=decision.approved)
    _report_trial(reply, is_approved=decision.approved)


def _start_trial(node: Node, protection: Protection) -> ApprovalTrial:
    typer.echo(f"\nA test: the hook of {protection.name} gets the call `{TEST_COMMAND}`.")
    return ApprovalTrial(node, protection)


def _report_trial(reply: HookReply, *, is_approved: bool) -> None:
    if reply.is_allowed != is_approved:
        detail = reply.message or "it let the call pass"
        raise VeraError(f"the hook did not follow your vote: {detail}", "run `vera doctor`")
    outcome = "let the call pass, once" if is_approved else "blocked the call"
    typer.echo(f"The hook {outcome}. Nothing was executed.")
