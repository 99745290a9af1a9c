"""The authorization header that a delegated read key signs."""

from dataclasses import replace

import pytest

from vera import limits
from vera.errors import Invalid
from vera.wire.authorization import (
    READ_SCOPE,
    ReadKey,
    build_write_scope,
    sign_delegated_read,
    sign_delegation,
    verify_authorization,
)
from vera.wire.keys import Signer

MEMBER = Signer(bytes([0]) * 32)
READER = Signer(bytes([1]) * 32)
NON_MEMBER = Signer(bytes([2]) * 32)
RELAY_KEY = Signer(bytes([9]) * 32).key
URL = "https://relay.test"
NOW = 1_800_000_000_000
DELEGATION = sign_delegation(MEMBER, READER.key, NOW + limits.DEFAULT_AUTHORIZATION_LIFETIME_MS)


def build_header(signer=READER, delegation=DELEGATION, now=NOW):
    return sign_delegated_read(ReadKey(signer, delegation), RELAY_KEY, URL, now)


def test_delegated_header_identifies_member():
    assert verify_authorization(build_header(), RELAY_KEY, READ_SCOPE).key == MEMBER.key


def test_delegated_header_does_not_authorize_a_post():
    write_scope = build_write_scope("/admission/verdict", b"{}")
    with pytest.raises(Invalid):
        verify_authorization(build_header(), RELAY_KEY, write_scope)


def test_delegated_header_is_bound_to_one_relay():
    with pytest.raises(Invalid):
        verify_authorization(build_header(), NON_MEMBER.key, READ_SCOPE)


INVALID_HEADERS = {
    "other signer": build_header(NON_MEMBER),
    "expired delegation": build_header(now=NOW + 1),
    "other read key": build_header(NON_MEMBER, replace(DELEGATION, read_key=NON_MEMBER.key)),
    "other member": build_header(delegation=replace(DELEGATION, member_key=NON_MEMBER.key)),
    "extended": build_header(delegation=replace(DELEGATION, not_after=2 * NOW)),
    "other url": build_header() + "/other",
    "no delegation": build_header().replace(DELEGATION.to_text(), READER.key),
    "swapped delegation": build_header().replace(
        DELEGATION.to_text(), sign_delegation(NON_MEMBER, READER.key, 2 * NOW).to_text()
    ),
    "extra field": build_header().replace(" ", ".x ", 1),
    "empty fields": "... 1 x y",
}


@pytest.mark.parametrize("case", INVALID_HEADERS)
def test_invalid_delegated_header_is_rejected(case):
    with pytest.raises(Invalid):
        verify_authorization(INVALID_HEADERS[case], RELAY_KEY, READ_SCOPE)
