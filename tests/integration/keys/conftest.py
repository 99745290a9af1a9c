import shutil

import pytest

from vera import Node


@pytest.fixture
def reopen(cleanup):
    """A function that opens and syncs a node's directory again, as after a key change."""

    def reopen_node(node):
        reopened_node = cleanup.enter_context(Node(node.directory))
        assert reopened_node.sync().error is None
        return reopened_node

    return reopen_node


@pytest.fixture
def steal(tmp_path, cleanup):
    """A function that opens a copy of a node's directory."""

    def copy_node(node, name="thief"):
        ignore = shutil.ignore_patterns("relay")
        shutil.copytree(node.directory, tmp_path / name, ignore=ignore)
        return cleanup.enter_context(Node(tmp_path / name))

    return copy_node


@pytest.fixture
def recover(team, node, reopen):
    """A function that recovers a key into an empty directory, and returns that node."""

    def recover_key(code, name="recovered", **options):
        empty_node = node(name)
        empty_node.keys.recover(empty_node.keys.plan_recovery(team.relay.url, code, **options))
        return reopen(empty_node)

    return recover_key
