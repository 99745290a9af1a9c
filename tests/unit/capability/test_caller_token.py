import pytest

from vera.capability.caller_token import sign_caller_token, verify_caller_token
from vera.wire.keys import Signer

CALLER = Signer(bytes(32))
TOKEN = sign_caller_token(CALLER, "gate", 100)


@pytest.mark.parametrize(("now", "expected"), [(99, CALLER.key), (100, None)])
def test_token_is_valid_until_its_expiry(now, expected):
    assert verify_caller_token(TOKEN, "gate", now) == expected


def test_token_is_invalid_for_another_gate():
    assert verify_caller_token(TOKEN, "another gate", 0) is None


@pytest.mark.parametrize(
    "token",
    [
        "",
        CALLER.key,
        TOKEN + ".",
        TOKEN.replace(".100.", ".101."),
        TOKEN.replace(".100.", ".0100."),
        sign_caller_token(CALLER, "gate", 10**18),
    ],
    ids=["empty", "key only", "extra part", "later expiry", "padded expiry", "19 digits"],
)
def test_malformed_token_is_invalid(token):
    assert verify_caller_token(token, "gate", 0) is None
