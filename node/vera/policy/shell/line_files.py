"""The files that a shell line names, and what its earlier commands have put in them."""

import posixpath
from collections.abc import Iterable

from vera import limits
from vera.policy.operation import Access, PathUse
from vera.policy.paths import PathResolver
from vera.policy.shell.arguments import Invocation
from vera.policy.shell.file_commands import Arguments
from vera.policy.shell.programs import Output, Role
from vera.policy.shell.state import ShellState
from vera.policy.unknown import DOWNLOADED, SOME_NAME, UNKNOWN

PIPE_FILE_PREFIX = "/dev/fd/pipe"


class LineFiles:
    def __init__(self, resolver: PathResolver) -> None:
        self._resolver = resolver
        self._contents: dict[str, str] = {}
        self._has_unpacked_download = False

    def locate_path(self, path: str, access: Access, state: ShellState) -> list[PathUse]:
        uses = []
        for cwd in state.cwds:
            uses += self._resolver.locate_path(cwd, path, access, state.host)
        return uses

    def is_directory(self, path: str, state: ShellState) -> bool:
        return self._resolver.is_directory(self._normalize_path(path, state), state.host)

    def exists(self, path: str, state: ShellState) -> bool:
        return self._resolver.context.file_system.exists(self._normalize_path(path, state))

    def create_pipe_file(self, content: str) -> str:
        """Return the path that a process substitution with the output `content` expands to."""
        path = f"{PIPE_FILE_PREFIX}{len(self._contents)}"
        self._contents[path] = content
        return path

    def read_content(self, paths: Iterable[str], state: ShellState) -> str:
        """Return the content of `paths`, as far as earlier commands of the line determine it."""
        content = ""
        for path in paths:
            content += self._contents.get(self._normalize_path(path, state), UNKNOWN)
            if len(content) > limits.MAX_SHELL_CHARS:
                return UNKNOWN
        return content

    def take_script(self, path: str, state: ShellState) -> str:
        """Return a script's content, and remove it, so that one that runs itself is read once."""
        path = self._normalize_path(path, state)
        if path in self._contents:
            return self._contents.pop(path)
        is_new = self._has_unpacked_download and not self.exists(path, state)
        return DOWNLOADED if is_new else UNKNOWN

    def append_content(self, path: str, state: ShellState, content: str) -> None:
        # Overwriting is treated as appending, because either write may be the one that runs.
        path = self._normalize_path(path, state)
        if not path.startswith("/dev/"):
            content = self._contents.get(path, "") + content
            self._contents[path] = content if len(content) <= limits.MAX_SHELL_CHARS else UNKNOWN

    def record_command(
        self, invocation: Invocation, arguments: Arguments, state: ShellState, input_text: str
    ) -> None:
        """Record the directories, links and content that a command creates."""
        name = invocation.name
        targets = [path for role, path in arguments if role is Role.WRITE]
        if name == "mkdir":
            directories = [self._normalize_path(path, state) for path in invocation.operands]
            self._resolver.created_directories.update(directories)
        elif name == "ln" and invocation.has_option("-s"):
            for source, path in zip(invocation.operands, targets, strict=False):
                source = self._normalize_path(source, state) if source.startswith("~") else source
                self._resolver.add_link(self._normalize_path(path, state), source)
        elif name in ("cp", "mv", "install"):
            for source, path in zip(invocation.operands, targets, strict=False):
                self.append_content(path, state, self.read_content([source], state))
        elif name in ("tar", "unzip"):
            is_unpacking = any(path.endswith(SOME_NAME) for path in targets)
            self._has_unpacked_download |= is_unpacking and DOWNLOADED in input_text
        elif name == "tee" or invocation.program.output is Output.DOWNLOAD:
            for path in targets:
                self.append_content(path, state, input_text if name == "tee" else DOWNLOADED)

    def _normalize_path(self, path: str, state: ShellState) -> str:
        return posixpath.normpath(self._resolver.join_path(state.cwds[0], path))
