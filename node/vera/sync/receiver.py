"""Verifies lines from a relay or a file, stores the valid ones and quarantines the rest."""

from collections import Counter

from vera.directory.node_directory import NodeDirectory
from vera.errors import Invalid
from vera.log.ingest import ParseResult, authenticate_lines
from vera.log.staging import Outcome
from vera.sync.chain_writer import ChainWriter
from vera.sync.results import ReceiveCounts
from vera.system.clock import get_time_ms
from vera.wire.envelope import Envelope
from vera.wire.tombstone import Tombstone, parse_tombstone
lazy from vera.sync.erasures import apply_erasures


def receive_lines(
    node_directory: NodeDirectory, lines: list[bytes], source: str
) -> tuple[ReceiveCounts, list[ParseResult | Tombstone]]:
    """Return the counts, and the envelope, the tombstone or the error for each of `lines`.

    `source` is recorded in the quarantine with each rejected line. A tombstone is neither stored
    nor counted: only an erasure record changes the log.
    """
    if not lines:
        return ReceiveCounts(), []
    parse_results: list[ParseResult | Tombstone] = []
    envelopes = []
    rejects = []
    for line, result in zip(lines, authenticate_lines(lines), strict=True):
        if not isinstance(result, Invalid):
            envelopes.append(result)
        elif tombstone := parse_tombstone(line):
            parse_results.append(tombstone)
            continue
        else:
            rejects.append((line, result))
        parse_results.append(result)
    with node_directory.store.lock_for_writing():
        _register_own_envelopes(node_directory, envelopes)
        outcomes = node_directory.store.append_envelopes(envelopes)
        if rejects:
            node_directory.quarantine.add_rejects(rejects, source, get_time_ms())
    if node_directory.store.has_open_erasures(include_deferred=False):
        apply_erasures(node_directory, retry_deferred=False)
    accepted_count = outcomes.count(Outcome.ACCEPTED)
    duplicate_count = len(envelopes) - accepted_count
    reasons = Counter(error.kind for _, error in rejects)
    return ReceiveCounts(accepted_count, duplicate_count, reasons), parse_results


def _register_own_envelopes(node_directory: NodeDirectory, envelopes: list[Envelope]) -> None:
    """Register with `ChainWriter` the node's own `envelopes` that are not in the log yet."""
    own_envelopes = [envelope for envelope in envelopes if envelope.sender == node_directory.key]
    new_envelopes = node_directory.store.query_index(
        lambda index: [item for item in own_envelopes if not index.has_digest(item.digest)]
    )
    if new_envelopes:
        ChainWriter(node_directory).register_own_envelopes(new_envelopes)
