"""Resolves the paths of one call, and classifies the location of each."""

import fnmatch
import posixpath
import re
from typing import NamedTuple

from vera import limits
from vera.policy.model import CallContext
from vera.policy.operation import Access, Location, PathUse
from vera.policy.protected import CLIENT_DIRECTORIES, get_protected_paths
from vera.policy.unknown import SOME_NAME, UNKNOWN, is_known, is_pattern

_STREAM_PATH = re.compile(r"/dev/(?:null|zero|tty|stdin|stdout|stderr|u?random|fd/[^/]+)")
_ALL_ENTRIES = ("*", ".*", "**", "*.*", ".[!.]*", ".[^.]*", ".??*")


class Mount(NamedTuple):
    container_path: str
    local_path: str
    is_writable: bool


class Host(NamedTuple):
    """The machine or container on which a command runs."""

    is_local: bool
    is_disposable: bool = False  # A new container, in which only the mounts matter.
    mounts: tuple[Mount, ...] = ()


LOCAL_HOST = Host(is_local=True)
REMOTE_HOST = Host(is_local=False)


class _Entry(NamedTuple):
    path: str  # Without symbolic links. The root is the empty string.
    is_protected: bool


_ROOT = _Entry("", is_protected=False)


def is_within(path: str, directory: str) -> bool:
    return path == directory or path.startswith(f"{directory}/")


