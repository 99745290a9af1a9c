"""Finds a key or an envelope from a name or a prefix, and formats keys for display."""

import re
from collections.abc import Callable
from functools import cache, partial
from itertools import islice

from vera.directory.key_names import KeyNames
from vera.directory.state import StateDatabase
from vera.errors import InputError, Refused
from vera.log.store import Store
from vera.remedies import Remedy
from vera.text.escaping import quote_untrusted
from vera.trust.access_policy import AccessPolicy
from vera.trust.name_syntax import is_same_name
from vera.trust.shared_names import SharedNames
from vera.wire import keys
from vera.wire.envelope import Envelope
from vera.wire.tombstone import Tombstone
lazy from vera.transparency.proofs import ForkProof

_ID_PREFIX_PATTERN = re.compile(r"[0-9a-f]{4,64}")
_KEY_PREFIX_PATTERN = re.compile(r"[A-Za-z0-9_-]{3,42}")
# Two matches are enough to show that a prefix is ambiguous.
_MAX_PREFIX_MATCHES = 2


def parse_id_prefix(text: str, id_description: str) -> str:
    """Return `text` as a lowercase hex prefix.

    `id_description` qualifies the word "id" in the error message, as in "a proposal's".
    """
    prefix = text.strip().lower()
    if not _ID_PREFIX_PATTERN.fullmatch(prefix):
        raise InputError(
            f"{quote_untrusted(text)} is not {id_description} id",
            "give 4 or more of its hex digits",
        )
    return prefix


def _find_shared_name(key: str, policy: AccessPolicy, shared_names: SharedNames) -> str | None:
    if key not in shared_names.assigned_names:  # A retired key has its successor's name.
        key = policy.get_current_key(key)
    return shared_names.get_name(key)


