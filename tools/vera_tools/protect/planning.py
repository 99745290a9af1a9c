"""Decides which of a client's protections install a hook, and computes their entries."""

from dataclasses import replace

from vera.errors import InputError
from vera_tools.hooks.command import HookEvent, build_hook_command
from vera_tools.mcp.client_config import build_server_command
from vera_tools.protect.clients.base import ClientSettings
from vera_tools.protect.git import build_exclude_entry
from vera_tools.protect.model import Protection


def plan_protections(
    settings: ClientSettings, protections: list[Protection], target_name: str | None = None
) -> list[Protection]:
    """Return `protections` with their entries.

    Only the one named `target_name`, and those that gain or lose the hook, get new entries.
    """
    planned_protections = []
    for protection in protections:
        if protection.project and not protection.project.root.is_dir():
            planned_protections.append(protection)  # Its worktree must not be created again.
            continue
        owner = _find_hook_owner(settings, protections, protection)
        if owner.policy_path != protection.policy_path:
            raise InputError(
                f"{owner.name} and {protection.name} would share one hook, but use different "
                f"policies: {owner.policy_path} and {protection.policy_path}",
                "give both the same --config, or remove one",
                kind="policy_conflict",
            )
        if protection.name == target_name or protection.hook_directory != owner.directory:
            protection = _add_entries(settings, replace(protection, hook_directory=owner.directory))
        planned_protections.append(protection)
    return planned_protections


def _find_hook_owner(
    settings: ClientSettings, protections: list[Protection], protection: Protection
) -> Protection:
    """A client runs the hooks of all scopes, so a second hook would need a second approval."""
    for other in protections:
        if other.project is None:
            return other
    hook_file = settings.get_hook_file(protection)
    candidates = [
        other
        for other in protections
        if other.project and other.project.root.is_dir()
        if settings.get_hook_file(other) == hook_file
    ]
    return candidates[0]


def _add_entries(settings: ClientSettings, protection: Protection) -> Protection:
    entries = list(settings.build_hook_entries(protection)) if protection.has_own_hook else []
    entries += settings.build_server_entries(protection, build_server_command(protection.directory))
    for path in dict.fromkeys(entry.path for entry in entries):
        worktree = protection.find_worktree(path)
        if worktree and (exclude_entry := build_exclude_entry(worktree, path)):
            entries.append(exclude_entry)
    command = build_hook_command(protection.hook_directory, protection.client, HookEvent.PRE_TOOL)
    return replace(protection, hook_command=command, entries=tuple(entries))
