"""Changes a client's files to match a list of protections.

Every edit is computed before the first write, so a file that cannot be parsed changes nothing.
The state file is written before the settings and again after them, so an interrupted update can
be repeated or removed.
"""

import os
import stat
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from vera.errors import InputError, StoreError
from vera.system import files
from vera_tools.protect import git
from vera_tools.protect.documents import read_settings_text
from vera_tools.protect.entries import (
    Entry,
    EntryKind,
    apply_entry,
    is_entry_present,
    revert_entries,
)
from vera_tools.protect.model import Protection
from vera_tools.protect.privileges import use_original_privileges
from vera_tools.protect.store import Backup, ClientState, StateFile


@dataclass(frozen=True)
class FileChange:
    path: Path
    old_text: str | None
    new_text: str | None
    applied_entries: list[Entry]
    backup: Backup | None


class SettingsUpdate:
    """Visits the files of the protections that differ from `state`, and of `target_name`.

    The files in `managed_directory` must be readable by every user.
    """

    def __init__(
        self,
        state: ClientState,
        protections: list[Protection],
        target_name: str,
        managed_directory: Path,
    ) -> None:
        self._state = state
        self.protections = protections
        self._managed_directory = managed_directory
        self._entries = _list_unique(
            entry for protection in protections for entry in protection.entries
        )
        visited = [
            item
            for item in protections
            if item.name == target_name or item not in state.protections
        ]
        paths = [path for protection in visited for path in protection.files]
        paths += [entry.path for entry in state.applied_entries if entry not in self._entries]
        self._changes = [self._plan_file_change(path) for path in _list_unique(paths)]
        self.changed_paths = [
            change.path for change in self._changes if change.new_text != change.old_text
        ]
        for path in self.changed_paths:
            with use_original_privileges(is_enabled=self._is_managed(path)):
                _check_writable(path)

    def write_files(self, state_file: StateFile) -> ClientState:
        state = self._state
        visited_paths = [change.path for change in self._changes]
        new_entries = [entry for change in self._changes for entry in change.applied_entries]
        new_backups = [change.backup for change in self._changes if change.backup]
        new_paths = [change.path for change in self._changes if change.new_text is not None]
        directories = _list_unique([*state.created_directories, *_list_missing_parents(new_paths)])
        used_paths = {entry.path for entry in self._entries}
        tracked_paths = [path for path in new_paths if self._is_tracked_project_file(path)]
        skipped_paths = _list_unique([*state.skipped_paths, *tracked_paths])
        names = [protection.name for protection in self.protections]
        removed_protections = [item for item in state.protections if item.name not in names]
        if self.changed_paths or tracked_paths:
            interim_state = ClientState(
                [*self.protections, *removed_protections],
                _list_unique([*new_entries, *state.applied_entries]),
                _list_unique([*state.backups, *new_backups]),
                directories,
                skipped_paths,
            )
            state_file.write_state(interim_state)

        for path in tracked_paths:
            git.set_skip_worktree(path, is_skipped=True)
        # Files that gain entries come first, so a hook that moves is never absent.
        for change in sorted(self._changes, key=lambda change: not change.applied_entries):
            if change.new_text != change.old_text:
                is_managed = self._is_managed(change.path)
                with use_original_privileges(is_enabled=is_managed):
                    _write_change(change, is_public=is_managed)
        for path in set(skipped_paths) - used_paths:
            git.set_skip_worktree(path, is_skipped=False)
        for directory in sorted(directories, reverse=True):
            with use_original_privileges(is_enabled=self._is_managed(directory)), suppress(OSError):
                directory.rmdir()

        kept_entries = [entry for entry in state.applied_entries if entry.path not in visited_paths]
        kept_backups = [backup for backup in state.backups if backup.path not in visited_paths]
        final_state = ClientState(
            self.protections,
            sorted([*kept_entries, *new_entries], key=lambda entry: entry.path),
            sorted([*kept_backups, *new_backups], key=lambda backup: backup.path),
            [directory for directory in directories if directory.exists()],
            [path for path in skipped_paths if path in used_paths],
        )
        state_file.write_state(final_state)
        return final_state

    def _plan_file_change(self, path: Path) -> FileChange:
        expected_entries = [entry for entry in self._entries if entry.path == path]
        old_entries = [entry for entry in self._state.applied_entries if entry.path == path]
        backup = next((backup for backup in self._state.backups if backup.path == path), None)
        old_text = text = read_settings_text(path)
        applied_entries = []
        for entry in expected_entries:
            if not is_entry_present(entry, text):
                text, entry = apply_entry(entry, text, old_entries)
                applied_entries.append(entry)
            elif entry in old_entries:
                applied_entries.append(old_entries[old_entries.index(entry)])
            elif entry.kind in (EntryKind.HOOK, EntryKind.FILE):
                applied_entries.append(entry)  # Only vera can have written it.
        obsolete_entries = [
            entry for entry in old_entries if not _is_replaced(entry, expected_entries)
        ]
        text = revert_entries(obsolete_entries, text)

        if not expected_entries:
            if backup and backup.reverted_text == text and old_text is not None:
                text = backup.original_text
            return FileChange(path, old_text, text, [], None)
        if not old_entries and text != old_text:
            reverted_text = revert_entries(applied_entries, text)
            if reverted_text != old_text:
                backup = Backup(path, reverted_text, old_text)
        return FileChange(path, old_text, text, applied_entries, backup)

    def _is_managed(self, path: Path) -> bool:
        return path.is_relative_to(self._managed_directory)

    def _is_tracked_project_file(self, path: Path) -> bool:
        is_in_project = any(
            path in protection.files and protection.find_worktree(path)
            for protection in self.protections
        )
        return is_in_project and git.is_change_visible(path)