class Lookup:
    def __init__(
        self,
        own_key: str,
        store: Store,
        state: StateDatabase,
        get_policy: Callable[[], AccessPolicy],
        get_shared_names: Callable[[], SharedNames],
        list_relay_keys: Callable[[], list[str]],
    ) -> None:
        self.names = KeyNames(state, get_policy)
        self._own_key = own_key
        self._store = store
        self._get_shared_names = get_shared_names
        self._list_relay_keys = list_relay_keys
        self._get_policy = get_policy

    def get_name(self, key: str) -> str | None:
        """Return the name that `key` has on this node, or else "you" or "relay" if one applies."""
        return self._find_name(
            self._get_policy(), self._get_shared_names, self._list_relay_keys, key
        )

    def create_name_cache(self, policy: AccessPolicy) -> Callable[[str], str | None]:
        """Return a memoized `get_name` for one listing, which reads the trust state only once."""
        get_shared_names = cache(self._get_shared_names)
        list_relay_keys = cache(self._list_relay_keys)
        return cache(partial(self._find_name, policy, get_shared_names, list_relay_keys))

    def get_assigned_name(self, key: str) -> str | None:
        """Return the local name of `key`, or else its shared name unless a local name hides it."""
        return self._find_assigned_name(key, self._get_policy(), self._get_shared_names)

    def get_shared_name(self, key: str) -> str | None:
        """Return the name that an admin signed for `key`, unless it conflicts with another's."""
        return _find_shared_name(key, self._get_policy(), self._get_shared_names())

    def find_similarly_named_keys(self, name: str) -> set[str]:
        """Return the current keys whose local names a reader could mistake for `name`."""
        similar_keys = self.names.find_similar_keys(name)
        return {self._get_policy().get_current_key(key) for key in similar_keys}

    def get_conflicting_name(self, key: str) -> str | None:
        """Return the name that an admin signed for `key`, if a conflict has made it unusable."""
        shared_names = self._get_shared_names()
        name = shared_names.assigned_names.get(key)
        if name is None:
            return None
        holder_keys = shared_names.find_keys(name)
        return name if key in holder_keys and len(holder_keys) > 1 else None

    def find_named_key(self, name: str) -> str | None:
        """Return the key that has the local or else the shared `name`, in any case.

        Raises `InputError` if a shared name could be taken for several keys.
        """
        if local_key := self.names.find_key(name):
            return local_key
        shared_names = self._get_shared_names()
        holder_keys = shared_names.find_keys(name)
        holder_names = [shared_names.assigned_names.get(key, "") for key in holder_keys]
        if not any(is_same_name(name, holder_name) for holder_name in holder_names):
            return None
        candidate_keys = sorted({*holder_keys, *self.find_similarly_named_keys(name)})
        if len(candidate_keys) > 1:
            message = f"the name {name} could mean {' or '.join(candidate_keys)}"
            raise InputError(message, Remedy.RESOLVE_NAME_CONFLICT, kind="name_conflict")
        return candidate_keys[0]

    def format_key(self, key: str) -> str:
        """Return the abbreviation of `key`, after its name if it has one."""
        name = self.get_name(key)
        abbreviation = keys.abbreviate_key(key)
        return f"{name} ({abbreviation})" if name else abbreviation

    def find_key(self, text: str, *, for_authority: bool) -> str:
        """Like `find_exact_key`, but return the successor of a retired key."""
        key = self.find_exact_key(text, for_authority=for_authority)
        return self._get_policy().get_current_key(key)

    def find_exact_key(self, text: str, *, for_authority: bool) -> str:
        """Return the key that `text` identifies: a full key, a name or a unique prefix.

        Set `for_authority` if the key will receive a privilege. A prefix then raises `InputError`,
        because anyone can generate a key with a chosen prefix.
        """
        text = text.strip()
        if text == "you":
            return self._own_key
        if keys.is_key(text):
            return text
        if named_key := self.find_named_key(text):
            return named_key

        matching_keys = self._find_keys_by_prefix(text)
        if len(matching_keys) > 1:
            raise InputError(f"several keys start with {text}", "give a longer prefix")
        if not matching_keys:
            raise InputError(
                f"{quote_untrusted(text)} is not a key or a name",
                Remedy.LIST_PEERS,
            )
        if for_authority:
            raise InputError(
                f"{text} is only a key prefix, and anyone can generate a key with that prefix",
                Remedy.GIVE_FULL_KEY,
            )
        return matching_keys.pop()

    def find_anchor_key(self, text: str) -> str:
        """Return the key to trust as a root or an operator. A shared name cannot select one."""
        text = text.strip()
        key = self.find_exact_key(text, for_authority=True)
        if text not in (key, "you") and self.names.find_key(text) is None:
            message = f"{text} is a shared name, which an admin can give to any key"
            raise InputError(message, Remedy.GIVE_FULL_KEY)
        return key

    def find_envelope(self, text: str) -> Envelope | None:
        """Return the stored envelope whose id starts with `text`. Raises if several do."""
        prefix = parse_id_prefix(text, "a message")
        entries = self._store.query_index(
            lambda index: list(islice(index.find_by_id(prefix), _MAX_PREFIX_MATCHES))
        )
        if len(entries) > 1:
            raise InputError(f"several ids start with {prefix}", "give a longer prefix")
        return self._store.read_envelope(entries[0]) if entries else None

    def find_tombstone(self, text: str) -> Tombstone | None:
        """Return the tombstone of the erased message whose id starts with `text`."""
        prefix = parse_id_prefix(text, "a message")
        entry = self._store.query_index(
            lambda index: next(index.find_by_id(prefix, erased=True), None)
        )
        item = self._store.read_item(entry) if entry else None
        return item if isinstance(item, Tombstone) else None

    def find_fork_proof(self, agent: str) -> ForkProof:
        key = self.find_exact_key(agent, for_authority=False)
        digest_pairs = self._store.query_index(lambda index: index.list_fork_digests(key))
        for first_digest, second_digest in digest_pairs:
            first = self.find_envelope(first_digest.hex())
            second = self.find_envelope(second_digest.hex())
            if first and second and first.has_valid_signature() and second.has_valid_signature():
                return ForkProof(first, second)
        raise Refused(f"this node holds no signed fork of {key}", kind="not_a_fork")

    def _find_name(
        self,
        policy: AccessPolicy,
        get_shared_names: Callable[[], SharedNames],
        list_relay_keys: Callable[[], list[str]],
        key: str,
    ) -> str | None:
        if name := self._find_assigned_name(key, policy, get_shared_names):
            return name
        if self._own_key in (key, policy.get_current_key(key)):
            return "you"
        return "relay" if key in list_relay_keys() else None

    def _find_assigned_name(
        self, key: str, policy: AccessPolicy, get_shared_names: Callable[[], SharedNames]
    ) -> str | None:
        if local_name := self.names.get_name(key, policy):
            return local_name
        shared_name = _find_shared_name(key, policy, get_shared_names())
        if shared_name is None:
            return None
        other_keys = self.find_similarly_named_keys(shared_name)
        if other_keys and other_keys != {policy.get_current_key(key)}:
            return None
        return shared_name

    def _find_keys_by_prefix(self, prefix: str) -> set[str]:
        if not _KEY_PREFIX_PATTERN.fullmatch(prefix):
            return set()
        sender_keys = self._store.query_index(
            lambda index: index.find_keys_by_prefix(prefix, _MAX_PREFIX_MATCHES)
        )
        policy_keys = [key for key in self._get_policy().levels if key.startswith(prefix)]
        return {*sender_keys, *policy_keys}
