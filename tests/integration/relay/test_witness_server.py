"""The C2SP tlog-witness protocol, against a real witness process."""

from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256

import pytest

from support.malicious_relay import InMemoryTree
from support.peers import send_request
from support.relay_processes import LocalWitness, kill_server
from vera import VeraError
from vera.system.clock import get_time_ms
from vera.transparency import merkle
from vera.transparency.checkpoint import Checkpoint, get_log_verifier
from vera.wire import keys
from vera.wire.signed_notes import Note, Verifier, encode_base64

LINES = [b"%d" % number for number in range(9)]
CONFLICTING_LINES = [b"x", *LINES[1:]]
LOG_SIGNERS = [keys.Signer(bytes([number]) * 32) for number in range(16)]


class WitnessedLog:
    def __init__(self, witness, signer):
        self.witness = witness
        self.signer = signer

    def submit_checkpoint(self, old_size, size, lines=LINES, proof=None):
        """Return the witness's response, after verifying the cosignature in a successful one."""
        tree = InMemoryTree(lines[:size])
        if proof is None:
            proof = merkle.build_consistency_proof(tree, min(old_size, size), size)
        checkpoint = Checkpoint.sign(self.signer, size, tree.frontier.root)
        body = "\n".join([f"old {old_size}", *map(encode_base64, proof), "", str(checkpoint)])
        response = send_request(self.witness, "/add-checkpoint", body.encode())
        if response.status == 200:
            note = Note.parse(f"{checkpoint.note.text}\n{response.body.decode()}")
            signed_at_seconds = note.verify_signature_time(Verifier.parse(self.witness.key))
            assert abs(signed_at_seconds - get_time_ms() / 1000) < 60
        return response

    def fetch_checkpoint(self):
        origin = get_log_verifier(self.signer.key).name
        return send_request(self.witness, f"/{sha256(origin.encode()).hexdigest()}/checkpoint")


@pytest.fixture(scope="module")
def witness(tmp_path_factory):
    options = [f"--log={signer.key}" for signer in LOG_SIGNERS]
    with LocalWitness(tmp_path_factory.mktemp("witness"), *options) as witness:
        yield witness


@pytest.fixture(scope="module")
def unused_signers():
    return list(LOG_SIGNERS)


@pytest.fixture
def log(witness, unused_signers):
    """A log that the shared witness has never cosigned."""
    return WitnessedLog(witness, unused_signers.pop())


def test_unknown_origin_is_not_found(witness):
    assert WitnessedLog(witness, keys.Signer()).submit_checkpoint(0, 3).status == 404


@pytest.mark.parametrize(
    ("body", "status"),
    [(b"old x\n\n", 400), (b"0\n\n", 400), (b"x" * 100_000, 413)],
    ids=["size", "prefix", "too_large"],
)
def test_malformed_request_is_rejected(witness, body, status):
    assert send_request(witness, "/add-checkpoint", body).status == status


def test_invalid_proof_is_rejected(log):
    assert log.submit_checkpoint(0, 3, proof=[bytes(32)]).status == 422


def test_old_size_above_checkpoint_size_is_rejected(log):
    assert log.submit_checkpoint(4, 3).status == 400


def test_invalid_log_signature_is_rejected(log):
    note = str(Checkpoint.sign(log.signer, 3, bytes(32))).replace("\n3\n", "\n4\n")
    assert send_request(log.witness, "/add-checkpoint", f"old 0\n\n{note}".encode()).status == 403


def test_consistent_checkpoints_are_cosigned(log):
    for old_size, size in [(0, 0), (0, 3), (3, 3), (3, 5)]:
        assert log.submit_checkpoint(old_size, size).status == 200


@pytest.mark.parametrize(("size", "status"), [(5, 409), (7, 422)])
def test_conflicting_history_is_not_cosigned(log, size, status):
    log.submit_checkpoint(0, 5)
    assert log.submit_checkpoint(5, size, CONFLICTING_LINES).status == status


def test_last_cosigned_checkpoint_is_served(log):
    assert log.fetch_checkpoint().status == 404
    log.submit_checkpoint(0, 5)
    note = log.fetch_checkpoint().body.decode()
    assert Checkpoint.parse_and_verify(note, log.signer.key).size == 5


def test_only_one_of_concurrent_conflicting_checkpoints_is_cosigned(log):
    with ThreadPoolExecutor(8) as pool:
        responses = pool.map(lambda start: log.submit_checkpoint(0, 1, LINES[start:]), range(8))
        assert sorted(response.status for response in responses) == [200] + [409] * 7


def test_cosigned_size_survives_sigkill(log):
    log.submit_checkpoint(0, 5)
    kill_server(log.witness)
    log.witness.start()
    response = log.submit_checkpoint(0, 7)
    assert response.status == 409
    assert response.body == b"5\n"
    assert response.headers["Content-Type"] == "text/x.tlog.size"


@pytest.mark.slow
def test_witness_without_its_database_does_not_start(tmp_path):
    witness = LocalWitness(tmp_path, f"--log={LOG_SIGNERS[0].key}")
    witness.stop()
    (tmp_path / "witness" / "witness.sqlite").unlink()
    with pytest.raises(VeraError, match="two histories"):
        witness.start()
