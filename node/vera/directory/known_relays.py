"""The `former_relays` table: the keys of the relays that a node has left or that changed their key.

The key records that such a relay checked keep their precedence. Otherwise a retired key could win
a conflict by being the first to reach a new relay.
"""

from vera.directory.state import StateDatabase


def list_known_relay_keys(state: StateDatabase) -> list[str]:
    query = """SELECT key FROM relays WHERE key IS NOT NULL
        UNION SELECT key FROM former_relays ORDER BY key"""
    return [key for (key,) in state.fetch_rows(query)]


def add_former_relay_key(state: StateDatabase, key: str | None) -> None:
    if key is not None:
        with state.begin_transaction() as database:
            database.execute("INSERT OR IGNORE INTO former_relays VALUES (?)", (key,))
