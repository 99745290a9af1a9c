"""The `.gitignore` that keeps a node's keys and messages out of a git repository."""

from contextlib import suppress
from pathlib import Path

from vera.directory.paths import SERVER_DIRECTORIES, STORED_NAMES, has_identity, is_reserved_name
from vera.system import files

_IGNORE_ALL = b"*"
_HEADER = b"# vera: this directory holds a node's secret key and messages"
# The MCP server's import and export directory. It is private, but output may be written to it.
_EXCHANGE_DIRECTORY = "exchange"
_RULES = tuple(f"/{name}".encode() for name in (*STORED_NAMES, _EXCHANGE_DIRECTORY))


def ensure_gitignore(directory: Path) -> None:
    """Make git ignore the node's files in `directory`, and those of its relay and witness."""
    with suppress(OSError):  # opening a read-only directory must succeed
        _update_gitignore(directory)
    for name in SERVER_DIRECTORIES:
        with suppress(OSError):
            if has_identity(directory / name):
                _update_gitignore(directory / name)


def _update_gitignore(directory: Path) -> None:
    path = directory / ".gitignore"
    if path.is_symlink():  # git ignores a symlink, and its target belongs to the user
        return
    if not path.exists():
        rules = [_HEADER, *_RULES] if _may_contain_project(directory) else [_IGNORE_ALL]
        files.replace_file(path, b"\n".join(rules) + b"\n")
        return
    lines = path.read_bytes().splitlines()
    if lines and lines[-1] == _IGNORE_ALL:  # the last matching rule takes precedence
        return
    missing_rules = [rule for rule in _RULES if rule not in lines]
    if missing_rules:
        with open(path, "ab") as file:
            # The existing content may lack its final line feed.
            file.write(b"\n" + b"\n".join([_HEADER, *missing_rules]) + b"\n")
            file.flush()
            files.sync_file(file.fileno())


def _may_contain_project(directory: Path) -> bool:
    """Return whether `directory` contains files of the user, or is the working directory."""
    for entry in directory.iterdir():
        if entry.name in SERVER_DIRECTORIES and not has_identity(entry):
            return True
        if not (is_reserved_name(entry.name) or entry.name == _EXCHANGE_DIRECTORY):
            return True
    return directory.samefile(".")
