import io

import pytest

from support.error_kinds import expect_error_kind
from support.peers import Sender
from vera import limits
from vera.wire import attachment, secret_stream

KEY = bytes(range(32))
ENTRY = {"digest": "ab" * 32, "size": 5, "name": "a.txt"}


def sign_entries(entries):
    return Sender().sign_message(attachment_members={"attachments": entries})


def encrypt_bytes(content):
    return b"".join(secret_stream.encrypt_stream(io.BytesIO(content).read, KEY))


def decrypt_bytes(ciphertext, key=KEY):
    return b"".join(secret_stream.decrypt_stream(io.BytesIO(ciphertext).read, key))


def test_well_formed_entry_is_parsed():
    [parsed] = attachment.parse_attachments(sign_entries([ENTRY]))
    assert parsed.to_json() == ENTRY


@pytest.mark.parametrize(
    "entries",
    [
        ["text"],
        [ENTRY | {"digest": "../" + "a" * 61}],
        [ENTRY | {"size": -1}],
        [ENTRY | {"size": True}],
        [ENTRY | {"size": limits.MAX_BLOB_BYTES + 1}],
        [ENTRY] * (limits.MAX_ATTACHMENTS + 1),
    ],
)
def test_malformed_list_names_no_blob(entries):
    assert attachment.list_blobs(sign_entries(entries)) == []


@pytest.mark.parametrize("name", ["", None, "é" * 128])
def test_malformed_name_is_invalid(name):
    with expect_error_kind("bad_attachment"):
        attachment.parse_attachments(sign_entries([ENTRY | {"name": name}]))


@pytest.mark.parametrize("size", [0, 1, limits.MIB, limits.MIB + 1])
def test_stream_round_trips_with_specified_size(size):
    ciphertext = encrypt_bytes(b"x" * size)
    assert len(ciphertext) == 24 + size + 17 * (size // limits.MIB + 1)
    assert decrypt_bytes(ciphertext) == b"x" * size


@pytest.mark.parametrize("length", [0, 10, 24, 24 + limits.MIB + 17, -1])
def test_truncated_stream_is_invalid(length):
    with expect_error_kind("bad_attachment"):
        decrypt_bytes(encrypt_bytes(bytes(limits.MIB + 5))[:length])


def test_stream_needs_its_key():
    with expect_error_kind("bad_attachment"):
        decrypt_bytes(encrypt_bytes(b"text"), bytes(32))
