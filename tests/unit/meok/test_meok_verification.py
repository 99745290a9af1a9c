import pytest

from support.error_kinds import expect_error_kind
from vera import limits, meok
from vera.wire import keys

SIGNER = keys.Signer()
NOW_MS = 1_800_000_000_000
VOTES = [{"voter": voter, "vote": "yes", "ts": "2027-01-01T00:00:00"} for voter in meok.VOTERS]
ATTESTATION = meok.seal_votes("proposal", VOTES, SIGNER, NOW_MS)


def test_sealed_approval_is_valid():
    assert meok.verify_meok(ATTESTATION, [SIGNER.key], NOW_MS)


@pytest.mark.parametrize(
    ("overrides", "age_ms", "expected_reason"),
    [
        ({"title": None}, 0, "malformed"),
        ({"decided_at": "today"}, 0, "malformed"),
        ({"public_key": "00" * 32}, 0, "unknown_sealer"),
        ({"title": "modified"}, 0, "bad_seal"),
        ({"kid": "other"}, 0, "bad_seal"),
        ({}, -limits.MAX_CLOCK_SKEW_MS - 1, "future_date"),
        ({}, limits.MAX_BALLOT_AGE_MS + 1, "too_old"),
    ],
)
def test_invalid_attestation_reports_reason(overrides, age_ms, expected_reason):
    verification = meok.verify_meok(ATTESTATION | overrides, [SIGNER.key], NOW_MS + age_ms)
    assert not verification
    assert verification.reason == expected_reason


@pytest.mark.parametrize("response", [VOTES, {"votes": VOTES}, {"result": {"votes": VOTES}}])
def test_votes_are_found_in_each_response_format(response):
    assert meok.parse_votes(response) == VOTES


@pytest.mark.parametrize("response", [{}, [None], [VOTES[0] | {"vote": "maybe"}]])
def test_malformed_votes_are_rejected(response):
    with expect_error_kind("bad_reply"):
        meok.parse_votes(response)


@pytest.mark.parametrize(("timestamp", "expected_approvals"), [("2026-01-01", 4), ("undated", 3)])
def test_conflicting_vote_is_superseded_only_if_dated(timestamp, expected_approvals):
    rejection = VOTES[0] | {"vote": "no", "ts": timestamp}
    assert meok.count_votes([*VOTES, rejection]).tally.approvals == expected_approvals
