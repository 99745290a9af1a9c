from dataclasses import replace

import pytest

from support.error_kinds import expect_error_kind
from vera.wire.signed_notes import Note, Verifier, decode_base64


@pytest.mark.parametrize(
    ("note_name", "key_name"), [("c2sp", "c2sp"), ("go", "go"), ("go-two-signers", "go")]
)
class TestNoteVectors:
    @pytest.fixture
    def content(self, vectors, note_name):
        return (vectors / f"signed-note/{note_name}.note").read_bytes().decode()

    @pytest.fixture(autouse=True)
    def verifier(self, vectors, key_name):
        return Verifier.parse((vectors / f"signed-note/{key_name}.vkey").read_text())

    def test_note_round_trips(self, content):
        assert str(Note.parse(content)) == content

    def test_signature_verifies(self, content, verifier):
        assert Note.parse(content).verify_signature_time(verifier) == 0

    def test_verifier_with_other_name_finds_no_signature(self, content, verifier):
        assert Note.parse(content).verify_signature_time(replace(verifier, name="other")) is None

    def test_modified_text_is_rejected(self, content, verifier):
        with expect_error_kind("bad_note_signature"):
            Note.parse("x" + content).verify_signature_time(verifier)


def test_canonical_base64_is_decoded():
    assert decode_base64("+w==") == b"\xfb"


@pytest.mark.parametrize("value", ["+x==", "+w", "+w===", "-w==", "+w==\n", "AAAA=", "é", None])
def test_non_canonical_base64_is_rejected(value):
    with expect_error_kind("bad_base64"):
        decode_base64(value)
