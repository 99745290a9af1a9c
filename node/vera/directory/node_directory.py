"""A node's directory: opens and closes its identity, log, state and trust files."""

import os
from collections.abc import Callable
from functools import partial
from itertools import chain
from pathlib import Path

lazy import platformdirs

from vera.directory.blobs import BlobFiles
from vera.directory.identity import Identity, PassphraseProvider, decline_passphrase
from vera.directory.known_relays import list_known_relay_keys
from vera.directory.lookup import Lookup
from vera.directory.quarantine import Quarantine
from vera.directory.state import StateDatabase
from vera.directory.trust_cache import TrustCache
from vera.directory.trust_files import TrustFiles
from vera.errors import InputError
from vera.log.store import Store
from vera.system.clock import get_time_ms
from vera.trust.access_policy import AccessPolicy
from vera.trust.levels import Level
from vera.trust.shared_names import SharedNames
from vera.wire import keys
from vera.wire.envelope import Envelope


def resolve_directory(directory: str | os.PathLike[str] | None) -> Path:
    """Return the absolute path of `directory`, or else of `VERA_DIR` or the user data directory."""
    if directory is None:
        directory = os.environ.get("VERA_DIR") or None
    if directory is None:
        directory = platformdirs.user_data_dir("vera", appauthor=False)
    if not os.fspath(directory):
        raise InputError("the `directory` path is empty", "check the variable that should hold it")
    path = Path(os.path.expanduser(directory)).absolute()
    if path.exists() and not path.is_dir():
        raise InputError(f"{path} is not a directory")
    return path


class NodeDirectory:
    def __init__(
        self, directory: Path, passphrase: PassphraseProvider = decline_passphrase
    ) -> None:
        self.path = directory
        self.identity = Identity(directory, passphrase)
        self.key = self.identity.key
        self.store = Store(directory, self.key, self.identity.retired_keys)
        self.store.check_owner = self.identity.check_unchanged
        self.state = StateDatabase(directory)
        self.trust_files = TrustFiles(directory)
        self.trust_cache = TrustCache(
            self.trust_files,
            self.key,
            self.store,
            directory,
            partial(list_known_relay_keys, self.state),
            self.store.thread_lock,
        )
        self.lookup = Lookup(
            self.key,
            self.store,
            self.state,
            self.get_policy,
            self.get_shared_names,
            partial(list_known_relay_keys, self.state),
        )
        self.quarantine = Quarantine(directory)
        # Removes a message at a position from the files of a higher layer, so `MessageService`
        # sets this. It returns whether the state may have deleted rows with the message's content.
        self.purge_message: Callable[[Envelope, int], bool] = lambda envelope, position: False
        self.blobs = BlobFiles(directory)

    def close(self) -> None:
        self.store.close()
        self.state.close()

    @property
    def signer(self) -> keys.Signer:
        return self.identity.signer

    def has_local_relay(self) -> bool:
        """Return whether this directory contains a relay, which reads this node's trust files."""
        return (self.path / "relay").is_dir()

    def get_policy(self) -> AccessPolicy:
        policy = self.trust_cache.get_policy(get_time_ms())
        self.trust_cache.save_cache()
        return policy

    def get_shared_names(self) -> SharedNames:
        shared_names = self.trust_cache.get_names(get_time_ms())
        self.trust_cache.save_cache()
        return shared_names

    def list_invited_keys(self) -> set[str]:
        """Return each key that has redeemed an admin's invite, even if it has lost its level."""
        trust = self.get_policy().trust
        ledger = self.trust_cache.get_ledger()
        invited_keys: set[str] = set()
        for invite in chain.from_iterable(ledger.invites.values()):
            if trust.get_level(invite.issuer) is Level.ADMIN:
                invited_keys |= ledger.get_redeemers(invite)
        return invited_keys

    def trust_root(self, key_or_name: str) -> str:
        """Add a root of trust, and return its key."""
        key = self.lookup.find_anchor_key(key_or_name)
        self.trust_files.add_trust_anchor("roots", key)
        return key
