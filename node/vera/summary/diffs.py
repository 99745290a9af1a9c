"""Shows an edit as a diff."""

import re
from collections.abc import Callable, Iterator
lazy from difflib import SequenceMatcher

from vera import limits
from vera.summary.model import encode_json
from vera.text.formatting import format_count
from vera.wire.canonical import Json

type MaskText = Callable[[str], str]

# The names that clients and MCP servers give to the two sides of a replacement.
_REPLACEMENT_NAMES = (
    ("old_string", "new_string"),
    ("oldString", "newString"),
    ("old_str", "new_str"),
    ("oldText", "newText"),
    ("old_text", "new_text"),
)
_CONTEXT_LINES = 3
_CARRIAGE_RETURN_SYMBOL = "␍"


def pop_edit_diff(arguments: dict[str, Json], mask_text: MaskText) -> str | None:
    """Remove the replacements from `arguments` and return their diff, or None if it has none."""
    if replacement := _pop_replacement(arguments):
        return format_diff(*replacement, mask_text)
    edits = arguments.get("edits")
    if not isinstance(edits, list) or not 0 < len(edits) <= limits.MAX_DIFF_EDITS:
        return None
    hunks = []
    for number, edit in enumerate(edits, start=1):
        options = dict(edit) if isinstance(edit, dict) else {}
        replacement = _pop_replacement(options)
        if replacement is None:
            return None
        suffix = f" {mask_text(encode_json(options))}" if options else ""
        hunks.append(f"@@ edit {number} of {len(edits)} @@{suffix}")
        hunks.append(format_diff(*replacement, mask_text))
    del arguments["edits"]
    return "\n".join(hunks)


def format_diff(old: str, new: str, mask_text: MaskText, *, is_whole_file: bool = False) -> str:
    """Return the diff of two texts. With `is_whole_file`, long unchanged parts are only counted."""
    # The unmasked lines are compared, so that a changed credential appears as a change.
    old_lines, new_lines = _split_lines(old), _split_lines(new)
    masked_old, masked_new = _split_lines(mask_text(old)), _split_lines(mask_text(new))
    lines: list[str] = []
    for is_equal, old_range, new_range in _compare_lines(old_lines, new_lines):
        if not is_equal:
            lines += [f"-{line}" for line in masked_old[old_range]]
            lines += [f"+{line}" for line in masked_new[new_range]]
            continue
        context = [f" {line}" for line in masked_new[new_range]]
        skipped_count = len(context) - 2 * _CONTEXT_LINES
        if is_whole_file and skipped_count > 1:
            marker = f"@@ {format_count(skipped_count, 'unchanged line')} @@"
            context[_CONTEXT_LINES:-_CONTEXT_LINES] = [marker]
        lines += context
    has_mixed_endings = _has_mixed_line_endings(new)
    has_other_endings = ("\r\n" in old) != ("\r\n" in new) and "\n" in old and "\n" in new
    if has_other_endings and not has_mixed_endings:
        lines.append("\\ The line endings change to " + ("CRLF" if "\r\n" in new else "LF"))
    if old and new and old.endswith("\n") != new.endswith("\n"):
        lines.append("\\ The final newline is " + ("added" if new.endswith("\n") else "removed"))
    if has_mixed_endings:
        # Both interfaces would display a CRLF as a line break.
        return "\n".join(re.sub(r"\r$", _CARRIAGE_RETURN_SYMBOL, line) for line in lines)
    return "\n".join(line.removesuffix("\r") for line in lines)


def _has_mixed_line_endings(text: str) -> bool:
    """One CRLF among LFs can change a script: it ends a line that a backslash seems to continue."""
    return 0 < text.count("\r\n") < text.count("\n")


def _pop_replacement(arguments: dict[str, Json]) -> tuple[str, str] | None:
    for old_name, new_name in _REPLACEMENT_NAMES:
        if isinstance(arguments.get(old_name), str) and isinstance(arguments.get(new_name), str):
            return arguments.pop(old_name), arguments.pop(new_name)
    return None


def _split_lines(text: str) -> list[str]:
    return text.removesuffix("\n").split("\n") if text else []


def _compare_lines(old: list[str], new: list[str]) -> Iterator[tuple[bool, slice, slice]]:
    """Yield whether each pair of ranges is equal. A large change is shown as one replacement."""
    start = 0
    old_end, new_end = len(old), len(new)
    while start < min(old_end, new_end) and old[start] == new[start]:
        start += 1
    while start < min(old_end, new_end) and old[old_end - 1] == new[new_end - 1]:
        old_end -= 1
        new_end -= 1
    yield True, slice(0, start), slice(0, start)
    if max(old_end, new_end) - start > limits.MAX_DIFF_COMPARED_LINES:
        yield False, slice(start, old_end), slice(start, new_end)
    else:
        matcher = SequenceMatcher(None, old[start:old_end], new[start:new_end])
        for tag, old_first, old_last, new_first, new_last in matcher.get_opcodes():
            old_range = slice(start + old_first, start + old_last)
            yield tag == "equal", old_range, slice(start + new_first, start + new_last)
    yield True, slice(old_end, None), slice(new_end, None)
