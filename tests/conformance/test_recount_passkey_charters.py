"""Passkeys and viewers in a charter (spec/passkeys.md). Both verifiers check each one."""

import pytest

from support.attestation_builders import (
    ANN,
    CAT,
    compute_digest,
    encode_base64url,
    omit_members,
    seal_attestation,
)
from support.authenticator import (
    ORIGIN,
)
from support.passkey_polls import (
    ANN_MEMBER,
    ANN_PASSKEYS,
    BOB_MEMBER,
    CHARTER,
    KEYLESS_SEAT,
    KIM_MEMBER,
    KIM_PASSKEY,
    POLL,
    VIEWER,
    Poll,
    build_passkey_charter,
    change_kim_passkey,
    encode_public_key,
    list_mutations,
    verify_document,
)


def build_passkeys(count):
    return [
        KIM_PASSKEY
        | {"id": encode_base64url(bytes([index]))}
        | encode_public_key("EdDSA", index.to_bytes(32))
        for index in range(count)
    ]


def build_viewers(count):
    return [encode_base64url(index.to_bytes(32)) for index in range(count)]


def change_kim_host(host, origin_format="https://{}"):
    return change_kim_passkey(origin=origin_format.format(host), rp_id=host)


def change_kim_modulus(modulus):
    return change_kim_passkey(**encode_public_key("RS256", modulus))


LONGEST_HOST = ".".join(["a" * 63] * 3 + ["a" * 61])
WELL_FORMED_CHARTERS = {
    "no_viewers": omit_members(CHARTER, "viewers"),
    "most_viewers": build_passkey_charter(viewers=build_viewers(2000)),
    "viewer_is_proposer": build_passkey_charter(proposers=[VIEWER.key]),
    "most_passkeys": build_passkey_charter(KIM_MEMBER | {"passkeys": build_passkeys(16)}),
    "longest_credential_id": change_kim_passkey(id=encode_base64url(bytes(1023))),
    "http_localhost": change_kim_host("localhost", "http://{}"),
    "http_localhost_port_443": change_kim_host("localhost", "http://{}:443"),
    "https_port_80": change_kim_passkey(origin=f"{ORIGIN}:80"),
    "highest_port": change_kim_passkey(origin=f"{ORIGIN}:65535"),
    "longest_host": change_kim_host(LONGEST_HOST),
    "hyphens_in_host": change_kim_host("-1-.a-"),
    "top_level_rp_id": change_kim_passkey(rp_id="com"),
    "smallest_modulus": change_kim_modulus(b"\x01" * 256),
    "largest_modulus": change_kim_modulus(b"\xff" * 512),
}
ILL_FORMED_CHARTERS = {
    "empty_viewers": build_passkey_charter(viewers=[]),
    "null_viewers": build_passkey_charter(viewers=None),
    "too_many_viewers": build_passkey_charter(viewers=build_viewers(2001)),
    "repeated_viewer": build_passkey_charter(viewers=[VIEWER.key] * 2),
    "viewer_is_member": build_passkey_charter(viewers=[ANN.key]),
    "id_as_proposer": build_passkey_charter(proposers=[KEYLESS_SEAT]),
    "id_and_key": build_passkey_charter(KIM_MEMBER | {"key": CAT.key}),
    "key_as_id": build_passkey_charter(KIM_MEMBER | {"id": CAT.key}),
    "id_without_passkeys": build_passkey_charter(omit_members(KIM_MEMBER, "passkeys")),
    "repeated_id": build_passkey_charter(
        members=[ANN_MEMBER, KIM_MEMBER, KIM_MEMBER | {"name": "x", "passkeys": build_passkeys(1)}]
    ),
    "empty_passkeys": build_passkey_charter(
        members=[ANN_MEMBER, BOB_MEMBER | {"passkeys": []}, KIM_MEMBER]
    ),
    "too_many_passkeys": build_passkey_charter(KIM_MEMBER | {"passkeys": build_passkeys(17)}),
    "repeated_credential_id": change_kim_passkey(id=ANN_PASSKEYS[0]["id"]),
    "repeated_public_key": change_kim_passkey(public_key=ANN_PASSKEYS[0]["public_key"]),
    "empty_credential_id": change_kim_passkey(id=""),
    "long_credential_id": change_kim_passkey(id=encode_base64url(bytes(1024))),
    "unknown_algorithm": change_kim_passkey(algorithm="ES384"),
    "key_of_other_algorithm": change_kim_passkey(algorithm="EdDSA"),
    "compressed_point": change_kim_passkey(**encode_public_key("ES256", b"\x02" * 33)),
    "hybrid_point": change_kim_passkey(**encode_public_key("ES256", b"\x06" * 65)),
    "short_modulus": change_kim_modulus(b"\xff" * 255),
    "long_modulus": change_kim_modulus(b"\xff" * 513),
    "even_modulus": change_kim_modulus(b"\xfe" * 256),
    "padded_modulus": change_kim_modulus(b"\0" + b"\xff" * 256),
    "http_host": change_kim_host("example.com", "http://{}"),
    "http_localhost_subdomain": change_kim_host("a.localhost", "http://{}"),
    "default_http_port": change_kim_host("localhost", "http://{}:80"),
    "default_https_port": change_kim_passkey(origin=f"{ORIGIN}:443"),
    "zero_port": change_kim_passkey(origin=f"{ORIGIN}:0"),
    "padded_port": change_kim_passkey(origin=f"{ORIGIN}:08443"),
    "high_port": change_kim_passkey(origin=f"{ORIGIN}:65536"),
    "origin_with_path": change_kim_passkey(origin=f"{ORIGIN}/"),
    "origin_with_line_feed": change_kim_passkey(origin=f"{ORIGIN}\n"),
    "ip_address": change_kim_host("192.0.2.1"),
    "upper_case_host": change_kim_host("Example.com"),
    "long_host": change_kim_host(LONGEST_HOST + "a"),
    "rp_id_within_label": change_kim_passkey(rp_id="ample.com"),
    "rp_id_with_leading_dot": change_kim_passkey(rp_id=".example.com"),
    "empty_rp_id": change_kim_passkey(rp_id=""),
}


@pytest.mark.parametrize("case_name", WELL_FORMED_CHARTERS)
def test_verifiers_accept_well_formed_charter(case_name):
    Poll(WELL_FORMED_CHARTERS[case_name]).assert_approval_count([], 0)


@pytest.mark.parametrize("case_name", ILL_FORMED_CHARTERS)
def test_verifiers_reject_ill_formed_charter(case_name):
    assert verify_charter(ILL_FORMED_CHARTERS[case_name]) == "bad_charter"


def verify_charter(charter):
    """Return "bad_charter", or else "bad_proposal" since the proposal names another charter."""
    council_id = compute_digest(charter)
    attestation = seal_attestation(POLL.attestation, charter=charter, council=council_id)
    return verify_document(attestation)["reason"]


@pytest.mark.slow
def test_verifiers_agree_on_mutated_passkey_charters():
    reasons = {verify_charter(charter) for charter in list_mutations(CHARTER)}
    assert reasons == {"bad_charter", "bad_proposal"}
