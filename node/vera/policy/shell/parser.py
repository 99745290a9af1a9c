"""Converts tree-sitter's tree of a script to a `Statement`."""

import re
from collections.abc import Sequence

lazy from tree_sitter import Node

from vera.policy.shell import syntax
from vera.policy.shell.source import HERE_DOCUMENT_MARKER, HERE_STRING_MARKER, SourceReader
from vera.policy.shell.syntax import Statement, UnreadableScript, Word
from vera.policy.shell.words import MergedCommands, WordScanner

_COMMAND_NODE_TYPES = frozenset(
    (
        "command",
        "declaration_command",
        "unset_command",
        "variable_assignment",
        "variable_assignments",
    )
)
_BLOCK_NODE_TYPES = frozenset(("program", "compound_statement", "do_group", "else_clause"))
_SUBSTITUTION_NODE_TYPES = ("command_substitution", "process_substitution")
_EXPANSION_NODE_TYPES = ("expansion", "arithmetic_expansion")
# If one of these is a command's name, tree-sitter has misread a compound statement.
_RESERVED_WORDS = frozenset(("{", "}", "!", "do", "done", "then", "else", "elif", "fi", "esac"))
_SYNTAX_ERROR = "is not valid shell syntax"


def parse_script(text: str, reader: SourceReader) -> Statement:
    """Raise `UnreadableScript` unless every part of `text` is understood."""
    if "\0" in text or HERE_DOCUMENT_MARKER in text or HERE_STRING_MARKER in text:
        raise UnreadableScript("has a reserved character")
    first_index = len(reader.here_documents)
    statement = _parse_text(text, reader)
    if not all(document.is_used for document in reader.here_documents[first_index:]):
        raise UnreadableScript("has a `<<` that may not be a here-document")
    return statement


def _parse_text(text: str, reader: SourceReader) -> Statement:
    text = reader.rewrite_script(text)
    while True:
        root = reader.parse_tree(text)
        if root.has_error:
            raise UnreadableScript(_SYNTAX_ERROR)
        try:
            return _TreeConverter(text, root, reader).convert_node(root)
        except MergedCommands as merge:
            text = f"{text[: merge.offset]};{text[merge.offset :]}"


