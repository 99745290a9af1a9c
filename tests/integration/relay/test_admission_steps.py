"""The relay's validation of each admission step, without a relay process."""

import pytest

from support.peers import Sender
from vera import limits
from vera_relay.admission_steps import validate_step
from vera_relay.errors import RequestError
from vera_relay.storage.applications import Step

APPLICANT_KEY = Sender().key
CHALLENGE = {"windowMs": 100}
DEADLINE_MS = 100
REQUESTED = {"request": {"joinKey": APPLICANT_KEY}}
CHALLENGED = REQUESTED | {"challenge": {"challenge": CHALLENGE, "at": 0}}
ANSWERED = CHALLENGED | {"answers": {"answers": []}}
DECIDED = CHALLENGED | {"verdict": {}}
LONG_STATEMENT = "x" * (limits.MAX_STATEMENT_CHARS + 1)


@pytest.mark.parametrize(
    ("step", "body", "steps", "reason"),
    [
        (Step.REQUEST, {"joinKey": "x"}, {}, "bad_join_key"),
        (Step.REQUEST, {"joinKey": APPLICANT_KEY}, REQUESTED, "request_exists"),
        (Step.CHALLENGE, {"challenge": {"windowMs": 0}}, REQUESTED, "bad_challenge"),
        (Step.CHALLENGE, {"challenge": CHALLENGE | {"salt": 1}}, {}, "challenge_carries_secret"),
        (Step.CHALLENGE, {"challenge": CHALLENGE}, {}, "no_such_request"),
        (Step.CHALLENGE, {"challenge": {"windowMs": 1}}, CHALLENGED, "already_challenged"),
        (Step.BIND, {}, DECIDED, "already_decided"),
        (Step.BIND, {"agentId": "x"}, CHALLENGED, "bad_agent_id"),
        (Step.BIND, {"agentId": APPLICANT_KEY, "sig": "x"}, CHALLENGED, "not_signed"),
        (Step.ANSWERS, {"answers": [1]}, CHALLENGED, "bad_answers"),
        (Step.ANSWERS, {"answers": []}, REQUESTED, "no_challenge_yet"),
        (Step.ANSWERS, {"answers": []}, ANSWERED, "already_answered"),
        (Step.ANSWERS, {"answers": []}, CHALLENGED, "challenge_expired"),
        (Step.INTERVIEW, {"statement": " "}, CHALLENGED, "empty_statement"),
        (Step.INTERVIEW, {"statement": LONG_STATEMENT}, CHALLENGED, "statement_too_long"),
        (Step.INTERVIEW, {"statement": "x", "answers": [1]}, CHALLENGED, "bad_answers_shape"),
    ],
)
def test_invalid_step_is_rejected(step, body, steps, reason):
    with pytest.raises(RequestError) as raised:
        validate_step(step, body | {"requestId": "a" * 16}, steps, now=DEADLINE_MS + 1)
    assert raised.value.reason == reason


def test_answers_are_accepted_at_deadline():
    body = {"answers": ["a"]}
    assert validate_step(Step.ANSWERS, body, CHALLENGED, now=DEADLINE_MS) == body


def test_repeated_challenge_keeps_original_timestamp():
    assert validate_step(Step.CHALLENGE, {"challenge": CHALLENGE}, CHALLENGED, now=50)["at"] == 0
