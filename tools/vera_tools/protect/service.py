"""Protects a client, removes a protection, and lists an admin's protections."""

import re
import sys
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

from vera import Node, limits
from vera.errors import InputError, Refused, StoreError
from vera.system import files
from vera_tools.hooks.command import Client, stop_daemon
from vera_tools.hooks.settings import (
    DEFAULT_WAIT_SECONDS,
    SETTINGS_FILE_NAME,
    HookSettings,
    read_hook_settings,
    write_hook_settings,
)
from vera_tools.mcp.agent_setup import set_up_agent, validate_agent_name
from vera_tools.protect.clients.base import ClientSettings
from vera_tools.protect.clients.registry import get_client_settings
from vera_tools.protect.git import Project
from vera_tools.protect.model import Host, Protection, Scope
from vera_tools.protect.planning import plan_protections
from vera_tools.protect.policy_file import prepare_policy_file
from vera_tools.protect.protected_paths import list_protected_paths
from vera_tools.protect.store import STATE_DIRECTORY_NAME, StateFile
from vera_tools.protect.update import SettingsUpdate

AGENTS_DIRECTORY_NAME = "agents"


@dataclass(frozen=True)
class ProtectResult:
    protection: Protection
    changed_paths: list[Path]  # the client's files that were written or deleted
    skipped_paths: list[Path]  # tracked files whose local changes git was told to ignore
    has_new_key: bool = False  # whether an agent's deleted key was replaced


def list_protections(admin_directory: Path) -> list[Protection]:
    states = [StateFile(admin_directory, client).read_state() for client in Client]
    return [protection for state in states for protection in state.protections]


def protect_client(
    admin: Node,
    client: Client,
    *,
    name: str | None = None,
    scope: Scope = Scope.PROJECT,
    cwd: Path | None = None,
    wait_seconds: float | None = None,
    policy_path: Path | None = None,
    council: str | None = None,
    rule: str | None = None,
    host: Host | None = None,
) -> ProtectResult:
    """Give `client` an agent's key, the hook and the MCP server. A repetition changes nothing.

    The project is the worktree that contains `cwd`. `name`, `wait_seconds` and `policy_path`
    default to those of the existing protection. `admin` signs only to admit a new agent.
    """
    if sys.platform == "win32":
        raise InputError("hooks need a POSIX system", "use WSL", kind="unsupported")
    settings = get_client_settings(client, host)
    project = _find_project(scope, cwd, settings.host)
    if not admin.relays.list_relays():
        raise InputError(
            f"{admin.directory} has joined no relay", "run `vera init`, or check --dir"
        )
    with _lock_protections(admin.directory):
        state_file = StateFile(admin.directory, client)
        state = state_file.read_state()
        existing = _find_protection(state.protections, project)
        requested_name = existing.requested_name if existing else name
        if existing:
            _require_same_protection(existing, name, scope, project)
            name = existing.name
            policy_path = policy_path or existing.policy_path
        else:
            name = _choose_name(admin.directory, client, name, project)
            admin.sync_if_joined(push=False)
        if wait_seconds is None:
            wait_seconds = existing.wait_seconds if existing else DEFAULT_WAIT_SECONDS
        policy = prepare_policy_file(admin, policy_path, council, rule)
        directory = admin.directory / AGENTS_DIRECTORY_NAME / name
        target = Protection(
            name=name,
            requested_name=requested_name,
            client=client,
            scope=scope,
            key="",
            directory=directory,
            project=project,
            policy_path=policy.path,
            wait_seconds=wait_seconds,
            hook_directory=directory,
        )
        _build_hook_settings(settings, target)  # This validates `wait_seconds`.

        def plan_update(target: Protection) -> SettingsUpdate:
            protections = [target if item is existing else item for item in state.protections]
            if existing is None:
                protections.append(target)
            protections = plan_protections(settings, protections, target.name)
            return SettingsUpdate(state, protections, target.name, settings.managed_directory)

        # Refuse unusable settings before anything is created or signed.
        plan_update(target)
        policy.write_if_new()
        files.make_directory(directory.parent)
        agent = set_up_agent(directory, name, [policy.config.council], inviter=admin)
        if admin.trust.get_policy().is_revoked(agent.key):
            hint = f"delete {directory} to get a new key, or choose another --name"
            raise Refused(f"the key of {name} is revoked", hint, kind="revoked")
        update = plan_update(replace(target, key=agent.key))
        _write_hook_settings(settings, update.protections)
        new_state = update.write_files(state_file)
        _stop_unused_hooks(new_state.protections, new_state.protections)
    [protection] = [item for item in new_state.protections if item.name == name]
    skipped_paths = [path for path in new_state.skipped_paths if path not in state.skipped_paths]
    has_new_key = existing is not None and existing.key != agent.key
    return ProtectResult(protection, update.changed_paths, skipped_paths, has_new_key)


