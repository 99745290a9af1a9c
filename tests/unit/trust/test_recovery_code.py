import json

import pytest

from vera.errors import InputError
from vera.trust.recovery_code import RecoveryCode

CODE = RecoveryCode(bytes(range(100, 120)))
TEXT = CODE.format_text()


@pytest.mark.parametrize(
    "text",
    [
        TEXT,
        TEXT.lower(),
        TEXT.replace("-", ""),
        TEXT.replace("-", " \r\n"),
        TEXT.replace("-", "\N{EN DASH}"),
        TEXT.removeprefix("VERA-"),
        TEXT.replace("O", "0").replace("I", "1").replace("B", "8"),
        f"Your recovery code for vera is:\n\n  {TEXT}\n\nKeep it.",
        json.dumps({"ok": True, "recovery_code": TEXT}),
        f"{TEXT}\n{TEXT}",
    ],
)
def test_code_is_read_as_people_save_it(text):
    assert RecoveryCode.from_text(text) == CODE


def test_every_single_character_error_is_refused():
    for index in range(len("VERA-"), len(TEXT)):
        replacement = "A" if TEXT[index] != "A" else "C"
        with pytest.raises(InputError) as error:
            RecoveryCode.from_text(TEXT[:index] + replacement + TEXT[index + 1 :])
        assert error.value.kind == "bad_recovery_code"
        assert TEXT[5:10] not in error.value.message


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", "this text has 0"),
        (TEXT[:-1], "this text has 39"),
        (TEXT[:-1] + "9", "typing error"),
        (f"{TEXT} {RecoveryCode().format_text()}", "2 different"),
    ],
)
def test_error_names_cause(text, expected):
    with pytest.raises(InputError, match=expected):
        RecoveryCode.from_text(text)


def test_repr_hides_secret():
    assert repr(CODE) == "RecoveryCode()"
