import pytest

from support.error_kinds import expect_error_kind
from support.peers import Sender
from vera.trust.admission_records import (
    add_stamp,
    adopt_verdict,
    has_stamp,
    sign_bind,
    sign_verdict,
)

REQUEST_ID = "r" * 16
OPERATOR = Sender("operator")
APPLICANT = Sender("applicant")
OTHER = Sender("other")
BIND = sign_bind(APPLICANT.signer, REQUEST_ID)
VERDICT = sign_verdict(OPERATOR.signer, REQUEST_ID, "granted", APPLICANT.key)
LEGACY_VERDICT = {name: value for name, value in VERDICT.items() if name != "keySig"}


def test_trusted_verdict_is_adopted():
    result = adopt_verdict(REQUEST_ID, VERDICT, BIND, [OPERATOR.key], [])
    assert result.decision == "granted"
    assert result.applicant_key == APPLICANT.key


def test_legacy_operator_may_omit_key_signature():
    result = adopt_verdict(REQUEST_ID, LEGACY_VERDICT, BIND, [], [OPERATOR.key])
    assert result.applicant_key == APPLICANT.key


def test_key_signature_of_legacy_operator_is_verified_if_present():
    other_bind = sign_bind(OTHER.signer, REQUEST_ID)
    with expect_error_kind("verdict_key_mismatch"):
        adopt_verdict(REQUEST_ID, VERDICT, other_bind, [], [OPERATOR.key])


@pytest.mark.parametrize(
    ("verdict", "bind", "expected_kind"),
    [
        (VERDICT | {"requestId": "other"}, BIND, "no_verdict"),
        (VERDICT | {"decision": ["granted"]}, BIND, "unknown_decision"),
        (VERDICT | {"decision": "refused"}, BIND, "verdict_bad_signature"),
        (
            sign_verdict(OTHER.signer, REQUEST_ID, "granted", APPLICANT.key),
            BIND,
            "operator_not_trusted",
        ),
        (VERDICT, None, "no_bind"),
        (VERDICT, sign_bind(APPLICANT.signer, "other"), "bind_request_mismatch"),
        (VERDICT, BIND | {"agentId": OTHER.key}, "bind_bad_signature"),
        (VERDICT, sign_bind(OTHER.signer, REQUEST_ID), "verdict_key_mismatch"),
        (LEGACY_VERDICT, BIND, "verdict_key_mismatch"),
    ],
)
def test_invalid_verdict_is_not_adopted(verdict, bind, expected_kind):
    with expect_error_kind(expected_kind):
        adopt_verdict(REQUEST_ID, verdict, bind, [OPERATOR.key], [])


def test_stamp_is_valid_only_for_its_body():
    body = add_stamp({"requestId": REQUEST_ID})
    assert has_stamp(body)
    assert not has_stamp(body | {"requestId": "other"})
    assert not has_stamp(body | {"pow": None})
