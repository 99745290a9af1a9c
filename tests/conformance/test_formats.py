"""The current code reads each stored format in tests/formats/VERSION."""

import json
import shutil

import pytest

from support.councils import verify_with_both_verifiers
from support.paths import TEST_DIRECTORY
from support.peers import list_bodies
from vera import Node
from vera.gate.pending_calls import PendingCalls
from vera_recount import recount
from vera_tools.local_relay import LocalRelay

FORMAT_DIRECTORIES = sorted(path.parent for path in TEST_DIRECTORY.glob("formats/*/facts.json"))


@pytest.fixture(params=FORMAT_DIRECTORIES, ids=lambda path: path.name)
def directory(request, tmp_path):
    """A writable copy of the files of one format version."""
    return shutil.copytree(request.param, tmp_path / "stored")


@pytest.fixture
def metadata(directory):
    return json.loads((directory / "facts.json").read_text())


@pytest.fixture
def root_node(directory):
    with Node(directory / "node") as node:
        yield node


@pytest.fixture
def gate_node(directory):
    with Node(directory / "gate") as node:
        yield node


def test_stored_formats_exist():
    assert FORMAT_DIRECTORIES


def test_stored_logs_verify(root_node, gate_node):
    assert root_node.verify().ok
    assert gate_node.verify().ok


def test_stored_outbox_keeps_unsent_message(root_node):
    assert root_node.status().relays[0].waiting == 1


def test_stored_private_message_is_unread(root_node, metadata):
    [message] = root_node.inbox(unread=True, offline=True).messages
    assert message.name == "gate"
    assert message.untrusted_text == "private"
    assert root_node.thread(message.id).root == metadata["read"]


def test_stored_idempotency_key_returns_original_message(gate_node, metadata):
    posted = gate_node.post({"text": "read"}, idempotency_key="first", push=False)
    assert posted.id == metadata["read"]


def test_stored_decision_is_approved(root_node, metadata):
    assert root_node.councils.get_decision(metadata["proposal"]).approved


def test_stored_capability_keeps_use_count(gate_node, metadata):
    use_counts = gate_node.capabilities.get_history(metadata["proposal"]).count_uses()
    assert use_counts[metadata["proposal"]] == 1


def test_stored_gate_keeps_only_pending_call(gate_node, metadata):
    pending_calls = PendingCalls(gate_node.directory)
    assert pending_calls.has_proposal(metadata["pending"])
    assert not pending_calls.has_proposal(metadata["proposal"])


def test_stored_attestation_verifies(directory, metadata):
    content = (directory / "attestation.json").read_bytes()
    assert verify_with_both_verifiers(content, metadata["council"], metadata["at"])["approved"]


def test_stored_trail_reports_its_run(directory, metadata):
    content = (directory / "trail.json").read_bytes()
    report = recount(content, metadata["council"], at=metadata["at"], gate=metadata["gate"])
    assert [run["outcome"] for run in report["executed"]] == ["succeeded"]


def test_stored_relay_delivers_unsent_message(root_node, gate_node, metadata):
    with LocalRelay(root_node.directory, "--private") as relay:
        assert relay.key == metadata["relay"]
        assert root_node.sync().error is None
        assert gate_node.join(relay.url).error is None
        assert list_bodies(gate_node.inbox()) == ["unsent"]
