"""The interface that the clients of native and legacy relays share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from vera.sync.client.connection import Connection
from vera.wire.envelope import Envelope


@dataclass(frozen=True)
class Page:
    lines: list[bytes]  # The envelopes' signatures are not verified yet.
    cursor: str | None  # Where the next pull starts.
    fetched_count: int  # Lines fetched so far in this pull, including this page.
    total_count: int  # Lines expected in this pull.
    out_of_reach: str | None = None  # Describes the history that the relay does not serve.
    position: int | None = None  # The position of the first line; None for a legacy relay.


@dataclass(frozen=True)
class PublishResult:
    """A relay's response to one uploaded envelope."""

    reason: str | None  # None if the relay accepted the envelope.
    detail: str = ""  # Already quoted, so it is safe to print.
    is_permanent: bool = False  # The relay would refuse the envelope on every retry.
    position: int | None = None  # The position that the relay claims for the envelope.

    @property
    def is_acknowledged(self) -> bool:
        return self.reason in (None, "duplicate")


class RelayClient(ABC):
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.url = connection.url

    @abstractmethod
    def fetch_pages(self, cursor: str | None, wait_seconds: int = 0) -> Iterator[Page]:
        """Yield the lines after `cursor` that the relay has at the time of the first response.

        If there are none, the relay may delay that response by up to `wait_seconds`.
        """

    def may_have_chain(self, key: str, first_seq: int) -> bool:
        """Return whether a pull might yield an envelope of `key` with `first_seq` or higher."""
        return True

    @abstractmethod
    def publish_envelopes(self, envelopes: Sequence[Envelope]) -> Iterator[PublishResult]:
        """Upload `envelopes` and yield one result for each, in order."""
