"""Splitting a frame that exceeds a size limit."""

import json

import pytest

from vera.framing.frames import build_frame, split_frame

MAX_PART_BYTES = 12_000


@pytest.fixture(
    params=["x" * 30_000, "\x00" * 5_000, "😀\n" * 6_000, "<" * 9_000],
    ids=["ascii", "control characters", "emoji lines", "angle brackets"],
)
def frame(request):
    return build_frame("1d", ["from: a"], [], [("text", request.param)])


def test_parts_respect_size_limit(frame):
    parts = split_frame(frame, MAX_PART_BYTES)
    assert len(parts) > 1
    for part in parts:
        assert len(json.dumps(part, ensure_ascii=False).encode()) < MAX_PART_BYTES + 100


def test_each_part_has_frame_delimiters(frame):
    for part in split_frame(frame, MAX_PART_BYTES):
        assert part.startswith("<<<UNTRUSTED 1d")
        assert part.endswith("<<<END UNTRUSTED 1d>>>")


def test_parts_concatenate_to_original_content(frame):
    content_lines = []
    for part in split_frame(frame, MAX_PART_BYTES):
        content_lines += part.split("\n")[3:-1]  # A part has one more header line than a frame.
    content = "\n".join(content_lines).replace("\n|+", "")
    assert content == "\n".join(frame.split("\n")[2:-1])
