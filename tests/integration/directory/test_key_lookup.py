"""Identification of a key by its local name or its prefix."""

import pytest

from support.peers import Sender, import_envelopes
from vera import InputError, Level
from vera.wire import keys

SENDER_KEY = Sender().key


@pytest.fixture
def reader(node):
    reader = node()
    import_envelopes(reader, [Sender().sign_message()])
    return reader


@pytest.mark.parametrize(("level", "name"), [(Level.POSTER, None), (Level.OBSERVER, "sam")])
def test_key_prefix_cannot_receive_privilege(reader, level, name):
    with pytest.raises(InputError, match="only a key prefix"):
        reader.allow(SENDER_KEY[:8], level, name)


def test_key_prefix_can_be_demoted(reader):
    assert reader.allow(SENDER_KEY[:8], Level.OBSERVER) == SENDER_KEY


def test_prefix_of_unknown_key_cannot_be_recipient(reader):
    with pytest.raises(InputError, match="start of a key"):
        reader.post("secret", to=[SENDER_KEY[:8]])


def test_prefix_of_allowed_key_needs_minimum_length_as_recipient(reader):
    reader.allow(SENDER_KEY, Level.POSTER)
    with pytest.raises(InputError, match="start of a key"):
        reader.post("secret", to=[SENDER_KEY[:3]])
    assert list(reader.post("secret", to=[SENDER_KEY[:8]]).to) == [SENDER_KEY]


def test_ambiguous_key_prefix_is_rejected(reader):
    other_bytes = bytearray(keys.decode_base64url(SENDER_KEY))
    other_bytes[16] ^= 1
    reader.allow(keys.encode_base64url(bytes(other_bytes)), Level.POSTER)
    with pytest.raises(InputError, match="several keys"):
        reader.allow(SENDER_KEY[:8], Level.OBSERVER)


@pytest.mark.parametrize("text", ["nobody", "no body"])
def test_unknown_name_is_rejected(reader, text):
    with pytest.raises(InputError, match="not a key or a name"):
        reader.allow(text, Level.POSTER)


def test_name_is_unique_ignoring_case(reader):
    reader.allow(SENDER_KEY, Level.POSTER, "sam")
    with pytest.raises(InputError, match="already belongs"):
        reader.allow(Sender("other").key, Level.POSTER, "Sam")


@pytest.mark.parametrize("name", ["two words", "YOU", "a\u3164b"])
def test_invalid_name_is_rejected(reader, name):
    with pytest.raises(InputError, match="cannot be a name"):
        reader.node_directory.lookup.names.set_name(SENDER_KEY, name)