def remove_protection(
    admin_directory: Path,
    client: Client,
    *,
    name: str | None = None,
    scope: Scope = Scope.PROJECT,
    cwd: Path | None = None,
    host: Host | None = None,
) -> ProtectResult | None:
    """Restore the client's files, and keep the agent's key. Return None if it is not protected.

    Without `name`, it removes the protection of `scope` that applies in `cwd`.
    """
    settings = get_client_settings(client, host)
    state_file = StateFile(admin_directory, client)
    if not state_file.path.exists():
        return None
    with _lock_protections(admin_directory):
        state = state_file.read_state()
        project = Project.from_directory(cwd or Path.cwd()) if scope is Scope.PROJECT else None
        target = _find_protection(state.protections, project)
        if target and target.scope is not scope:
            target = None
        if name is not None and not (target and target.has_name(name)):
            target = next((item for item in state.protections if item.name == name), None)
        if target is None:
            return None
        protections = plan_protections(
            settings, [item for item in state.protections if item is not target]
        )
        update = SettingsUpdate(state, protections, target.name, settings.managed_directory)
        _write_hook_settings(settings, protections)
        update.write_files(state_file)
        _stop_unused_hooks(state.protections, protections)
    return ProtectResult(target, update.changed_paths, [])


def _lock_protections(admin_directory: Path) -> AbstractContextManager[None]:
    files.make_directory(admin_directory / STATE_DIRECTORY_NAME)
    return files.acquire_file_lock(admin_directory / STATE_DIRECTORY_NAME / "lock")


def _find_project(scope: Scope, cwd: Path | None, host: Host) -> Project | None:
    if scope is not Scope.PROJECT:
        return None
    project = Project.from_directory(cwd or Path.cwd())
    if project.root == host.home.resolve():
        # A client's project settings in this directory are its user settings.
        raise InputError(
            f"{project.root} is the home directory, not a project",
            "run this in a repository, or add --scope user",
        )
    return project


def _find_protection(protections: list[Protection], project: Project | None) -> Protection | None:
    """Return the protection of `project`, or without a project the user or managed one."""
    root = project and project.root
    return next(
        (item for item in protections if (item.project and item.project.root) == root), None
    )


def _require_same_protection(
    existing: Protection, name: str | None, scope: Scope, project: Project | None
) -> None:
    if existing.scope is not scope or (name is not None and not existing.has_name(name)):
        location = project.root if project else f"the {existing.scope} scope"
        raise InputError(
            f"{existing.client} is already protected in {location}, as {existing.name}",
            f"first run `{existing.format_command()} --remove`",
            kind="already_protected",
        )


def _choose_name(
    admin_directory: Path, client: Client, name: str | None, project: Project | None
) -> str:
    """Return `name` or the client's, with a suffix if it is taken, so that no key is shared."""
    base_name = validate_agent_name(client.value if name is None else name)
    clients_by_name = {
        item.name.casefold(): item.client for item in list_protections(admin_directory)
    }
    name_owner = clients_by_name.get(base_name.casefold())
    if name_owner is None:
        return base_name
    if name is not None and name_owner is not client:
        raise InputError(f"the agent {name} is used by {name_owner}", "choose another --name")
    suffix = re.sub(r"[^\w.-]+", "-", project.root.name) if project else "all"
    for number in count(1):
        ending = f"-{number}" if number > 1 else ""
        candidate = f"{base_name}-{suffix}"[: limits.MAX_NAME_CHARS - len(ending)] + ending
        if candidate.casefold() not in clients_by_name:
            break
    return candidate


def _build_hook_settings(settings: ClientSettings, protection: Protection) -> HookSettings:
    project = protection.project
    # A hook that other worktrees run too must derive the workspace from each call.
    is_shared = project and settings.shares_project_hooks and (project.root / ".git").exists()
    return HookSettings(
        client=protection.client,
        name=protection.name,
        policy_file=protection.policy_path,
        workspace=project.root if project and not is_shared else None,
        wait_seconds=protection.wait_seconds,
        protected_paths=list_protected_paths(settings, protection),
        repository=project.main_root if project and is_shared else None,
        project_paths=settings.project_paths,
    )


def _write_hook_settings(settings: ClientSettings, protections: list[Protection]) -> None:
    for protection in protections:
        if protection.has_own_hook and protection.directory.is_dir():
            hook_settings = _build_hook_settings(settings, protection)
            with suppress(StoreError):  # A damaged file is replaced.
                if read_hook_settings(protection.directory) == hook_settings:
                    continue
            write_hook_settings(protection.directory, hook_settings)


def _stop_unused_hooks(candidates: list[Protection], current: list[Protection]) -> None:
    used_directories = {protection.hook_directory for protection in current}
    for protection in candidates:
        settings_path = protection.directory / SETTINGS_FILE_NAME
        if protection.directory not in used_directories and settings_path.exists():
            settings_path.unlink()
            stop_daemon(protection.directory)
