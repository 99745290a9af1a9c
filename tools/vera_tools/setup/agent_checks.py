"""The checks of one protected agent: its membership, its client's settings and its hook."""

import shlex
from collections.abc import Iterable

from vera import Node
from vera.council.tally import apply_rule
from vera.directory.paths import has_identity
from vera.gate.required_rules import list_rule_names
from vera.policy.config import GateConfig
from vera.policy.evaluation import list_approval_requirements
from vera.policy.model import Allow, Deny, PolicyDecision
from vera.policy.rules import CallPolicy
from vera.text.escaping import quote_untrusted
from vera_tools.hooks.settings import read_hook_settings
from vera_tools.protect.inspection import inspect_protection
from vera_tools.protect.model import Host, Protection
from vera_tools.setup.checks import Check, CheckBuilder, format_run_fix
from vera_tools.setup.hook_calls import HookReply, predict_decision, send_hook_call

# The checks `policy`, `council` and `agent` report these problems.
_OTHER_PROBLEM_KINDS = ("policy_invalid", "council_unknown", "not_a_proposer")
_ALLOWED_COMMANDS = ("pwd", "ls", "git status")


def check_agent(node: Node, protection: Protection, config: GateConfig | None) -> Check:
    """`node` is the person's, and has just synced. `config` is None if its council is unusable."""
    builder = CheckBuilder("agent", protection.name)
    repair_fix = f"run `{protection.format_command()}`"
    directory = protection.directory
    if not has_identity(directory):
        return builder.build_failure(f"{directory} has no key", f"delete it, and {repair_fix}")
    with Node(directory) as agent:
        access_policy = node.trust.get_policy()
        if access_policy.is_revoked(agent.key):
            fix = f"for a new key, delete {directory} and {repair_fix}"
            return builder.build_failure("its key is revoked", fix)
        if not agent.relays.list_relays():
            return builder.build_failure("it has joined no relay", repair_fix)
        if not access_policy.can_post(agent.key):
            fix = f"have an admin run `vera grant --agent={agent.key}`"
            return builder.build_failure("its key may not post", fix)
        # A relay that the person cannot reach either has its own check.
        is_relay_up = any(relay.last_error is None for relay in node.relays.list_relays())
        if is_relay_up and (error := agent.sync(push=False).pull_error):
            return builder.build_failure(error.message, format_run_fix(node.directory, "init"))
        if config is None:
            return builder.build_success("admitted")
        return _check_proposer(builder, node, config, agent.key)


def _check_proposer(builder: CheckBuilder, node: Node, config: GateConfig, key: str) -> Check:
    charter = node.councils.find_council(config.council).charter
    if not charter.can_propose(key):
        message = "the charter does not let it propose, so each call that needs approval is denied"
        fix = f'add "*" or "{key}" to `proposers`, with `vera council amend`'
        return builder.build_failure(message, fix)
    access_policy = node.trust.get_policy()
    voters = [member for member in charter.electorate if not access_policy.is_revoked(member)]
    for requirement in list_approval_requirements(config.policy):
        for name in list_rule_names(requirement):
            if not apply_rule(charter.electorate, charter.rules[name], voters, key).approved:
                message = f"its proposals can never pass the rule {quote_untrusted(name)}"
                return builder.build_failure(
                    message, "see `vera council show`, and amend the charter"
                )
    return builder.build_success("admitted, and may propose")


def check_settings(protection: Protection, host: Host) -> list[Check]:
    builder = CheckBuilder("settings", protection.name)
    failures = [
        builder.build_failure(problem.message, problem.fix)
        for problem in inspect_protection(protection, host=host)
        if problem.kind not in _OTHER_PROBLEM_KINDS
    ]
    location = protection.project.root if protection.project else f"the {protection.scope} scope"
    return failures or [builder.build_success(f"intact in {location}")]


def check_hook(protection: Protection, policy: CallPolicy) -> Check:
    """Send the hook one call that `policy` allows and one that it denies.

    The decisions are computed first, so that neither call becomes a proposal.
    """
    builder = CheckBuilder("hook", protection.name)
    fix = f"run `{protection.format_command()}`"
    settings = read_hook_settings(protection.hook_directory)
    if settings and settings.policy_file != protection.policy_path:
        # Under that policy, a test call could become a proposal.
        message = f"it reads {settings.policy_file}, not {protection.policy_path}"
        return builder.build_failure(message, fix)
    key_path = protection.directory / "identity.json"
    denied_commands = [f"cat {shlex.quote(str(key_path))}", "vera unlock"]
    allowed = _find_command(protection, policy, _ALLOWED_COMMANDS, Allow)
    denied = _find_command(protection, policy, denied_commands, Deny)
    if allowed and not (reply := send_hook_call(protection, allowed[0])).is_allowed:
        return builder.build_failure(f"it blocked `{allowed[0]}`: {_format_reply(reply)}", fix)
    if policy.is_observing and allowed:
        return builder.build_success("it passed an allowed call")
    if denied is None or policy.is_observing:
        message = "the policy lets the agent read keys, so no denial was tested"
        return builder.build_warning(message, 'add "default" to `packs` in the policy')
    command, decision = denied
    reply = send_hook_call(protection, command)
    # A broken hook blocks too, but does not name the rule.
    if not reply.is_blocked or (decision.policy_rule or "") not in reply.message:
        return builder.build_failure(f"it did not deny `{command}`: {_format_reply(reply)}", fix)
    if allowed is None:
        message = "it blocked a denied call; the policy allows none of the test commands"
        return builder.build_warning(message, "allow `pwd` in the policy")
    return builder.build_success("it passed an allowed call, and blocked a denied one")


def _find_command(
    protection: Protection,
    policy: CallPolicy,
    commands: Iterable[str],
    decision_class: type[PolicyDecision],
) -> tuple[str, PolicyDecision] | None:
    for command in commands:
        decision = predict_decision(protection, policy, command)
        if isinstance(decision, decision_class):
            return command, decision
    return None


def _format_reply(reply: HookReply) -> str:
    return " ".join(reply.message.split()) or f"it exited with {reply.exit_code}"
