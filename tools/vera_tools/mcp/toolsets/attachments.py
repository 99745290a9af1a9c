"""The tool that reads attachments, and the directory in which a model may use files."""

import codecs
import os
import threading
from pathlib import Path
from typing import IO

from vera import InputError, Node, Refused
from vera.directory.node_directory import resolve_directory
from vera.directory.paths import check_output_path
from vera.framing.frames import build_frame
from vera.framing.tagging import detect_tags
from vera.messages.attachments import OpenAttachment, parse_digest
from vera.text.escaping import quote_untrusted
from vera_tools.mcp import results
from vera_tools.mcp.arguments import Cursor, ListArgument, parse_list_argument
from vera_tools.mcp.declarations import declare_tool

_MAX_PAGE_BYTES = 8_000
_ENCODING_BY_BOM = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}


class AttachmentDirectory:
    """The only directory from which a model attaches files, and to which it saves them."""

    def __init__(self, path: str | None) -> None:
        self._path = None if path is None else resolve_directory(path).resolve()
        if self._path is not None and not self._path.is_dir():
            raise InputError(f"the directory for attachments, {path}, does not exist")

    def require_path(self) -> Path:
        if self._path is None:
            hint = "ask your operator to add --attach-dir DIRECTORY to `vera mcp`"
            raise Refused("this server may not use files", hint, kind="not_permitted")
        return self._path

    def resolve_files(self, argument: ListArgument | None) -> list[Path]:
        return [self._resolve_file(name) for name in parse_list_argument(argument or [], "attach")]

    def _resolve_file(self, name: str) -> Path:
        directory = self.require_path()
        if "\0" in name:
            raise InputError("a path in `attach` contains NUL")
        path = Path(os.path.realpath(directory / name))
        cause = None
        if not path.is_relative_to(directory):
            cause = f"it is outside {directory}"
        elif any(part.startswith(".") for part in path.relative_to(directory).parts):
            cause = "it is hidden, as `.env` and `.git` are"
        elif _is_node_file(path):
            cause = "it belongs to a node"
        elif path.is_file() and path.stat().st_nlink > 1:
            cause = "it has another hard link, which may be outside the directory"
        if cause:
            raise Refused(f"cannot attach {quote_untrusted(name)}: {cause}", kind="not_permitted")
        return path


class AttachmentTools:
    def __init__(self, node: Node, directory: AttachmentDirectory) -> None:
        self._node = node
        self._directory = directory
        self._lock = threading.Lock()
        # It stays open between pages, so that each page does not cost a download.
        self._current: OpenAttachment | None = None

    @declare_tool(
        "attachment",
        arguments=["digest", "cursor", "save"],
        description="A page of an attachment's text. `save` writes it to a file.",
    )
    def read_attachment(
        self, digest: str, cursor: Cursor = None, should_save: bool = False
    ) -> results.AttachmentResult:
        digest = parse_digest(digest)
        if should_save:
            path = self._directory.require_path() / digest
            if path.is_symlink():
                raise Refused(f"{path} is a symbolic link", kind="not_permitted")
            self._node.attachments.save_file(digest, path)
            return {"file": str(path)}
        with self._lock:
            current = self._open_attachment(digest)
            try:
                result = _build_page(current, cursor or 0)
            except InputError:
                self._close_current()
                raise
            if "cursor" not in result:
                self._close_current()
        return result

    def _open_attachment(self, digest: str) -> OpenAttachment:
        if self._current and self._current.attachment.digest == digest:
            try:
                self._node.messages.read_message(self._current.message.id)
            except InputError, Refused:
                pass  # The message has been withdrawn or erased since the previous page.
            else:
                return self._current
        self._close_current()
        self._current = self._node.attachments.open_file(digest)
        return self._current

    def _close_current(self) -> None:
        if self._current:
            self._current.file.close()
            self._current = None


def _build_page(opened: OpenAttachment, start: int) -> results.AttachmentResult:
    """Frame the text from the byte offset `start`, as much of it as fits in one result."""
    message, attachment, file = opened
    if start > attachment.size:
        raise InputError(f"`cursor` is {start:,}, but the attachment has {attachment.size:,} bytes")
    max_bytes = _MAX_PAGE_BYTES
    while True:
        text, end = _read_text(file, start, max_bytes, attachment.size)
        header_lines = [
            f"from: {message.sender}, attached to {message.id}",
            f"bytes {start:,} to {end:,} of {attachment.size:,}",
        ]
        fields = [("name", attachment.name), ("text", text)]
        tags = detect_tags([attachment.untrusted_name, text])
        frame = build_frame(attachment.digest[:32], header_lines, tags, fields)
        if len(results.split_into_parts(frame)) == 1:
            break
        max_bytes //= 2  # Escapes have made the frame too long.
    if end < attachment.size:
        return {"framed": frame, "cursor": end}
    return {"framed": frame}


def _read_text(file: IO[bytes], start: int, max_bytes: int, size: int) -> tuple[str, int]:
    """Return whole characters from `start`, and the offset after them."""
    file.seek(0)
    head = file.read(_MAX_PAGE_BYTES)
    encoding = _ENCODING_BY_BOM.get(head[:2], "utf-8")
    if encoding == "utf-8" and b"\0" in head:
        raise InputError("this attachment is not text", "set `save` to write it to a file")
    if encoding != "utf-8":
        start -= start % 2  # A model may choose an offset inside a code unit.
    file.seek(start)
    content = file.read(max_bytes)
    end = start + len(content)
    # A page ends with a line if it can, so that tagging sees whole phrases.
    line_end = content.rfind(b"\n", max_bytes // 2) + 1
    if encoding == "utf-8" and end < size and line_end:
        content, end = content[:line_end], start + line_end
    decoder = codecs.getincrementaldecoder(encoding)("replace")
    text = decoder.decode(content, final=end == size)
    undecoded_bytes, _ = decoder.getstate()
    return text.removeprefix("\ufeff") if start == 0 else text, end - len(undecoded_bytes)


def _is_node_file(path: Path) -> bool:
    try:
        check_output_path(path)
    except InputError:
        return True
    return False
