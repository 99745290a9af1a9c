import pytest

from vera import limits
from vera.log.line_reader import LineReader


@pytest.mark.parametrize("chunk_size", [1, 3, 64, 10**6])
def test_lines_are_independent_of_chunk_size(chunk_size, monkeypatch):
    monkeypatch.setattr(limits, "MAX_WIRE_BYTES", 10)
    monkeypatch.setattr(limits, "MAX_BATCH_LINES", 2)
    content = b"a\n\n" + b"x" * 30 + b"\nbb\nccc\ndddd\n" + b"y" * 20
    offsets = range(0, len(content), chunk_size)
    reader = LineReader(content[offset : offset + chunk_size] for offset in offsets)

    lines = []
    lengths = []
    for batch in reader:
        lines += batch
        lengths += reader.lengths
    assert lines == [b"a", b"", b"x" * 11, b"bb", b"ccc", b"dddd"]
    assert lengths == [1, 0, 30, 2, 3, 4]
    assert reader.tail_length == 20
