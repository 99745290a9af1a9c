"""The encodings of a passkey's assertion (spec/passkeys.md). Both verifiers check each one."""

import pytest
from cryptography.hazmat.primitives.asymmetric.utils import (
    decode_dss_signature,
    encode_dss_signature,
)

from support.authenticator import (
    USER_PRESENT,
    USER_VERIFIED,
)
from support.passkey_polls import (
    AUTHENTICATORS,
    POLL,
    Poll,
    change_kim_passkey,
    encode_public_key,
)

P256_ORDER = 0xFFFFFFFF00000000FFFFFFFFFFFFFFFFBCE6FAADA7179E84F3B9CAC2FC632551


def prepend_members(text):
    return lambda client_data: b"{" + text + b"," + client_data[1:]


# Each case is a function that edits `client_data`, and the expected number of approvals.
CLIENT_DATA_CASES = {
    "whitespace": (lambda data: b" \t\r\n" + data + b" \t\r\n", 1),
    "maximum_length": (lambda data: data.ljust(2048), 1),
    "escaped_key": (lambda data: data.replace(b'"type"', b'"\\u0074ype"'), 1),
    "number_beyond_double": (prepend_members(b'"x":1e999'), 1),
    "long_integer": (prepend_members(b'"x":' + b"9" * 1500), 1),
    "inexact_number": (prepend_members(b'"x":9007199254740993'), 1),
    "escaped_lone_surrogate": (prepend_members(b'"x":"\\ud800"'), 1),
    "deep_nesting": (prepend_members(b'"x":' + b"[" * 900 + b"]" * 900), 1),
    "token_binding": (prepend_members(b'"tokenBinding":{"status":"other"}'), 1),
    "token_binding_number": (prepend_members(b'"tokenBinding":7'), 1),
    "null_top_origin": (prepend_members(b'"topOrigin":null'), 0),
    "null_cross_origin": (lambda data: data.replace(b"false", b"null"), 0),
    "padded_challenge": (lambda data: data.replace(b'","origin"', b'=","origin"'), 0),
    "origin_with_slash": (lambda data: data.replace(b".com", b".com/"), 0),
    "repeated_escaped_key": (prepend_members(b'"\\u0074ype":"webauthn.get"'), 0),
    "repeated_nested_key": (prepend_members(b'"x":[{"a":1,"a":1}]'), 0),
    "infinity": (prepend_members(b'"x":-Infinity'), 0),
    "control_character": (prepend_members(b'"x":"\n"'), 0),
    "invalid_utf8": (prepend_members(b'"x":"\xff"'), 0),
    "encoded_surrogate": (prepend_members(b'"x":"\xed\xa0\x80"'), 0),
    "utf16": (lambda data: data.decode().encode("utf-16-le"), 0),
    "trailing_comma": (lambda data: data[:-1] + b",}", 0),
    "trailing_value": (lambda data: data + b"{}", 0),
    "list": (lambda data: b"[" + data + b"]", 0),
    "unclosed_lists": (lambda data: b"[" * 2048, 0),
}


@pytest.mark.parametrize("case_name", CLIENT_DATA_CASES)
def test_verifiers_parse_client_data_identically(case_name):
    edit_client_data, expected_count = CLIENT_DATA_CASES[case_name]
    ballot = POLL.sign_kim_ballot({"edit_client_data": edit_client_data})
    POLL.assert_approval_count([ballot], expected_count)


@pytest.mark.parametrize("flag", [0x02, 0x08, 0x10, 0x20, 0x40, 0x80])
def test_other_authenticator_flags_are_ignored(flag):
    ballot = POLL.sign_kim_ballot({"flags": USER_PRESENT | USER_VERIFIED | flag})
    POLL.assert_approval_count([ballot], 1)


def edit_ecdsa_integers(edit):
    return lambda signature: encode_dss_signature(*edit(*decode_dss_signature(signature)))


def pad_ecdsa_integer(signature):
    """Return `signature` with a redundant leading zero in `r`, which BER allows."""
    return bytes([0x30, signature[1] + 1, 0x02, signature[3] + 1, 0]) + signature[4:]


def encode_raw_ecdsa_signature(signature):
    return b"".join(integer.to_bytes(32) for integer in decode_dss_signature(signature))


def add_rsa_modulus(signature):
    modulus = AUTHENTICATORS["RS256"].cose_key[-1]
    total = int.from_bytes(signature) + int.from_bytes(modulus)
    return total.to_bytes((total.bit_length() + 7) // 8)


# Each case is an algorithm, a function that edits the signature, and the expected approvals.
SIGNATURE_CASES = {
    "negated_s": ("ES256", edit_ecdsa_integers(lambda r, s: (r, P256_ORDER - s)), 1),
    "unreduced_s": ("ES256", edit_ecdsa_integers(lambda r, s: (r, P256_ORDER + s)), 0),
    "zero_integers": ("ES256", edit_ecdsa_integers(lambda r, s: (0, 0)), 0),
    "long_form_length": ("ES256", lambda signature: b"\x30\x81" + signature[1:], 0),
    "padded_integer": ("ES256", pad_ecdsa_integer, 0),
    "raw_integers": ("ES256", encode_raw_ecdsa_signature, 0),
    "truncated": ("EdDSA", lambda signature: signature[:-1], 0),
    "leading_zero": ("RS256", lambda signature: b"\0" + signature, 0),
    "above_modulus": ("RS256", add_rsa_modulus, 0),
}


@pytest.mark.parametrize("case_name", SIGNATURE_CASES)
def test_verifiers_decode_signatures_identically(case_name):
    algorithm, edit_signature, expected_count = SIGNATURE_CASES[case_name]
    ballot = POLL.sign_passkey_ballot(AUTHENTICATORS[algorithm], {"edit_signature": edit_signature})
    POLL.assert_approval_count([ballot], expected_count)


def test_small_order_eddsa_key_verifies_nothing():
    # With the identity as the key and as R, S = 0 satisfies the equation for every message.
    identity = (1).to_bytes(32, "little")
    poll = Poll(change_kim_passkey(**encode_public_key("EdDSA", identity)))
    ballot = poll.sign_kim_ballot({"edit_signature": lambda _: identity + bytes(32)})
    poll.assert_approval_count([ballot], 0)


def test_es256_key_outside_curve_verifies_nothing():
    poll = Poll(change_kim_passkey(**encode_public_key("ES256", b"\x04" + bytes(64))))
    poll.assert_approval_count([poll.sign_kim_ballot()], 0)


@pytest.mark.parametrize(
    ("signed_rp_id", "expected_count"), [("example.com", 1), ("approve.example.com", 0)]
)
def test_assertion_must_have_pinned_rp_id(signed_rp_id, expected_count):
    poll = Poll(change_kim_passkey(rp_id="example.com"))
    poll.assert_approval_count([poll.sign_kim_ballot({"rp_id": signed_rp_id})], expected_count)
