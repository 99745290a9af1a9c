import json
from dataclasses import replace

import pytest

from support.error_kinds import expect_error_kind
from support.merkle_reference import RELAY_SIGNER, ROOTS_BY_SIZE, sign_checkpoint
from vera import InputError
from vera.transparency.checkpoint import Checkpoint, Quorum, WitnessStatus, get_log_verifier
from vera.wire import keys
from vera.wire.signed_notes import WITNESS_SIGNATURE_TYPE, Note, Verifier

CHECKPOINT = sign_checkpoint(3)
CONTENT = str(CHECKPOINT)
LOG_VERIFIER = get_log_verifier(RELAY_SIGNER.key)
SIGNERS = {name: keys.Signer() for name in "abc"}
WITNESSES = {
    name: Verifier(name, WITNESS_SIGNATURE_TYPE, signer.key) for name, signer in SIGNERS.items()
}
QUORUM = Quorum.from_keys(map(str, WITNESSES.values()))


def sign_note_text(text):
    return str(Note(text).add_signature(RELAY_SIGNER, LOG_VERIFIER))


def cosign_checkpoint(size, witness_name, signer=None):
    """Cosign the checkpoint of `size`, with a timestamp of `size` seconds."""
    checkpoint = sign_checkpoint(size)
    signer = signer or SIGNERS[witness_name]
    note = checkpoint.note.add_signature(signer, WITNESSES[witness_name], size)
    return replace(checkpoint, note=note)


MALFORMED_CHECKPOINTS = {
    "no final LF": (CONTENT[:-1], "bad_note"),
    "CRLF": (CONTENT.replace("\n", "\r\n"), "bad_note"),
    "control character": ("\t" + CONTENT, "bad_note"),
    "hyphen": (CONTENT.replace("\u2014", "-"), "bad_note"),
    "trailing text": (CONTENT + "junk\n", "bad_note"),
    "no signature": (CHECKPOINT.note.text + "\n", "bad_note"),
    "short signature": (CONTENT + "\u2014 other AAAAAA==\n", "bad_note"),
    "too many signatures": (CONTENT + CHECKPOINT.note.signature_lines * 100, "bad_note"),
    "modified size": (CONTENT.replace("\n3\n", "\n4\n"), "bad_note_signature"),
    "leading zero": (sign_note_text(CHECKPOINT.note.text.replace("\n3\n", "\n03\n")), "bad_number"),
    "no root": (sign_note_text(f"{CHECKPOINT.origin}\n3\n"), "bad_checkpoint"),
    "short root": (sign_note_text(f"{CHECKPOINT.origin}\n3\nAAAA\n"), "bad_checkpoint"),
    "other relay": (
        str(Checkpoint.sign(keys.Signer(), 3, ROOTS_BY_SIZE[3])),
        "unsigned_checkpoint",
    ),
}


def test_signed_checkpoint_round_trips():
    assert Checkpoint.parse_and_verify(CONTENT, RELAY_SIGNER.key) == CHECKPOINT


@pytest.mark.parametrize("case_name", MALFORMED_CHECKPOINTS)
def test_invalid_checkpoint_is_rejected(case_name):
    content, expected_kind = MALFORMED_CHECKPOINTS[case_name]
    with expect_error_kind(expected_kind):
        Checkpoint.parse_and_verify(content, RELAY_SIGNER.key)


@pytest.fixture
def cosigned_vector(vectors):
    return json.loads((vectors / "signed-note/generated-cosigned-checkpoint.json").read_bytes())


def test_cosigned_vector_verifies(cosigned_vector):
    checkpoint = Checkpoint.parse_unverified(cosigned_vector["note"])
    witness = Verifier.parse(cosigned_vector["witness_vkey"])
    assert checkpoint.size == 40
    assert checkpoint.note.verify_signature_time(witness) == cosigned_vector["timestamp"]


def test_signing_reproduces_cosigned_vector(cosigned_vector):
    log_signer = keys.Signer(bytes.fromhex(cosigned_vector["log_seed_hex"]))
    witness_signer = keys.Signer(bytes.fromhex(cosigned_vector["witness_seed_hex"]))
    witness = Verifier.parse(cosigned_vector["witness_vkey"])
    note = Note(Note.parse(cosigned_vector["note"]).text)
    note = note.add_signature(log_signer, Verifier.parse(cosigned_vector["log_vkey"]))
    note = note.add_signature(witness_signer, witness, cosigned_vector["timestamp"])
    assert str(note) == cosigned_vector["note"]
    assert str(witness) == cosigned_vector["witness_vkey"]


def test_one_witness_does_not_reach_majority():
    assert QUORUM.get_witness_status([cosign_checkpoint(9, "a"), cosign_checkpoint(8, "a")]) is None


def test_status_has_largest_size_cosigned_by_quorum():
    status = QUORUM.get_witness_status([cosign_checkpoint(9, "a"), cosign_checkpoint(5, "b")])
    assert status == WitnessStatus(5, 5000, ("a", "b"), ("c",))


def test_status_json_includes_lag():
    expected = {"size": 5, "at": 5000, "signed": ("a",), "missing": ("b",), "lag": 4}
    assert WitnessStatus(5, 5000, ("a",), ("b",)).to_json(9) == expected


def test_latest_checkpoint_of_each_witness_is_selected():
    newest = cosign_checkpoint(9, "a")
    other = cosign_checkpoint(5, "b")
    assert QUORUM.select_latest([newest, cosign_checkpoint(8, "a"), other]) == [newest, other]


def test_cosignature_by_wrong_key_is_rejected():
    checkpoints = [cosign_checkpoint(9, "a"), cosign_checkpoint(5, "b", SIGNERS["c"])]
    with expect_error_kind("bad_note_signature"):
        QUORUM.get_witness_status(checkpoints)


def test_cosignature_with_zero_timestamp_is_rejected():
    with expect_error_kind("bad_note_signature"):
        QUORUM.get_witness_status([cosign_checkpoint(0, "a")])


def test_key_with_two_names_counts_once():
    alias = replace(WITNESSES["a"], name="alias")
    with pytest.raises(InputError, match="number of witnesses, 1"):
        Quorum.from_keys([str(WITNESSES["a"]), str(alias)], 2)


def test_log_key_is_rejected_as_witness():
    with pytest.raises(InputError, match="a log's key"):
        Quorum.from_keys([str(LOG_VERIFIER)])


def test_no_witnesses_give_no_quorum():
    assert Quorum.from_keys([]) is None
