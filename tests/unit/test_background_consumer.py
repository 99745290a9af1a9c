"""Consuming the chunks of a stream on another thread."""

import pytest

from vera.system.hashing import BackgroundConsumer


def test_every_chunk_is_consumed_in_order_before_exit():
    consumed_chunks = []
    with BackgroundConsumer(consumed_chunks.append) as consumer:
        for chunk in (b"a", b"b", b"c"):
            consumer.add_chunk(chunk)
    assert consumed_chunks == [b"a", b"b", b"c"]


@pytest.mark.parametrize("chunks", [[b"invalid", b"1"], [b"1", b"invalid"]])
def test_error_for_any_chunk_is_raised(chunks):
    with pytest.raises(ValueError, match="invalid"), BackgroundConsumer(int) as consumer:
        list(map(consumer.add_chunk, chunks))