class _TreeConverter:
    def __init__(self, text: str, root: Node | None, reader: SourceReader) -> None:
        """`root` is None for the body of a here-document, which is not a script."""
        self._text = text
        self._root = root
        self._reader = reader

    def convert_node(self, node: Node) -> Statement:
        node_type = node.type
        if node_type in _COMMAND_NODE_TYPES:
            return self._convert_command(node)
        is_arithmetic = node_type == "compound_statement" and node.children[0].type == "(("
        if node_type == "test_command" or is_arithmetic:
            return self._convert_test(node.start_byte, node.end_byte)
        if node_type in _BLOCK_NODE_TYPES:
            return self._convert_block(node.children)
        match node_type:
            case "pipeline":
                return syntax.Pipeline(self._convert_statements(node.children))
            case "list":
                return self._convert_list(node)
            case "redirected_statement":
                return self._convert_redirected(node)
            case "subshell":
                return syntax.Subshell(self._convert_block(node.children))
            case "negated_command":
                return syntax.Negated(self._convert_block(node.children))
            case "if_statement" | "elif_clause":
                return self._convert_if(node)
            case "case_statement":
                return self._convert_case(node)
            case "while_statement":
                return syntax.Loop(self._convert_block(node.children))
            case "for_statement" | "c_style_for_statement":
                return self._convert_for(node)
            case "function_definition":
                return self._convert_function(node)
        raise UnreadableScript(_SYNTAX_ERROR)

    def parse_substitution(self, offset: int) -> tuple[Statement, int]:
        converter, node, base_offset = self._find_node(offset, _SUBSTITUTION_NODE_TYPES)
        return converter._convert_block(node.children), base_offset + node.end_byte

    def find_expansion_end(self, offset: int) -> int:
        _, node, base_offset = self._find_node(offset, _EXPANSION_NODE_TYPES)
        return base_offset + node.end_byte

    def parse_nested_script(self, text: str) -> Statement:
        return _parse_text(text, self._reader)

    def parse_here_document(self, index: int) -> Word:
        document = self._reader.here_documents[index]
        document.is_used = True
        if document.is_literal:
            return document.body
        converter = _TreeConverter(document.body, None, self._reader)
        try:
            return converter._create_scanner(0, len(document.body)).read_document()
        except MergedCommands:
            raise UnreadableScript(_SYNTAX_ERROR) from None

    def _find_node(
        self, offset: int, node_types: Sequence[str]
    ) -> tuple[_TreeConverter, Node, int]:
        """Return the node that starts at `offset`, its converter, and the offset of its tree."""
        converter, root, base_offset = self, self._root, 0
        if root is None:
            line, _, _ = self._text[offset:].partition("\n")
            root = self._reader.parse_tree(line)
            if root.has_error:
                line = self._text[offset:]
                root = self._reader.parse_tree(line)
            converter, base_offset = _TreeConverter(line, root, self._reader), offset
        start = offset - base_offset
        token = root.descendant_for_byte_range(start, start + 2)
        node = token and token.parent
        if not node or node.type not in node_types or node.has_error:
            raise UnreadableScript("has a substitution that cannot be parsed")
        # A token inside double quotes can include the whitespace before it.
        if converter._text[node.start_byte : start].strip():
            raise UnreadableScript("has a substitution that cannot be parsed")
        return converter, node, base_offset

    def _create_scanner(self, start: int, end: int) -> WordScanner:
        return WordScanner(self._text, start, end, self)

    def _convert_command(self, node: Node) -> Statement:
        start, end = node.start_byte, node.end_byte
        while self._text[start] == "\n":
            start += 1
        command = self._create_scanner(start, end).read_command()
        first_word = command.words[0] if command.words else None
        if isinstance(first_word, str) and first_word in _RESERVED_WORDS:
            raise UnreadableScript(_SYNTAX_ERROR)
        return command

    def _convert_test(self, start: int, end: int) -> Statement:
        if self._text.startswith("[ ", start):
            # `[` is an ordinary command, so bash ends it at `;` or `||` where the grammar may not.
            return self._create_scanner(start, end).read_command()
        return syntax.Test(self._create_scanner(start, end).read_expression())

    def _convert_statements(self, nodes: Sequence[Node]) -> list[Statement]:
        statements: list[Statement] = []
        for node in nodes:
            if not node.is_named:
                if node.type == "&" and statements:
                    statements[-1] = syntax.Subshell(statements[-1])
            elif node.type == "comment":
                self._check_comment(node.start_byte)
            elif node.type == "file_redirect":
                statements.append(self._convert_command(node))
            else:
                statements.append(self.convert_node(node))
        return statements

    def _check_comment(self, offset: int) -> None:
        """Reject a `#` inside a word, which would hide the commands after it."""
        preceding_text = self._text[max(0, offset - 2) : offset]
        if preceding_text and (preceding_text[-1] not in " \t\n;&|(" or preceding_text == "\\ "):
            raise UnreadableScript("has a `#` that may not start a comment")

    def _convert_block(self, nodes: Sequence[Node]) -> Statement:
        statements = self._convert_statements(nodes)
        return statements[0] if len(statements) == 1 else syntax.Block(statements)

    def _convert_list(self, node: Node) -> Statement:
        # The tree nests to the left, one level for each operator.
        rest = []
        while node.type == "list":
            children = node.children
            operator = next(child.type for child in children if not child.is_named)
            rest.append((operator, self._convert_block(children[1:])))
            node = children[0]
        return syntax.AndOrList(self.convert_node(node), rest[::-1])

    def _convert_redirected(self, node: Node) -> Statement:
        body = node.child_by_field_name("body")
        if body is None or body.type in _COMMAND_NODE_TYPES:
            return self._convert_command(node)
        suffix = self._create_scanner(body.end_byte, node.end_byte).read_command()
        return _attach_suffix(self.convert_node(body), suffix, _ends_with_command(body))

    def _convert_if(self, node: Node) -> Statement:
        children = node.children
        node_types = [child.type for child in children]
        then_index = node_types.index("then")
        alternatives = [child for child in children if child.type.endswith("_clause")]
        consequence = [child for child in children[then_index:] if child not in alternatives]
        branches = [self._convert_block(consequence), *self._convert_statements(alternatives)]
        choice = syntax.Branches(branches, is_exhaustive="else_clause" in node_types)
        return syntax.Block([self._convert_block(children[:then_index]), choice])

    def _convert_case(self, node: Node) -> Statement:
        branches: list[Statement] = []
        for child in node.named_children:
            if child.type == "case_item":
                children = child.children
                index = [item.type for item in children].index(")")
                branches.append(self._convert_test(child.start_byte, children[index].start_byte))
                branches.append(self._convert_block(children[index:]))
            elif child.type != "comment":
                branches.append(self._convert_test(child.start_byte, child.end_byte))
        return syntax.Branches(branches)

    def _convert_for(self, node: Node) -> Statement:
        body_node = node.children[-1]
        body = self.convert_node(body_node)
        variable = node.child_by_field_name("variable")
        if variable is None:
            header = self._convert_test(node.start_byte, body_node.start_byte)
            counters = re.findall(
                r"\(\(\s*(\w+)", self._text[node.start_byte : body_node.start_byte]
            )
            number: Word = [syntax.Variable(syntax.ARITHMETIC, is_quoted=True)]
            return syntax.Loop(
                syntax.Block([header, body]), counters[0] if counters else None, [number]
            )
        values: list[Word] = [[syntax.Variable("@", is_quoted=True)]]
        if value_nodes := node.children_by_field_name("value"):
            scanner = self._create_scanner(value_nodes[0].start_byte, value_nodes[-1].end_byte)
            values = scanner.read_command().words
        return syntax.Loop(body, self._text[variable.start_byte : variable.end_byte], values)

    def _convert_function(self, node: Node) -> Statement:
        name, *body = node.named_children
        name_text = self._text[name.start_byte : name.end_byte]
        return syntax.FunctionDefinition(name_text, self._convert_block(body))


