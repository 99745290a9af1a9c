"""Hashes or writes a stream on another thread, while the caller reads its next chunk."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from hashlib import sha256
from typing import Self


class BackgroundConsumer:
    """Calls `consume_chunk` in order. Its error is raised by the next call, or on exit."""

    def __init__(self, consume_chunk: Callable[[bytes], None]) -> None:
        self.byte_count = 0
        self._consume_chunk = consume_chunk
        self._executor = ThreadPoolExecutor(1, "vera-stream")
        self._pending_call: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self._executor.shutdown()
        if error_type is None:
            self._wait_for_call()

    def add_chunk(self, chunk: bytes) -> bytes:
        """Start consuming `chunk`, and return it. At most one chunk is pending."""
        self._wait_for_call()
        self._pending_call = self._executor.submit(self._consume_chunk, chunk)
        self.byte_count += len(chunk)
        return chunk

    def _wait_for_call(self) -> None:
        if self._pending_call is not None:
            self._pending_call.result()


class BackgroundHasher(BackgroundConsumer):
    def __init__(self) -> None:
        self._hasher = sha256()
        super().__init__(self._hasher.update)

    def get_digest(self) -> str:
        self._wait_for_call()
        return self._hasher.hexdigest()
