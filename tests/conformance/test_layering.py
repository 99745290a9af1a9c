"""The layering rules that an import contract cannot express."""

import ast

from support.paths import REPOSITORY_DIRECTORY

TOOLS_DIRECTORY = REPOSITORY_DIRECTORY / "tools" / "vera_tools"


def list_syntax_nodes(directory):
    for path in directory.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            yield path, node


def test_tools_use_only_the_services_of_a_node():
    for path, node in list_syntax_nodes(TOOLS_DIRECTORY):
        if isinstance(node, ast.Attribute):
            assert node.attr not in ("node_directory", "sync_service"), path


def test_no_command_module_imports_another():
    for path, node in list_syntax_nodes(TOOLS_DIRECTORY / "cli" / "commands"):
        if isinstance(node, ast.ImportFrom):
            assert not node.module.startswith("vera_tools.cli.commands"), path
