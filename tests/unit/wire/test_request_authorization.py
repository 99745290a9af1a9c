import pytest

from support.error_kinds import expect_error_kind
from vera import limits
from vera.wire import keys
from vera.wire.authorization import (
    READ_SCOPE,
    Authorization,
    ReadKey,
    build_write_scope,
    sign_delegated_read,
    sign_delegation,
    sign_request,
    verify_authorization,
)

MEMBER = keys.Signer()
URL = "http://127.0.0.1:8787"
NOW_MS = 0
EXPIRY_MS = NOW_MS + limits.DEFAULT_AUTHORIZATION_LIFETIME_MS
EARLIEST_VALID_MS = EXPIRY_MS - limits.MAX_AUTHORIZATION_LIFETIME_MS
AUTHORIZATION = Authorization(MEMBER.key, EXPIRY_MS, URL)
WRITE_SCOPE = build_write_scope("/log", b"body")
WRITE_HEADER = sign_request(MEMBER, "relay", URL, WRITE_SCOPE, NOW_MS)


def build_delegated_header(not_after=EXPIRY_MS):
    signer = keys.Signer()
    read_key = ReadKey(signer, sign_delegation(MEMBER, signer.key, not_after))
    return sign_delegated_read(read_key, "relay", URL, NOW_MS)


def test_signed_request_verifies():
    assert verify_authorization(WRITE_HEADER, "relay", WRITE_SCOPE) == AUTHORIZATION


def test_delegated_read_verifies_as_member():
    assert verify_authorization(build_delegated_header(), "relay", READ_SCOPE) == AUTHORIZATION


@pytest.mark.parametrize(
    ("header", "relay_key", "scope"),
    [
        pytest.param(WRITE_HEADER, "other", WRITE_SCOPE, id="other relay"),
        pytest.param(WRITE_HEADER, "relay", build_write_scope("/log", b"x"), id="other body"),
        pytest.param(build_delegated_header(), "relay", WRITE_SCOPE, id="delegated write"),
        pytest.param(
            build_delegated_header(EXPIRY_MS - 1), "relay", READ_SCOPE, id="past delegation"
        ),
        pytest.param(
            build_delegated_header().replace(MEMBER.key, keys.Signer().key),
            "relay",
            READ_SCOPE,
            id="other member",
        ),
    ],
)
def test_header_outside_its_scope_is_rejected(header, relay_key, scope):
    with expect_error_kind("auth_required"):
        verify_authorization(header, relay_key, scope)


@pytest.mark.parametrize(
    ("boundary_ms", "offset_ms"), [(EXPIRY_MS, 1), (EARLIEST_VALID_MS, -1)], ids=["late", "early"]
)
def test_time_is_rejected_only_beyond_boundary(boundary_ms, offset_ms):
    AUTHORIZATION.check_time(boundary_ms)
    with expect_error_kind("auth_expired"):
        AUTHORIZATION.check_time(boundary_ms + offset_ms)
