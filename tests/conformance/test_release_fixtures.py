"""The current code reads all the data that release 0.1.0 wrote."""

import asyncio
import json
from contextlib import closing
from hashlib import sha256

import pytest

from support.councils import verify_with_both_verifiers
from support.peers import send_request
from support.release_fixtures import copy_fixture, restore_database
from vera import Node
from vera.directory.identity import Identity
from vera.transparency.checkpoint import Checkpoint
from vera.wire.keys import Signer
from vera_recount import recount
from vera_relay.storage.applications import ApplicationStore, SqliteExecutor
from vera_relay.storage.postgres import connect_to_database
from vera_tools.local_relay import LocalRelay


class LocalWitness(LocalRelay):
    command = "witness"


def assert_relay_continues_log(relay, metadata, root_directory):
    assert relay.key == metadata["relay"]
    assert send_request(relay, "/checkpoint").body.decode() == metadata["checkpoint"]
    with Node(root_directory) as root:
        assert root.post("third").published
        assert root.sync().error is None
    assert send_request(relay, "/health").json["messages"] == 3


def assert_application_is_stored(applications, metadata):
    [application] = applications
    assert application["request"]["requestId"] == metadata["request"]
    assert application["request"]["joinKey"] == metadata["applicant"]


def is_approved_by_both_verifiers(attestation, metadata):
    council_id = metadata["council"]
    report = verify_with_both_verifiers(attestation, council_id, metadata["at"], rule="deploy")
    return report["approved"]


@pytest.mark.slow
def test_embedded_relay_continues_stored_log(tmp_path):
    directory, metadata = copy_fixture("embedded", tmp_path)
    with LocalRelay(directory / "server") as relay:
        assert_relay_continues_log(relay, metadata, directory / "server")


def test_admission_database_keeps_application(tmp_path):
    directory, metadata = copy_fixture("embedded", tmp_path)
    with closing(SqliteExecutor(directory / "server" / "relay")) as tables:
        applications = asyncio.run(ApplicationStore(tables).list_applications(metadata["at"]))
    assert_application_is_stored(applications, metadata)


@pytest.mark.slow
def test_postgres_relay_continues_stored_log(tmp_path, postgres):
    directory, metadata = copy_fixture("postgres", tmp_path)
    with LocalRelay(directory / "server", "--database", restore_database(postgres)) as relay:
        assert_relay_continues_log(relay, metadata, directory / "server")


@pytest.mark.slow
def test_postgres_relay_keeps_application(tmp_path, postgres):
    _, metadata = copy_fixture("postgres", tmp_path)

    async def read_applications():
        async with connect_to_database(restore_database(postgres)) as database:
            await database.apply_migrations()
            return await ApplicationStore(database).list_applications(metadata["at"])

    assert_application_is_stored(asyncio.run(read_applications()), metadata)


@pytest.mark.slow
def test_witness_keeps_cosigned_checkpoint(tmp_path):
    directory, metadata = copy_fixture("witness", tmp_path)
    checkpoint = Checkpoint.parse_unverified(metadata["checkpoint"])
    checkpoint_path = f"/{sha256(checkpoint.origin.encode()).hexdigest()}/checkpoint"
    with LocalWitness(directory, f"--log={metadata['log']}") as witness:
        assert witness.key == metadata["witness"]
        served_checkpoint = send_request(witness, checkpoint_path).body.decode()
    assert served_checkpoint.startswith(metadata["checkpoint"])


@pytest.mark.slow
def test_witness_rejects_conflict_with_stored_checkpoint(tmp_path):
    directory, metadata = copy_fixture("witness", tmp_path)
    tree_size = Checkpoint.parse_unverified(metadata["checkpoint"]).size
    conflicting_checkpoint = Checkpoint.sign(Signer(bytes(32)), tree_size, b"x" * 32)
    request_body = f"old 0\n\n{conflicting_checkpoint}".encode()
    with LocalWitness(directory, f"--log={metadata['log']}") as witness:
        assert send_request(witness, "/add-checkpoint", request_body).status == 409


def test_locked_identity_opens_with_passphrase(tmp_path):
    directory, metadata = copy_fixture("locked", tmp_path)
    identity = Identity(directory, lambda: metadata["passphrase"])
    assert identity.is_locked
    assert identity.signer.key == metadata["key"]


def test_standing_capability_keeps_history(tmp_path):
    directory, metadata = copy_fixture("capability", tmp_path)
    with Node(directory / "gate") as gate:
        assert gate.verify().ok
        history = gate.capabilities.get_history(metadata["proposal"])
        assert history.find_mint() is not None
        assert history.count_uses()[metadata["proposal"]] == 2


def test_stored_trail_verifies(tmp_path):
    directory, metadata = copy_fixture("capability", tmp_path)
    content = (directory / "trail.json").read_bytes()
    report = recount(
        content, metadata["council"], rule="deploy", at=metadata["at"], gate=metadata["gate"]
    )
    assert report["valid"], report
    assert [run["outcome"] for run in report["executed"]] == ["succeeded", "failed"]
    assert all(run["arguments_checked"] for run in report["executed"])


def test_attestation_in_stored_trail_verifies_in_both_verifiers(tmp_path):
    directory, metadata = copy_fixture("capability", tmp_path)
    trail = json.loads((directory / "trail.json").read_bytes())
    assert is_approved_by_both_verifiers(trail["attestation"], metadata)


def test_stored_gate_exports_same_records(tmp_path):
    directory, metadata = copy_fixture("capability", tmp_path)
    expected_trail = json.loads((directory / "trail.json").read_bytes())
    with Node(directory / "gate") as gate:
        trail = gate.trails.export_trail(metadata["proposal"])
    for member_name in ("mint", "receipts", "arguments"):
        assert trail[member_name] == expected_trail[member_name]


def test_attestation_with_amendment_verifies_in_both_verifiers(tmp_path):
    directory, metadata = copy_fixture("amended", tmp_path)
    content = (directory / "attestation.json").read_bytes()
    assert len(json.loads(content)["amendments"]) == 1
    assert is_approved_by_both_verifiers(content, metadata)


def test_amended_council_keeps_amended_charter(tmp_path):
    directory, metadata = copy_fixture("amended", tmp_path)
    with Node(directory / "ana") as ana:
        assert ana.councils.find_council(metadata["council"]).charter.name == "ops-amended"


@pytest.mark.parametrize("member_name", ["ana", "bo"])
def test_deadlocked_council_keeps_votes_on_conflicting_amendments(tmp_path, member_name):
    directory, metadata = copy_fixture("stuck", tmp_path)
    with Node(directory / member_name) as member:
        assert member.verify().ok
        for amendment_name, voter_name in (("amendment_x", "ana"), ("amendment_y", "bo")):
            decision = member.councils.get_decision(metadata[amendment_name])
            assert decision.count.get_vote(metadata[voter_name]) == "yes"
            assert not decision.approved
