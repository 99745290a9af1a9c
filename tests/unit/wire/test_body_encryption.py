import pytest

from support.error_kinds import expect_error_kind
from vera import InputError, limits
from vera.wire import keys
from vera.wire.encryption import decrypt_value, encrypt_body, parse_recipients

SENDER = keys.Signer()
RECIPIENT = keys.Signer()
NON_MEMBER = keys.Signer()
RECIPIENT_KEYS = [RECIPIENT.key]
ENCRYPTED_BODY = encrypt_body("secret", SENDER.key, RECIPIENT_KEYS)


@pytest.mark.parametrize("reader", [SENDER, RECIPIENT], ids=["sender", "recipient"])
def test_participant_can_decrypt(reader):
    assert decrypt_value(ENCRYPTED_BODY, SENDER.key, RECIPIENT_KEYS, reader) == "secret"


@pytest.mark.parametrize(
    ("overrides", "sender", "reader"),
    [
        pytest.param({}, SENDER, NON_MEMBER, id="other reader"),
        pytest.param({}, NON_MEMBER, RECIPIENT, id="other sender"),
        pytest.param({"commitment": "0" * 64}, SENDER, RECIPIENT, id="other commitment"),
    ],
)
def test_mismatched_body_is_undecryptable(overrides, sender, reader):
    with expect_error_kind("undecryptable"):
        decrypt_value(ENCRYPTED_BODY | overrides, sender.key, RECIPIENT_KEYS, reader)


@pytest.mark.parametrize(
    ("body_chars", "recipient_keys", "error_pattern"),
    [
        (1, [], "recipients, not 0"),
        (1, ["A" * 43], "not a usable key"),
        (limits.MAX_BODY_BYTES - 2, RECIPIENT_KEYS, "with encryption the limit is"),
    ],
)
def test_invalid_private_message_is_rejected(body_chars, recipient_keys, error_pattern):
    with pytest.raises(InputError, match=error_pattern):
        encrypt_body("x" * body_chars, SENDER.key, recipient_keys)


def test_recipients_of_private_message_are_parsed():
    assert parse_recipients({"body": ENCRYPTED_BODY, "to": RECIPIENT_KEYS}) == (RECIPIENT.key,)


@pytest.mark.parametrize("recipients", [None, [], ["not a key"]])
def test_malformed_recipients_are_ignored(recipients):
    assert parse_recipients({"body": ENCRYPTED_BODY, "to": recipients}) is None
