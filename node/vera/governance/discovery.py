"""Finds the councils of a recovered key in the log. See `spec/council.md`, Replacing a seat."""

from collections import defaultdict
from collections.abc import Set
from enum import Enum, auto

from vera.directory.node_directory import NodeDirectory
from vera.governance.repository import Council, CouncilRepository
from vera.log.store import Store
from vera.trust.levels import Level
from vera.wire.multipart import get_document_topic
from vera.wire.validators import is_digest

# The canonical encoding sorts an object's members, so every first charter starts with this.
_FIRST_CHARTER_PREFIX = '{"epoch":0,"kind":"vera/charter",'


class Provenance(Enum):
    TRUSTED = auto()  # pinned; or from this party or an admin; or this party participated
    UNCONFIRMED = auto()  # from another member, who needs no consent to list a key


def find_recoverable_councils(
    node_directory: NodeDirectory,
    repository: CouncilRepository,
    own_keys: Set[str],
    recovery_key: str,
) -> list[tuple[Council, Provenance]]:
    """Return the trusted councils, and those in which some charter records `recovery_key`.

    Anyone can copy a recovery key into a charter, so a non-member's council is omitted.
    """
    store, policy = node_directory.store, node_directory.get_policy()
    trusted_ids = node_directory.trust_files.anchors.read().councils
    results = []
    for council_id, creators in sorted(_find_creators(store).items()):
        council = repository.find_council(council_id)
        if council is None:
            continue
        if council_id in trusted_ids:
            results.append((council, Provenance.TRUSTED))
            continue
        if not any(charter.find_recovered_seat(recovery_key) for charter in council.charters):
            continue
        current_keys = [policy.get_current_key(key) for key in creators]
        if (
            not own_keys.isdisjoint(creators)
            or any(policy.get_level(key) is Level.ADMIN for key in current_keys)
            or _has_participated(store, repository, council, own_keys)
        ):
            results.append((council, Provenance.TRUSTED))
        elif any(map(policy.can_post, current_keys)):
            results.append((council, Provenance.UNCONFIRMED))
    return results


def _find_creators(store: Store) -> dict[str, set[str]]:
    """Return, by council id, the keys that have published the start of its first charter."""
    creators = defaultdict(set)
    topic_prefix = get_document_topic("")
    for position in store.query_index(
        lambda index: index.records.list_record_positions(topic_prefix)
    ):
        envelope = store.read_at_position(position)
        if envelope is None or b"vera/charter" not in envelope.line:
            continue
        match envelope.fields["body"]:
            case {"digest": digest, "part": 0, "text": str(text)} if is_digest(digest):
                if text.startswith(_FIRST_CHARTER_PREFIX):
                    creators[digest].add(envelope.sender)
    return creators


def _has_participated(
    store: Store, repository: CouncilRepository, council: Council, own_keys: Set[str]
) -> bool:
    """Return whether one of `own_keys` has proposed or voted, which vera does only if trusted."""
    if next(store.read_newest_records(council.proposal_topics, own_keys), None):
        return True
    return any(
        ballot.signer in own_keys
        for decision in repository.list_decisions(council, None)
        for ballot in repository.count_ballots(decision.charter, decision.proposal).count.ballots
    )
