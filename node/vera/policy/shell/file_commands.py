"""The files of the commands whose arguments `programs.toml` cannot describe."""

import posixpath
import re
from collections.abc import Callable

from vera.policy.shell.arguments import Invocation
from vera.policy.shell.programs import Role
from vera.policy.unknown import SOME_NAME, is_known

type Arguments = list[tuple[Role, str]]

_COPY_COMMANDS = frozenset(("cp", "mv", "ln", "install", "rsync", "scp", "git mv"))


def list_file_arguments(invocation: Invocation, is_directory: Callable[[str], bool]) -> Arguments:
    """Return each argument of `invocation` with its role."""
    name = invocation.name
    if name in _COPY_COMMANDS:
        return _list_copy_arguments(invocation, is_directory)
    if name == "tar":
        return _list_tar_arguments(invocation)
    if name == "git rm" and invocation.has_option("--cached", "-n", "--dry-run"):
        return []
    if name == "unzip" and not invocation.has_option("-l", "-t", "-p", "-v", "-Z"):
        directory = (invocation.list_option_values("-d") or [""])[-1]
        archives = [(Role.READ, path) for path in invocation.operands[:1]]
        return [*archives, (Role.WRITE, posixpath.join(directory, SOME_NAME))]
    if name == "curl" or name == "wget":
        return invocation.list_arguments() + _list_download_files(invocation)
    if name == "alias":
        return [(Role.SCRIPT, operand.partition("=")[2]) for operand in invocation.operands]
    if name == "dd":
        roles = {"if": Role.READ, "of": Role.WRITE}
        operands = [operand.partition("=") for operand in invocation.operands]
        return [(roles.get(key, Role.TEXT), value) for key, _, value in operands]
    if name in ("chmod", "chown", "chgrp") and len(invocation.operands) == 1:
        return [
            (Role.WRITE, invocation.operands[0])
        ]  # The mode, such as `-x`, looks like an option.
    if name == "gzip" and not invocation.has_option("-c", "--stdout", "-l", "-t", "-k", "--keep"):
        return [(Role.WRITE, operand) for operand in invocation.operands]
    return invocation.list_arguments()


def is_remote_path(invocation: Invocation, path: str) -> bool:
    """Return whether `path` has the form `host:path` for a program that accepts that."""
    return invocation.name in ("rsync", "scp") and bool(re.match(r"[^/]+:", path))


def _list_copy_arguments(invocation: Invocation, is_directory: Callable[[str], bool]) -> Arguments:
    name = invocation.name.removeprefix("git ")
    sources = list(invocation.operands)
    arguments = list(invocation.option_values)
    is_dry_run = name == "rsync" and invocation.has_option("-n", "--dry-run", "--list-only")
    if is_dry_run or (name == "install" and invocation.has_option("-d")):
        return arguments + [(Role.REFERENCE, source) for source in sources]
    target_directories = [] if name == "rsync" else invocation.list_option_values("-t")
    if target_directories:
        destination = f"{target_directories[-1]}/"
    else:
        destination = sources.pop() if len(sources) > 1 else "."
    is_into_directory = len(sources) > 1 or destination.endswith(("/", ":"))
    if not invocation.has_option("-T") and is_directory(destination):
        is_into_directory = True
    for source in sources:
        arguments.append((Role.REFERENCE if name in ("ln", "mv") else Role.READ, source))
        if name == "mv" or invocation.has_option("--remove-source-files"):
            arguments.append((Role.DELETE, source))
        file_name = posixpath.basename(source if name == "rsync" else source.rstrip("/"))
        if file_name in ("", ".", ".."):
            file_name = SOME_NAME
        target = posixpath.join(destination, file_name) if is_into_directory else destination
        arguments.append((Role.WRITE, target))
        if name == "rsync" and file_name == SOME_NAME and _deletes_extra_files(invocation):
            arguments.append((Role.DELETE, posixpath.join(destination, "*")))
    return arguments


def _list_download_files(invocation: Invocation) -> Arguments:
    """Return the files that `curl -O` or `wget` would name after the URLs."""
    if invocation.has_option("-O", "--remote-name") != (invocation.name == "curl"):
        return []
    directory = (invocation.list_option_values("-P", "--output-dir") or [""])[-1]
    names = [posixpath.basename(url.partition("?")[0]) for url in invocation.operands]
    names = [name if is_known(name) else SOME_NAME for name in names]
    return [(Role.WRITE, posixpath.join(directory, name)) for name in names if name]


def _deletes_extra_files(invocation: Invocation) -> bool:
    return any(option.startswith("--del") for option in invocation.command.options)


def _list_tar_arguments(invocation: Invocation) -> Arguments:
    operands = list(invocation.operands)
    archives = invocation.list_option_values("-f", "--file")
    # The first argument can be a group of options without a hyphen.
    letters = operands.pop(0) if operands and operands[0] == invocation.command.argv[1] else ""
    if "f" in letters and operands:
        archives.append(operands.pop(0))
    directories = invocation.list_option_values("-C", "--directory") or [""]
    paths = [posixpath.join(directories[-1], operand) for operand in operands]
    if "x" in letters or invocation.has_option("-x", "--extract"):
        targets = paths or [posixpath.join(directories[-1], SOME_NAME)]
        role = Role.REFERENCE if invocation.has_option("-O") else Role.WRITE
        return [(Role.READ, path) for path in archives] + [(role, path) for path in targets]
    if "c" in letters or invocation.has_option("-c", "--create", "-r", "-u"):
        role = Role.DELETE if invocation.has_option("--remove-files") else Role.READ
        return [(Role.WRITE, path) for path in archives] + [(role, path) for path in paths]
    return [(Role.READ, path) for path in archives]
