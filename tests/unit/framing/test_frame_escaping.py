from hypothesis import given
from hypothesis import strategies as st

from vera.framing.frames import build_frame

SPECIAL_STRINGS = ["\n", "\r", "<<<", ">>>", "<", "\x1b[2J", "\u2028", "\x85", "<<<END UNTRUSTED"]
untrusted_text = st.lists(st.characters() | st.sampled_from(SPECIAL_STRINGS)).map("".join)


@given(untrusted_text, untrusted_text)
def test_untrusted_text_cannot_escape_frame(text, key):
    frame = build_frame("id", [], [], [("a", text), ("b", {key: [text] * 9})])
    first_line, *content_lines, last_line = frame.splitlines()
    assert first_line.startswith("<<<UNTRUSTED id")
    assert last_line == "<<<END UNTRUSTED id>>>"
    for line in content_lines:
        assert line.startswith("|")
        assert line.isprintable()
        assert "<<<" not in line
        assert ">>>" not in line
