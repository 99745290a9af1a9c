"""An audit trusts the lines of `ChainCheck.read_signed_records` without verifying them again."""

import pytest

from support.peers import Sender, forge_envelope
from vera import limits
from vera.log import chain_check
from vera.log.line_reader import ignore_progress
from vera.wire import keys


@pytest.mark.parametrize("chunk_bytes", [1_000, limits.MIB])
def test_only_records_with_valid_signature_are_read(tmp_path, monkeypatch, chunk_bytes):
    monkeypatch.setattr(chain_check, "_CHUNK_BYTES", chunk_bytes)
    sender = Sender()
    first_record = sender.sign_message(topic="vera/first").line + b"\r"
    message = sender.sign_message({"topic": "vera/quoted"}).line
    unsigned_record = forge_envelope(
        sender.sign_message(topic="vera/unsigned"), sig=keys.encode_base64url(bytes(64))
    )
    sender.continue_from(unsigned_record)
    spaced_record = sender.sign_message(topic="vera/spaced").line.replace(b'":', b'": ')
    last_record = sender.sign_message(topic="vera/last").line
    oversized_line = b"x" * (limits.MAX_WIRE_BYTES + 100)
    lines = [first_record, message, oversized_line, b"", unsigned_record.line, spaced_record]
    content = b"\n".join([*lines, last_record])
    log_path = tmp_path / "log.jsonl"
    log_path.write_bytes(content)

    check = chain_check.ChainCheck(log_path, len(content))
    check.check_lines(ignore_progress)

    assert list(check.read_signed_records()) == [first_record, spaced_record, last_record]