class PathResolver:
    def __init__(self, context: CallContext) -> None:
        self.context = context
        # What earlier commands of the same line create.
        self.created_links: dict[str, str] = {}
        self.created_directories: set[str] = set()
        self._file_system = context.file_system
        self._protected = get_protected_paths(
            context.workspace, context.home, context.protected_paths
        )
        self._remaining_entries = limits.MAX_PATTERN_ENTRIES
        self._entries: dict[str, _Entry] = {}

    def join_path(self, cwd: str, path: str) -> str:
        """Return `path` as an absolute path, or `UNKNOWN`."""
        if path.startswith("/"):
            return path
        if path.startswith("~"):
            user, separator, rest = path[1:].partition("/")
            home = f"{posixpath.dirname(self.context.home)}/{user}" if user else self.context.home
            return UNKNOWN if user[:1] in ("+", "-") else home + separator + rest
        if path.startswith(UNKNOWN) or cwd.startswith(UNKNOWN):
            return UNKNOWN
        return f"{cwd}/{path}"

    def is_directory(self, path: str, host: Host) -> bool:
        if path in self.created_directories or path in self.context.temporary_directories:
            return True
        if not host.is_local:
            return False
        is_base = path in (self.context.workspace, self.context.home)
        return is_base or self._file_system.is_directory(path)

    def add_link(self, path: str, target: str) -> None:
        self.created_links[path] = target
        self._entries.clear()

    def locate_path(self, cwd: str, path: str, access: Access, host: Host) -> list[PathUse]:
        """Return the use of `path`, and of each file that it matches if it is a pattern."""
        path = self.join_path(cwd, path)
        if path == UNKNOWN or len(path) > limits.MAX_PATH_CHARS:
            return [PathUse(UNKNOWN, UNKNOWN, access, Location.UNKNOWN)]
        if path.startswith("/dev/") and _STREAM_PATH.fullmatch(path):
            return []
        if not host.is_local:
            return self._locate_remote_path(posixpath.normpath(path), access, host)
        uses = [self._locate_local_path(path, access)]
        if is_pattern(path) and is_known(path):
            uses += [self._locate_local_path(match, access) for match in self._expand_pattern(path)]
        return uses

    def _expand_pattern(self, pattern: str) -> list[str]:
        """Return the existing matches, until the call's limit of directory entries is reached."""
        matches = [""]
        for part in pattern.split("/")[1:]:
            if not is_pattern(part):
                matches = [f"{directory}/{part}" for directory in matches]
                continue
            directories, matches = matches, []
            for directory in directories:
                names = self._file_system.list_directory(f"{directory}/", self._remaining_entries)
                self._remaining_entries -= len(names)
                if not part.startswith("."):
                    names = [name for name in names if not name.startswith(".")]
                matches += [f"{directory}/{name}" for name in fnmatch.filter(names, part)]
        return list(filter(self._file_system.exists, matches))

    def _locate_remote_path(self, path: str, access: Access, host: Host) -> list[PathUse]:
        for mount in host.mounts:
            if is_within(path, mount.container_path) and (
                mount.is_writable or access is Access.READ
            ):
                path = mount.local_path + path.removeprefix(mount.container_path)
                return self.locate_path(UNKNOWN, path, access, LOCAL_HOST)
        is_temporary = host.is_disposable or path.startswith(("/tmp/", "/var/tmp/"))
        return [
            PathUse(path, path, access, Location.TEMPORARY if is_temporary else Location.OUTSIDE)
        ]

    def _locate_local_path(self, path: str, access: Access) -> PathUse:
        parent, _, name = path.rpartition("/")
        # Deleting a symbolic link leaves its target.
        entry = self._resolve_name(self._resolve_path(parent), name, access is not Access.DELETE)
        resolved_path = entry.path or "/"
        if entry.is_protected or self._contains_protected_path(resolved_path, access):
            location = Location.PROTECTED
        else:
            location = self._get_location(resolved_path, access)
        return PathUse(resolved_path, posixpath.normpath(path), access, location)

    def _resolve_path(self, path: str, depth: int = 0) -> _Entry:
        if path == self.context.workspace and path != "/":
            return _Entry(path, is_protected=False)
        entry = self._entries.get(path)
        if entry is None:
            entry = _ROOT
            for name in path.split("/"):
                entry = self._resolve_name(entry, name, True, depth)
            self._entries[path] = entry
        return entry

    def _resolve_name(
        self, parent: _Entry, name: str, follows_link: bool, depth: int = 0
    ) -> _Entry:
        if name in ("", "."):
            return parent
        if name == "..":
            return self._resolve_path(parent.path.rpartition("/")[0], depth)
        path = f"{parent.path}/{name}"
        workspace = self.context.workspace
        if is_within(workspace, path):
            # A node directory can hold a project. Only its own entries are protected then.
            return _Entry(path, is_protected=False)
        is_protected = parent.is_protected or path.lower() in self._protected.lowercase_paths
        if is_within(workspace, parent.path) and self._file_system.is_node_entry(parent.path, name):
            is_protected = True
        target = self.created_links.get(path)
        if target is None and not self._file_system.exists(path):
            return _Entry(path, is_protected)
        target = target or self._file_system.read_link(path)
        if target and follows_link and depth < limits.MAX_LINK_DEPTH:
            entry = self._resolve_path(posixpath.join(f"{parent.path}/", target), depth + 1)
            return _Entry(entry.path, is_protected or entry.is_protected)
        return _Entry(path, is_protected or self._file_system.is_node_directory(path))

    def _contains_protected_path(self, path: str, access: Access) -> bool:
        contained_paths = self._protected.paths_by_ancestor.get(path.lower(), ())
        if access is Access.REFERENCE:
            return False
        if access is Access.READ:
            return any(map(self._file_system.is_node_directory, contained_paths))
        # A directory that is copied or linked here could bring a settings file with it.
        directory = path.lower().removesuffix(f"/{SOME_NAME}")
        if access is Access.WRITE and posixpath.basename(directory) in CLIENT_DIRECTORIES:
            return directory in self._protected.paths_by_ancestor
        return any(map(self._file_system.exists, contained_paths))

    def _get_location(self, path: str, access: Access) -> Location:
        workspace, home = self.context.workspace, self.context.home
        if access is Access.DELETE:
            parent, _, name = path.rpartition("/")
            if name in _ALL_ENTRIES and SOME_NAME not in parent:
                path = parent or "/"
            elif parent == workspace and not name.strip(f"{UNKNOWN}*"):
                return Location.UNKNOWN
            if path == workspace:
                return Location.ROOT
        if SOME_NAME in path and self._can_reach_protected_path(path, access):
            return Location.UNKNOWN
        if workspace != "/" and is_within(path, workspace):
            # An agent that was started in the home directory does not own everything in it.
            is_sensitive = access is Access.DELETE or path.startswith(f"{home}/.")
            return (
                Location.OUTSIDE if is_sensitive and is_within(home, workspace) else Location.INSIDE
            )
        if is_within(workspace, path) or is_within(home, path):
            return Location.OUTSIDE
        for directory in self.context.temporary_directories:
            # A home directory can be in a temporary one, as it is in some containers.
            is_in_home = is_within(path, home) and is_within(home, directory)
            is_whole_directory = path == directory and access is Access.DELETE
            if is_within(path, directory) and not is_in_home and not is_whole_directory:
                return Location.TEMPORARY
        return Location.OUTSIDE

    def _can_reach_protected_path(self, path: str, access: Access) -> bool:
        """Return whether a search's results, for which `path` stands, can be protected."""
        directory, _, name_pattern = path.partition(f"/{SOME_NAME}/")
        if not name_pattern or access not in (Access.WRITE, Access.DELETE):
            return False
        for protected_path in self._protected.paths:
            if is_within(protected_path, directory) and self._file_system.exists(protected_path):
                names = protected_path.removeprefix(directory).split("/")
                if any(fnmatch.fnmatch(name, name_pattern) for name in names if name):
                    return True
        return False
