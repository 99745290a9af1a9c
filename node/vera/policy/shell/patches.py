"""Finds the files that a patch changes, in a unified diff or in the format of `apply_patch`."""

import re

from vera.policy.shell.file_commands import Arguments
from vera.policy.shell.programs import Role

_APPLY_PATCH_HEADER = re.compile(r"^[^\S\n]*\*\*\* (\w+) (?:File|to):(.+)", re.MULTILINE)
_DIFF_HEADER = re.compile(r"^--- (?:a/)?([^\t\n]+).*\n\+\+\+ (?:b/)?([^\t\n]+)", re.MULTILINE)
_RENAME_HEADER = re.compile(r"^(?:rename|copy) (from|to) (.+)$", re.MULTILINE)


def list_patch_arguments(patch: str) -> Arguments:
    arguments: Arguments = []
    for action, path in _APPLY_PATCH_HEADER.findall(patch):
        if action == "Move" and arguments:
            _, source = arguments[-1]
            arguments.append((Role.DELETE, source))
        arguments.append((Role.DELETE if action == "Delete" else Role.WRITE, path.strip()))
    for old_path, new_path in _DIFF_HEADER.findall(patch):
        arguments += [(Role.WRITE, old_path), (Role.WRITE, new_path)]
    for direction, path in _RENAME_HEADER.findall(patch):
        arguments.append((Role.DELETE if direction == "from" else Role.WRITE, path))
    return arguments
