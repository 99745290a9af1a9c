"""Parses a script with tree-sitter, after rewriting what its bash grammar reads incorrectly.

tree-sitter-bash 0.25 splits a word at a line continuation, ends a here-document at any line that
starts with the delimiter, and rejects `time` before a compound statement, and many commands
that continue after `<<` or `<<<`. Each
rewrite below has the same meaning in bash.
"""

import re
from dataclasses import dataclass
from functools import cache

lazy import tree_sitter_bash
lazy from tree_sitter import Language, Node, Parser

from vera import limits
from vera.policy.shell.syntax import UnreadableScript

# `<<WORD` becomes `<` with this marker and an index, and `<<<` becomes `<` with the other marker.
HERE_DOCUMENT_MARKER = "\uf8f4"
HERE_STRING_MARKER = "\uf8f5"

_QUOTED = r"""'[^']*+'|"(?:[^"\\]|\\.)*+"|\\."""
_INPUT_OPERATOR = re.compile(r"<<<[ \t]*+|<<-?+")
_DELIMITER = re.compile(rf"[ \t]*+((?:{_QUOTED}|[^\s;&|()<>'\"\\`$])++)")
_REST_OF_LINE = re.compile(rf"(?:{_QUOTED}|(?<=[ \t])#[^\n]*+|[^\n])*+\n?", re.DOTALL)
_TIMED_COMPOUND_STATEMENT = re.compile(r"(?<![^\s;&|(])time +(?=\(|\{ |for |while )")
_ESCAPE = re.compile(r"\\.", re.DOTALL)
_CHUNK_BYTES = 256
_LITERAL_NODE_TYPES = ("comment", "raw_string", "ansi_c_string")


@dataclass(slots=True)
class HereDocument:
    body: str
    is_literal: bool  # The delimiter is quoted, so the body is not expanded.
    is_used: bool = False


@cache
def _get_language() -> Language:
    return Language(tree_sitter_bash.language())


class SourceReader:
    """Holds what the scripts of one shell line share: here-documents, and the work limit."""

    def __init__(self) -> None:
        self.here_documents: list[HereDocument] = []
        self._parser = Parser(_get_language())
        self._remaining_chars = limits.MAX_SHELL_PARSED_CHARS
        self._remaining_reads = limits.MAX_SHELL_LEXER_READS

    def parse_tree(self, text: str) -> Node:
        self._remaining_chars -= len(text)
        if self._remaining_chars < 0:
            raise UnreadableScript("is too long to analyze")
        # One byte for each character keeps the tree's offsets valid as indexes into `text`.
        content = text.encode("ascii", "replace")

        def read_chunk(offset: int, _point: object) -> bytes:
            # The lexer's lookahead is quadratic in a run of operators. An empty chunk stops it.
            self._remaining_reads -= 1
            return content[offset : offset + _CHUNK_BYTES] if self._remaining_reads >= 0 else b""

        root = self._parser.parse(read_chunk).root_node
        if self._remaining_reads < 0:
            raise UnreadableScript("is too complex to analyze")
        return root

    def rewrite_script(self, text: str) -> str:
        if "time " in text:
            text = _TIMED_COMPOUND_STATEMENT.sub("", text)
        if "<<" in text:
            text = self._replace_input_operators(text)
        if "\\\n" in text:
            text = self._remove_line_continuations(text)
        return text

    def _replace_input_operators(self, text: str) -> str:
        root = None
        position = 0
        while operator := _INPUT_OPERATOR.search(text, position):
            root = root or self.parse_tree(text)
            position = operator.end()
            if not _is_redirect_operator(root, operator.start()):
                continue
            if operator[0].startswith("<<<"):
                rest = HERE_STRING_MARKER + text[operator.end() :]
            else:
                rest = self._extract_here_document(text, operator)
            text = f"{text[: operator.start()]}<{rest}"
            position = operator.start() + 1
            root = None
        return text

    def _extract_here_document(self, text: str, operator: re.Match[str]) -> str:
        """Store the document, and return the text after `operator` with a marker in its place."""
        word = _DELIMITER.match(text, operator.end())
        rest_of_line = word and _REST_OF_LINE.match(text, word.end())
        if not word or not rest_of_line:
            raise UnreadableScript("has a here-document without a delimiter")
        delimiter = re.sub(r"""['"\\]""", "", word[1])
        indentation = r"\t*" if operator[0] == "<<-" else ""
        end_pattern = re.compile(f"^{indentation}{re.escape(delimiter)}$", re.MULTILINE)
        end = end_pattern.search(text, rest_of_line.end())
        if end is None:
            raise UnreadableScript("has a here-document that does not end")
        body = text[rest_of_line.end() : end.start()]
        is_literal = delimiter != word[1]
        # In an expanded body, bash joins continued lines before it looks for the delimiter.
        is_delimiter_joined = body.endswith("\\\n") or end_pattern.search(body.replace("\\\n", ""))
        if not is_literal and is_delimiter_joined:
            raise UnreadableScript("has a line continuation at a here-document's delimiter")
        self.here_documents.append(HereDocument(body, is_literal))
        marker = f"{HERE_DOCUMENT_MARKER}{len(self.here_documents) - 1}"
        return marker + rest_of_line[0] + text[end.end() + 1 :]

    def _remove_line_continuations(self, text: str) -> str:
        root = self.parse_tree(text)

        def replace_escape(escape: re.Match[str]) -> str:
            if escape[0] != "\\\n":
                return escape[0]
            node = root.descendant_for_byte_range(escape.start(), escape.start() + 1)
            return escape[0] if node and node.type in _LITERAL_NODE_TYPES else ""

        return _ESCAPE.sub(replace_escape, text)


def _is_redirect_operator(root: Node, offset: int) -> bool:
    """Return whether `<<` at `offset` is a redirection, and not quoted text or a bit shift."""
    node = root.descendant_for_byte_range(offset, offset + 1)
    if node is None or node.type not in ("<", "<<", "<<-", "<<<"):
        return False
    return node.parent is None or node.parent.type != "binary_expression"
