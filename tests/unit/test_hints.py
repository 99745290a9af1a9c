"""Errors in the `vera` library name no CLI command; the CLI formats each remedy as a command."""

import ast
from string import Formatter

import pytest

from support.paths import REPOSITORY_DIRECTORY
from vera.remedies import Remedy
from vera_tools.hints import COMMAND_HINTS, format_command_hint


def list_placeholders(text):
    return {name for _, name, _, _ in Formatter().parse(text) if name}


@pytest.mark.parametrize("remedy", list(Remedy), ids=lambda remedy: remedy.name)
def test_command_hint_takes_the_values_of_its_remedy(remedy):
    assert list_placeholders(COMMAND_HINTS[remedy]) == list_placeholders(remedy)


def test_values_reach_both_wordings():
    hint = Remedy.GIVE_TOKEN.with_values(url="http://relay/{x}")
    assert hint == "join http://relay/{x} with its token"
    assert format_command_hint(hint) == "run `vera join --url http://relay/{x} --token TOKEN`"


def test_plain_hint_is_unchanged():
    assert format_command_hint("repair the log") == "repair the log"


def test_library_strings_name_no_command():
    for path in (REPOSITORY_DIRECTORY / "node").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if isinstance(node, ast.Constant) and node not in docstrings:
                assert "`vera " not in str(node.value), path
