"""The MEOK attestation format, and votes from an SOV3 server."""

import asyncio
import json
import os

import pytest

from support.servers import StubServer
from vera import meok
from vera.errors import Misconduct
from vera.governance.sov3 import collect_votes
from vera.system.clock import get_time_ms
from vera.wire import keys

SIGNER = keys.Signer(bytes(range(32)))
YES_VOTES = [
    {"voter": name, "vote": "Yes", "ts": "2027-01-01T00:00:00Z"} for name in meok.VOTERS[:3]
]


@pytest.fixture
def reference_verifier(tmp_path, monkeypatch):
    (tmp_path / "seed").write_bytes(SIGNER.seed)
    monkeypatch.setenv("MEOK_BFT_KEY_FILE", str(tmp_path / "seed"))
    from meok_bft_verifier import server

    return server


def collect_from_stub(response):
    with StubServer(lambda request: (200, response)) as sov3:
        return collect_votes(sov3.url, "p-é", SIGNER)


@pytest.mark.slow
def test_each_verifier_accepts_what_the_other_seals(reference_verifier, cli, tmp_path):
    output_path, issuer_key = tmp_path / "meok.json", keys.decode_base64url(SIGNER.key).hex()
    with StubServer(lambda request: (200, {"result": {"votes": YES_VOTES}})) as sov3:
        cli()("collect-votes", "p-é", "--sov3-url", sov3.url, "--out", output_path)
        assert reference_verifier.verify_attestation_impl(json.loads(output_path.read_text()))[
            "valid"
        ]
        assert json.loads(output_path.read_text())["public_key"] == issuer_key
        reference_attestation = asyncio.run(reference_verifier.collect_votes_impl("p-é", sov3.url))[
            "attestation"
        ]
        del os.environ["MEOK_BFT_KEY_FILE"]
        own_attestation = cli()("collect-votes", "p", "--sov3-url", sov3.url)["attestation"]
        assert meok.verify_meok(own_attestation, [cli().key], get_time_ms())
    output_path.write_text(json.dumps(reference_attestation))
    report = cli()("verify-attestation", output_path, "--issuer", issuer_key)
    assert (report["valid"], report["voter_count"], report["assurance"]) == (True, 3, "issuer_only")
    assert not cli()("verify-attestation", output_path, "--council", "0" * 64, code=1)["valid"]


@pytest.mark.parametrize(
    "response",
    [YES_VOTES, {"votes": YES_VOTES}, {"data": YES_VOTES}, {"data": {"votes": YES_VOTES}}],
)
def test_votes_are_read_from_each_response_shape(response):
    assert collect_from_stub(response)["bft_passed"]


@pytest.mark.parametrize(
    "response", [{"error": {"code": 1}}, [*YES_VOTES, YES_VOTES[0] | {"vote": "nay"}], 5]
)
def test_unreadable_response_is_an_error(response):
    with pytest.raises(Misconduct, match="gave no votes"):
        collect_from_stub(response)


@pytest.mark.parametrize(
    ("other_vote", "passes"),
    [
        ({"vote": "no", "ts": "2027-01-02T00:00:00Z"}, False),
        ({"vote": "no", "ts": "2027-01-01T00:30:00+01:00"}, True),
        ({"vote": "no", "ts": "later"}, False),
    ],
)
def test_latest_vote_of_a_voter_counts(other_vote, passes):
    result = collect_from_stub(
        [YES_VOTES[0] | other_vote, *YES_VOTES, YES_VOTES[0] | {"voter": "phantom"}]
    )
    assert result["bft_passed"] == bool(result["attestation"]) == passes


def get_reason(document, age_ms=0):
    return meok.verify_meok(document, [SIGNER.key], get_time_ms() + age_ms).reason


@pytest.fixture
def document():
    return meok.seal_votes("p", YES_VOTES, SIGNER, get_time_ms())


@pytest.mark.parametrize(
    ("age_ms", "expected_reason"),
    [(0, "approved"), (-3_600_000, "future_date"), (25 * 3_600_000, "too_old")],
)
def test_attestation_age_is_checked(document, age_ms, expected_reason):
    assert get_reason(document, age_ms) == expected_reason


@pytest.mark.parametrize(
    ("changed_fields", "expected_reason"),
    [({"kid": "other"}, "bad_seal"), ({"title": "x"}, "bad_seal"), ({"votes": 1}, "malformed")],
)
def test_changed_field_is_refused(document, changed_fields, expected_reason):
    assert get_reason(document | changed_fields) == expected_reason


def test_non_object_is_malformed():
    assert get_reason([]) == "malformed"


def test_unknown_issuer_is_refused():
    document = meok.seal_votes("p", YES_VOTES, keys.Signer(), get_time_ms())
    assert get_reason(document) == "unknown_sealer"


def test_stated_result_must_match_the_votes(document):
    document["votes"] = []
    document["signature"] = SIGNER.sign(meok._encode_signed_fields(document)).hex()
    assert get_reason(document) == "result_mismatch"
