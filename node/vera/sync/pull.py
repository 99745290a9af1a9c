"""Pulls a relay's pages, for a node or a mirror, and stops at a tombstone that has no record."""

from collections.abc import Callable, Sequence

from vera.sync.client.protocol import Page, RelayClient
from vera.sync.relay_registry import Relay, RelayRegistry
from vera.wire.tombstone import Tombstone


def pull_pages(
    client: RelayClient,
    registry: RelayRegistry,
    relay: Relay,
    store_page: Callable[[Page], Sequence[Tombstone]],
    find_unconfirmed: Callable[[list[Tombstone]], list[Tombstone]],
    wait_seconds: int = 0,
) -> None:
    """Pass each new page to `store_page`, which returns its tombstones.

    A record follows its tombstone in the log, so the cursor does not pass a tombstone until
    `find_unconfirmed` has accepted it. Raises `Misconduct` if it does not.
    """
    cursor = registry.get_cursor(relay)
    tombstones: list[Tombstone] = []
    suspects: list[Tombstone] = []
    while True:
        for page in client.fetch_pages(cursor, wait_seconds):
            tombstones += store_page(page)
            cursor = page.cursor
            if (page.lines or page.out_of_reach) and not tombstones:
                registry.save_cursor(relay, cursor, page.out_of_reach)
        if not tombstones:
            return
        tombstones = find_unconfirmed(tombstones)
        if not tombstones:
            registry.save_cursor(relay, cursor, page.out_of_reach)
            return
        if tombstones[0] in suspects:
            break
        # A line may have been erased during this pull, with a record that follows its last page.
        suspects = list(tombstones)
        wait_seconds = 0
    tombstone = tombstones[0]
    alarm = registry.evidence.record_alarm(
        "unauthorized_tombstone",
        relay.url,
        f"hides message {tombstone.id} without an erasure record by an admin, "
        "or by a member who is its author",
        {"tombstone": tombstone.line.decode().rstrip()},
    )
    alarm.hint = "ask its operator to restore the line, or an admin to erase that id"
    raise alarm