def _is_replaced(entry: Entry, expected_entries: Collection[Entry]) -> bool:
    """Return whether one of `expected_entries` is `entry`, or has overwritten it."""
    if entry.kind in (EntryKind.ITEM, EntryKind.LINE):
        return entry in expected_entries
    return any(other.keys == entry.keys for other in expected_entries)


def _list_unique[T](items: Iterable[T]) -> list[T]:
    """Unlike a set, this keeps the order and accepts unhashable items."""
    unique_items: list[T] = []
    for item in items:
        if item not in unique_items:
            unique_items.append(item)
    return unique_items


def _list_missing_parents(paths: Iterable[Path]) -> list[Path]:
    return [parent for path in paths for parent in path.resolve().parents if not parent.exists()]


def _check_writable(path: Path) -> None:
    target = path.resolve()
    directory = next(parent for parent in target.parents if parent.exists())
    if not directory.is_dir():
        raise InputError(f"cannot write {path}: {directory} is not a directory")
    if not os.access(directory, os.W_OK, effective_ids=True):
        raise StoreError(
            f"cannot write {path}: {directory} is not writable",
            "choose another --scope, or for --scope managed use `sudo` and --dir",
            kind="not_writable",
        )


def _write_change(change: FileChange, *, is_public: bool) -> None:
    # A symlink stays, and its target is replaced.
    target = change.path.resolve()
    if read_settings_text(target) != change.old_text:
        raise StoreError(f"another program has just changed {change.path}", "try again")
    if change.new_text is None:
        target.unlink()
        return
    for directory in reversed(_list_missing_parents([target])):
        directory.mkdir()
        if is_public:
            directory.chmod(0o755)
    with files.open_atomic_writer(target) as file:
        file.write(change.new_text.encode())
        if change.old_text is not None:
            status = target.stat()
            with suppress(PermissionError):
                os.fchown(file.fileno(), status.st_uid, status.st_gid)
            os.fchmod(file.fileno(), stat.S_IMODE(status.st_mode))
        elif is_public:
            os.fchmod(file.fileno(), 0o644)
