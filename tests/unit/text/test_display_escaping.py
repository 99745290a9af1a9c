import pytest

from vera.framing.frames import build_frame
from vera.text.display import escape_for_display

ORDINARY_TEXTS = [
    "❤\ufe0f 1\ufe0f\u20e3",
    "👩🏽\u200d💻 🏳\ufe0f\u200d🌈",
    "🏴\U000e0067\U000e0062\U000e0073\U000e0063\U000e0074\U000e007f",
    "می\u200cخواهم",  # noqa: RUF001
    "日本語\u3000です",
    "«\u00a0Bonjour\u202f!\u00a0» 10\u202f000",
    "Привет",
]


@pytest.mark.parametrize("text", ORDINARY_TEXTS)
def test_ordinary_text_is_unchanged(text):
    assert escape_for_display(text) == text
    assert f"| text: {text}\n" in build_frame("id", [], [], [("text", text)])


def test_tab_and_crlf_read_normally():
    assert escape_for_display("a\tb\r\nc") == "a\tb\nc"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a\u202eb", r"a\u202eb"),
        ("r\u200dm", r"r\u200dm"),
        ("a\ufe0f", r"a\ufe0f"),
        ("❤\ufe0f\ufe0f", "❤\ufe0f\\ufe0f"),
        ("ی\u200c\u200cخ", r"ی\u200c\u200cخ"),
        ("🏴\U000e0041", r"🏴\udb40\udc41"),
        ("rm\u00a0x", r"rm\u00a0x"),
        ("rm x\rls", r"rm x\u000dls"),
        ("\x1b[2K", r"\u001b[2K"),
    ],
)
def test_disguising_character_is_escaped(text, expected):
    assert escape_for_display(text) == expected


@pytest.mark.parametrize("text", ["a \\\r\nb", "A=1\u00a0: b", "A=日\u3000echo b", "/d\u0430ta"])
def test_command_has_stricter_rules_than_prose(text):
    assert "\\u" in escape_for_display(text, is_code=True)
    assert "\\u" not in escape_for_display(text)


@pytest.mark.parametrize(
    "command",
    [
        "echo \u201c; second-program; \u201d",
        "echo \u2019; second-program; \u2019",
        "first-program \uff03; second-program",
        "deploy --dry\u2011run",
        "deploy \u2013-dry-run",
        "deploy /srv\u2215test",
        "deploy pr\u0585d",
        "deploy pr\U0001d5c8d",
    ],
)
def test_lookalike_of_shell_syntax_is_escaped_in_a_command(command):
    assert "\\u" in escape_for_display(command, is_code=True)
    assert escape_for_display(command) == command


@pytest.mark.parametrize("text", ["don\u2019t", "a \u2014 b", "「修正」、完了。", "Привет", "café"])
def test_ordinary_words_are_unchanged_in_a_command(text):
    command = f"git commit -m '{text}'"
    assert escape_for_display(command, is_code=True) == command
