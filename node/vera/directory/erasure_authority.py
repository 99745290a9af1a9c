"""Decides whether the signer of an erasure record was entitled to it. See `spec/erasure.md`.

Authority counts if the signer had it at the record's position in the log or at any time since. An
erasure therefore survives its signer's demotion, and a demoted key erases nothing new.
"""

import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from vera.directory.paths import has_identity
from vera.directory.trust_cache import NO_CACHE_DIRECTORY, TrustCache
from vera.directory.trust_files import TrustFiles
from vera.log.erasure_plan import RecordReader
from vera.log.index import Extent
from vera.system.clock import get_time_ms
from vera.trust import permits
from vera.trust.access_policy import AccessPolicy
from vera.trust.erasure import Authority, Erasure, get_authority
from vera.trust.key_records import KEY_TOPIC
from vera.trust.levels import Level
from vera.wire.envelope import Envelope
lazy from vera.log.tombstone_check import AuthorityFactory


class _LogPrefix:
    """A `RecordSource` with the records before `end`, which the caller may only increase."""

    def __init__(self, read_records: RecordReader, end: int) -> None:
        self._read_records = read_records
        self.end = end

    @property
    def extent(self) -> Extent:
        return Extent("prefix", self.end, 0, 0)

    def has_prefix(self, content_id: str, line_count: int, end_offset: int) -> bool:
        return True

    def read_topic_records(self, topics: Sequence[str], start: int) -> Iterator[Envelope]:
        for position, envelope in self._read_records(topics):
            if start <= position < self.end:
                yield envelope


class ErasureAuthority:
    def __init__(
        self,
        trust_cache: TrustCache,
        read_records: RecordReader,
        *,
        roots: frozenset[str] | None = None,
        use_allowlist: bool = True,
    ) -> None:
        """With `roots`, only those keys and the log of `read_records` decide who is an admin."""
        if roots is not None:
            trust_cache = trust_cache.create_view(_LogPrefix(read_records, sys.maxsize), roots)
        self._trust_cache = trust_cache
        self._read_records = read_records
        self._use_allowlist = use_allowlist

    def get_current_authority(self, eraser: str, author: str) -> Authority:
        return self._evaluate_policy(self._trust_cache.get_policy(get_time_ms()), eraser, author)

    def find_authority(
        self, erasure: Erasure, sufficient: Authority = Authority.MEMBER
    ) -> Authority:
        """Return the strongest authority that the signer has had, or the first `sufficient` one."""
        author = erasure.target.sender
        authority = self.get_current_authority(erasure.eraser, author)
        if authority >= sufficient or not self._may_have_lost_authority(erasure):
            return authority
        for policy in self._list_past_policies(erasure):
            authority = max(authority, self._evaluate_policy(policy, erasure.eraser, author))
            if authority >= sufficient:
                break
        return authority

    def _evaluate_policy(self, policy: AccessPolicy, eraser: str, author: str) -> Authority:
        if not self._use_allowlist:
            policy = AccessPolicy(policy.trust, {}, policy.successions)
        return get_authority(policy, eraser, author)

    def _may_have_lost_authority(self, erasure: Erasure) -> bool:
        """A cheap test, so that an ordinary member's void record does not replay the permits."""
        policy = self._trust_cache.get_policy(get_time_ms())
        party = policy.get_current_key(erasure.eraser)
        if policy.is_retired(erasure.eraser):
            return True
        if party == policy.get_current_key(erasure.target.sender):
            return True
        return any(
            isinstance(record, permits.Permit)
            and record.level == Level.ADMIN
            and policy.get_current_key(record.subject) == party
            for record in self._trust_cache.get_ledger()
        )

    def _list_past_policies(self, erasure: Erasure) -> Iterator[AccessPolicy]:
        """Yield the policy at the record, then after each later record that names its signer."""
        prefix = _LogPrefix(self._read_records, erasure.position)
        # A newcomer pins a root's current key, which the prefix may not link to its earlier keys.
        policy = self._trust_cache.get_policy(get_time_ms())
        pinned_roots = self._trust_cache.get_pinned_roots()
        first_keys = frozenset(policy.list_party_keys(root)[0] for root in pinned_roots)
        trust = self._trust_cache.create_view(prefix, first_keys)
        yield trust.get_policy(erasure.envelope.ts)
        for position, envelope in self._read_records((*permits.TOPICS, KEY_TOPIC)):
            if position > erasure.position and erasure.eraser.encode() in envelope.line:
                prefix.end = position + 1
                yield trust.get_policy(erasure.envelope.ts)


def create_authority_factory(log_directory: Path) -> AuthorityFactory:
    """Return a factory with the trust of the node that owns `log_directory`. No file is changed."""
    node_path = log_directory.absolute()
    if node_path.name.startswith("replica-") and node_path.parent.name == "relay":
        node_path = node_path.parent
    if node_path.name == "relay" and has_identity(node_path.parent):
        node_path = node_path.parent
    return partial(create_offline_authority, node_path)


def create_offline_authority(
    node_path: Path, read_records: RecordReader, roots: frozenset[str] | None = None
) -> ErasureAuthority:
    """Return an authority for a log that is not open, with the trust files in `node_path`."""
    own_key = ""
    # A node without roots is its own root. `Identity` would create files.
    with suppress(OSError, ValueError, LookupError, TypeError):
        own_key = str(json.loads((node_path / "identity.json").read_bytes())["agentId"])
    complete_log = _LogPrefix(read_records, sys.maxsize)
    trust_cache = TrustCache(TrustFiles(node_path), own_key, complete_log, NO_CACHE_DIRECTORY, list)
    return ErasureAuthority(trust_cache, read_records, roots=roots)
