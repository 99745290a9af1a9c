"""Parses untrusted lines into envelopes, and authenticates them."""

from collections.abc import Iterable, Sequence
from operator import attrgetter

from vera.errors import Invalid
from vera.log.signature_pool import find_bad_signatures
from vera.wire.envelope import Envelope, build_signature_error, parse_envelope

ParseResult = Envelope | Invalid


def parse_lines(lines: Iterable[bytes]) -> list[ParseResult]:
    """Return the envelope or the error of each line. Signatures are not verified."""
    results: list[ParseResult] = []
    for line in lines:
        try:
            results.append(parse_envelope(line))
        except Invalid as error:
            # A copy has no traceback, which would keep the parser's stack frames in memory.
            results.append(type(error)(error.kind, error.message))
    return results


def authenticate_lines(lines: Iterable[bytes]) -> list[ParseResult]:
    """Return the authentic envelope or the error of each line."""
    results = parse_lines(lines)
    forged_envelopes = find_forged_envelopes(
        [result for result in results if isinstance(result, Envelope)]
    )
    if not forged_envelopes:
        return results
    return [build_signature_error() if result in forged_envelopes else result for result in results]


def find_forged_envelopes(envelopes: Sequence[Envelope]) -> set[Envelope]:
    """Return the `envelopes` that neither a signature nor a successor authenticates.

    An authentic envelope vouches for its predecessor, because its `prev` is that envelope's hash.
    A contiguous part of a chain therefore needs only one signature verification. A record always
    needs its own valid signature.
    """
    # Keyed by the sender, seq and link that the predecessor must have.
    successors_by_link: dict[tuple[str, int, str], Envelope] = {}
    successors_by_envelope: dict[Envelope, Envelope] = {}
    envelopes_to_verify = []
    for envelope in sorted(envelopes, key=attrgetter("seq"), reverse=True):
        successor = successors_by_link.get((envelope.sender, envelope.seq, envelope.link))
        if successor is None or envelope.is_record:
            envelopes_to_verify.append(envelope)
        else:
            successors_by_envelope[envelope] = successor
        if envelope.prev is not None:
            successors_by_link[envelope.sender, envelope.seq - 1, envelope.prev] = envelope

    forged_envelopes = find_bad_signatures(envelopes_to_verify)
    if forged_envelopes:
        # The order is by descending seq, so each successor is classified before its predecessor.
        for envelope, successor in successors_by_envelope.items():
            if successor in forged_envelopes and not envelope.has_valid_signature():
                forged_envelopes.add(envelope)
    return forged_envelopes
