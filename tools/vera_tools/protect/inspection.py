"""Finds the reasons for which a protected client would skip its hook, or the hook would fail."""

import json
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from vera import Node
from vera.directory.paths import has_identity
from vera.errors import VeraError
from vera_tools.hooks.settings import SETTINGS_FILE_NAME, read_hook_settings
from vera_tools.protect.clients.base import ClientSettings
from vera_tools.protect.clients.registry import get_client_settings
from vera_tools.protect.documents import read_settings_text
from vera_tools.protect.entries import Entry, EntryKind, is_entry_present
from vera_tools.protect.git import Project, list_worktrees
from vera_tools.protect.model import Host, Problem, Protection
from vera_tools.protect.policy_file import read_policy_file
from vera_tools.protect.store import StateFile


def inspect_protection(
    protection: Protection, *, cwd: Path | None = None, host: Host | None = None
) -> list[Problem]:
    """Return the problems of `protection`. It reads local files only, and runs no hook.

    A user or managed protection is checked against the settings of the project in `cwd`.
    """
    settings = get_client_settings(protection.client, host)
    project = protection.project or Project.from_directory(cwd or Path.cwd())
    if not project.root.is_dir():
        fix = f"run `{protection.format_command(in_project=False)} --remove`"
        return [Problem("workspace_missing", f"{project.root} no longer exists", fix)]
    admin_directory = protection.directory.parent.parent
    protections = StateFile(admin_directory, protection.client).read_state().protections
    owner = next(
        (item for item in protections if item.directory == protection.hook_directory), protection
    )
    problems = [
        *_find_entry_problems(settings, owner),
        *_find_entry_problems(settings, protection),
        *settings.find_problems(owner, project),
        *_find_agent_problems(owner),
        *_find_unguarded_worktrees(settings, owner, protections),
    ]
    return list(dict.fromkeys(problems))


def _describe_repair(kind: str, message: str, protection: Protection) -> Problem:
    return Problem(kind, message, f"run `{protection.format_command()}`")


def _find_entry_problems(settings: ClientSettings, protection: Protection) -> Iterator[Problem]:
    for entry in protection.entries:
        # The client's own check reports its trust records.
        if entry.kind is EntryKind.LINE or entry.keys[:2] == ("hooks", "state"):
            continue
        try:
            text = read_settings_text(entry.path)
            is_present = is_entry_present(entry, text)
        except VeraError as error:
            yield Problem("settings_invalid", error.message, f"correct {entry.path}")
            continue
        if not is_present:
            yield _describe_missing_entry(entry, text, protection)
        elif entry.kind is EntryKind.HOOK and entry.path.suffix == ".json":
            yield from _find_syntax_problems(settings, entry.path, text or "")


def _describe_missing_entry(entry: Entry, text: str | None, protection: Protection) -> Problem:
    is_hook = entry.kind in (EntryKind.HOOK, EntryKind.FILE)
    subject = "the hook" if is_hook else f"`{'.'.join(entry.keys)}`"
    if json.dumps(str(protection.directory), ensure_ascii=False)[1:-1] in (text or ""):
        message = f"{subject} in {entry.path} is not as vera wrote it"
        return _describe_repair("entry_altered", message, protection)
    return _describe_repair("entry_missing", f"{subject} is not in {entry.path}", protection)


def _find_syntax_problems(settings: ClientSettings, path: Path, text: str) -> Iterator[Problem]:
    """vera accepts more syntax than some clients, which then skip the whole file."""
    body = text.removeprefix("\ufeff")
    if body != text and not settings.accepts_byte_order_mark:
        message = f"{settings.title} cannot load {path}, which starts with a byte order mark"
        yield Problem("settings_invalid", message, "save it as UTF-8 without that mark")
    if not settings.accepts_comments:
        try:
            json.loads(body, parse_constant=_reject_constant)
        except ValueError as error:
            message = f"{settings.title} cannot load {path}, which is not strict JSON: {error}"
            fix = "delete its comments and trailing commas, and any NaN or Infinity"
            yield Problem("settings_invalid", message, fix)


def _reject_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON value")


def _find_agent_problems(protection: Protection) -> Iterator[Problem]:
    directory = protection.directory
    if not has_identity(directory):
        yield _describe_repair("agent_missing", f"{directory} has no key", protection)
        return
    try:
        has_hook_settings = read_hook_settings(directory) is not None
    except VeraError:
        has_hook_settings = False
    if not has_hook_settings:
        message = f"{directory / SETTINGS_FILE_NAME} is missing or damaged"
        yield _describe_repair("agent_missing", message, protection)
    for argument in shlex.split(protection.hook_command):
        if argument.startswith("/") and not Path(argument).exists():
            yield _describe_repair(
                "hook_outdated", f"the hook needs {argument}, which is missing", protection
            )
    try:
        council_id = read_policy_file(protection.policy_path).council
    except VeraError as error:
        yield Problem("policy_invalid", error.message, f"correct {protection.policy_path}")
        return
    yield from _find_council_problems(protection, council_id)


def _find_council_problems(protection: Protection, council_id: str) -> Iterator[Problem]:
    with Node(protection.directory) as agent:
        is_trusted = council_id in agent.councils.list_trusted_ids()
    if not is_trusted:
        message = f"{protection.name} does not trust the council of {protection.policy_path}"
        yield _describe_repair("council_untrusted", message, protection)
        return
    # The admin's log is newer than an idle agent's, if the admin has voted on an amendment.
    for directory in (protection.directory.parent.parent, protection.directory):
        with Node(directory) as node:
            councils = [
                council for council in node.councils.list_councils() if council.id == council_id
            ]
        if councils:
            break
    else:
        message = f"the log has no charter for the council of {protection.policy_path}"
        yield Problem("council_unknown", message, f"correct `council` in {protection.policy_path}")
        return
    if not councils[0].charter.can_propose(protection.key):
        yield Problem(
            "not_a_proposer",
            f"the charter does not let {protection.name} propose, so guarded calls are denied",
            f'add "*" or "{protection.key}" to its `proposers`, with `vera council amend`',
        )


def _find_unguarded_worktrees(
    settings: ClientSettings, owner: Protection, protections: list[Protection]
) -> Iterator[Problem]:
    if owner.project is None:
        return
    protected_roots = [item.project.root for item in protections if item.project]
    for worktree in list_worktrees(owner.project.root):
        # The worktrees of a bare repository have no main worktree whose hook they could share.
        shares_hook = Project.from_directory(worktree).main_root == owner.project.main_root
        is_guarded = shares_hook and settings.is_worktree_guarded(worktree)
        if worktree not in protected_roots and not is_guarded:
            yield Problem(
                "worktree_unprotected",
                f"{settings.title} runs no hook in the worktree {worktree}",
                f"run `vera protect {owner.client}` there, or anywhere with --scope user",
            )
