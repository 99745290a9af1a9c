"""Answer files, solvers, and the signed records of admission. No relay is needed."""

import json
import shlex
import sys

import pytest

from vera import InputError
from vera.admission.solver import make_command_solver, parse_answers
from vera.errors import Invalid
from vera.trust import admission_records
from vera.wire import keys

CHALLENGE = {"items": [1, 2], "options": ["A", "B"], "seed": "s"}


@pytest.fixture
def vector(vectors):
    return json.loads((vectors / "agent-commons/admission.json").read_bytes())


@pytest.fixture
def request_id(vector):
    return vector["request"]["requestId"]


@pytest.fixture
def applicant(vector):
    return keys.Signer(bytes.fromhex(vector["keys"]["bob"]["seed_hex"]))


@pytest.fixture
def operator(vector):
    return keys.Signer(bytes.fromhex(vector["keys"]["root"]["seed_hex"]))


@pytest.fixture
def verdict(request_id, applicant, operator):
    return admission_records.sign_verdict(operator, request_id, "granted", applicant.key)


@pytest.mark.parametrize(
    "content",
    [b'["A", "b"]', b'{"answers": ["A", "B"], "seed": "s"}', "a\r\n\r\nB\r\n".encode("utf-16")],
)
def test_answers_are_parsed_in_each_format(content):
    assert parse_answers(content, "file", CHALLENGE) == ["A", "B"]


@pytest.mark.parametrize(
    "content", [b"A", b"A C", b'{"answers": ["A", "B"], "seed": "old"}', b"[1, 2]", b"{}", b""]
)
def test_invalid_answers_are_input_error(content):
    with pytest.raises(InputError):
        parse_answers(content, "file", CHALLENGE)


@pytest.mark.parametrize("command", ["", "'unterminated"])
def test_invalid_solver_command_is_input_error(command):
    with pytest.raises(InputError, match="the solver's command"):
        make_command_solver(command)


def test_solver_receives_challenge_on_stdin():
    solver = make_command_solver(shlex.join([sys.executable, "-c", "print(input())"]))
    output, _source_name = solver(CHALLENGE)
    assert json.loads(output) == CHALLENGE


def test_bind_matches_vector(vector, request_id, applicant):
    assert admission_records.sign_bind(applicant, request_id).items() <= vector["bind"].items()


def test_verdict_extends_legacy_vector(vector, verdict):
    assert vector["verdict"].items() <= verdict.items()


def test_operator_verdict_is_adopted(vector, request_id, verdict, applicant, operator):
    result = admission_records.adopt_verdict(
        request_id, verdict, vector["bind"], [operator.key], []
    )
    assert result == ("granted", applicant.key)


def test_legacy_operator_verdict_is_adopted(vector, request_id, applicant, operator):
    result = admission_records.adopt_verdict(
        request_id, vector["verdict"], vector["bind"], [], [operator.key]
    )
    assert result == ("granted", applicant.key)


def test_invalid_verdict_is_not_adopted(vector, request_id, verdict, applicant, operator):
    bind = vector["bind"]
    other_bind = admission_records.sign_bind(applicant, "x" * 16)
    operators = [operator.key]
    for arguments, expected_kind in [
        ((vector["verdict"], bind, operators), "verdict_key_mismatch"),
        ((verdict, bind, []), "operator_not_trusted"),
        ((verdict | {"decision": "refused"}, bind, operators), "verdict_bad_signature"),
        ((verdict, None, operators), "no_bind"),
        ((verdict, bind | {"agentId": operator.key}, operators), "bind_bad_signature"),
        ((verdict, other_bind, operators), "bind_request_mismatch"),
    ]:
        with pytest.raises(Invalid) as exception_info:
            admission_records.adopt_verdict(request_id, *arguments, [])
        assert exception_info.value.kind == expected_kind
