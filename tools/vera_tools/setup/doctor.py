"""Runs the checks of `vera doctor`. It makes no proposal, and needs no passphrase."""

from collections.abc import Iterator
from pathlib import Path

from vera import Node
from vera.directory.paths import has_identity
from vera.errors import VeraError
from vera.policy.config import GateConfig
from vera_tools.protect.clients.registry import detect_clients
from vera_tools.protect.git import Project
from vera_tools.protect.model import Host, Protection
from vera_tools.protect.policy_file import POLICY_FILE_NAME
from vera_tools.protect.service import list_protections
from vera_tools.setup import agent_checks, node_checks
from vera_tools.setup.checks import Check, CheckBuilder, CheckStatus, format_run_fix


def run_checks(directory: Path, host: Host) -> Iterator[Check]:
    """Check the person's node in `directory`, and every agent that it has protected."""
    init_fix = format_run_fix(directory, "init")
    if not has_identity(directory):
        fix = f"{init_fix}, or check --dir and $VERA_DIR"
        yield CheckBuilder("key").build_failure(f"{directory} has no key", fix)
        return
    try:
        with Node(directory) as node:
            yield from _check_node(node)
            protections = list_protections(directory)
            yield from check_protections(node, protections, host, send_calls=True)
            yield from node_checks.check_lockout(node)
        yield from _check_coverage(directory, protections, host)
    except VeraError as error:
        yield CheckBuilder("directory").convert_error(error, format_run_fix(directory, "verify"))


def check_protections(
    node: Node, protections: list[Protection], host: Host, *, send_calls: bool
) -> Iterator[Check]:
    """Check `protections`, their policies and their councils. `node` has just synced."""
    policy_paths = dict.fromkeys(protection.policy_path for protection in protections)
    for policy_path in policy_paths or [node.directory / POLICY_FILE_NAME]:
        policy_check, config = node_checks.check_policy(node, policy_path)
        yield policy_check
        has_council = False
        if config:
            council_check = node_checks.check_council(node, config, policy_path)
            has_council = council_check.status is not CheckStatus.FAILED
            yield council_check
        for protection in protections:
            if protection.policy_path == policy_path:
                yield from _check_protection(
                    node, protection, config, host, has_council=has_council, send_calls=send_calls
                )


def _check_node(node: Node) -> Iterator[Check]:
    results = node.sync_if_joined(push=False).relay_results
    yield node_checks.check_key(node)
    if not results:
        yield CheckBuilder("relay").build_failure(
            "this directory has joined no relay", format_run_fix(node.directory, "init")
        )
        return
    yield node_checks.check_service(node, results)
    for result in results:
        yield node_checks.check_relay(node, result)
        if result.pulled:
            yield node_checks.check_clock(result)


def _check_protection(
    node: Node,
    protection: Protection,
    config: GateConfig | None,
    host: Host,
    *,
    has_council: bool,
    send_calls: bool,
) -> Iterator[Check]:
    has_workspace = protection.project is None or protection.project.root.is_dir()
    # One agent's damaged files must not hide the state of the others.
    try:
        yield agent_checks.check_agent(node, protection, config if has_council else None)
        yield from agent_checks.check_settings(protection, host)
        if send_calls and config and has_workspace:
            yield agent_checks.check_hook(protection, config.policy)
    except VeraError as error:
        builder = CheckBuilder("agent", protection.name)
        yield builder.convert_error(error, f"run `{protection.format_command()}`")


def _check_coverage(directory: Path, protections: list[Protection], host: Host) -> Iterator[Check]:
    """Report the installed clients that have no hook in the current repository."""
    builder = CheckBuilder("clients")
    if not protections:
        yield builder.build_failure(
            "none is protected", format_run_fix(directory, "init --client CLIENT")
        )
        return
    project = Project.from_directory(Path.cwd())
    if not (project.root / ".git").exists():
        return
    # The check `settings` reports the other worktrees of a protected repository.
    covered_clients = {
        protection.client
        for protection in protections
        if protection.project is None or protection.project.main_root == project.main_root
    }
    if names := [client for client in detect_clients(host) if client not in covered_clients]:
        message = f"not protected in {project.root}: {', '.join(names)}"
        yield builder.build_warning(message, format_run_fix(directory, "init"))