def _ends_with_command(node: Node) -> bool:
    while node.type in ("list", "pipeline", "negated_command", "redirected_statement"):
        node = node.child_by_field_name("body") or node.children[-1]
    return node.type in _COMMAND_NODE_TYPES


def _attach_suffix(
    statement: Statement, suffix: syntax.SimpleCommand, ends_with_command: bool
) -> Statement:
    """Give `suffix` to the last command of `statement`. The grammar gives it to the whole list."""
    if not ends_with_command:
        if suffix.words:
            raise UnreadableScript(_SYNTAX_ERROR)
        if isinstance(statement, syntax.Pipeline):
            statement.stages[-1] = syntax.Redirected(statement.stages[-1], suffix.redirects)
        elif isinstance(statement, syntax.AndOrList):
            operator, last = statement.rest[-1]
            statement.rest[-1] = (operator, syntax.Redirected(last, suffix.redirects))
        else:
            return syntax.Redirected(statement, suffix.redirects)
        return statement
    command = statement
    while not isinstance(command, syntax.SimpleCommand):
        match command:
            case syntax.Pipeline():
                command = command.stages[-1]
            case syntax.AndOrList():
                _, command = command.rest[-1]
            case syntax.Negated() | syntax.Subshell():
                command = command.body
            case _:
                raise UnreadableScript(_SYNTAX_ERROR)
    command.words += suffix.words
    command.redirects += suffix.redirects
    return statement
