"""Attestations that are published in the log. They omit the action, which may be private."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from vera.council.attestation import recount_attestation
from vera.council.decision import Decision
from vera.errors import Invalid
from vera.governance.repository import CouncilRepository
from vera.wire.canonical import Json
from vera.wire.envelope import Draft, Envelope
from vera.wire.multipart import build_part_drafts
from vera.wire.validators import (
    build_record_topic,
    compute_digest,
    has_exact_fields,
    is_digest,
    raise_ill_formed,
)

_ANNOUNCEMENT_FIELDS = {"council", "proposal", "document"}


@dataclass(frozen=True)
class Announcement:
    digest: str
    document: dict[str, Json]
    decision: Decision


def get_announcement_topic(council_id: str) -> str:
    return build_record_topic("attestation", council_id)


def build_announcement_drafts(document: dict[str, Json], decision: Decision) -> list[Draft]:
    public_document = document | {"action": None}
    proposal = decision.proposal
    body = {
        "council": proposal.council,
        "proposal": proposal.digest,
        "document": compute_digest(public_document),
    }
    announcement_draft = Draft("announce", get_announcement_topic(proposal.council), body)
    return [*build_part_drafts(public_document), announcement_draft]


def verify_announcement(envelope: Envelope, repository: CouncilRepository) -> Announcement:
    """Read the announced attestation from the log and recount it, or raise `Invalid`."""
    body = envelope.fields["body"]
    if not has_exact_fields(body, _ANNOUNCEMENT_FIELDS) or not all(map(is_digest, body.values())):
        raise_ill_formed("the announcement")
    document = repository.read_document(body["document"], envelope.sender)
    if not isinstance(document, dict):
        raise Invalid(
            "malformed", f"the announced attestation {body['document']} is not in the log"
        )
    for proposal in repository.find_proposals(body["proposal"]):
        if not proposal.sealed:
            action = repository.read_document(proposal.action, proposal.proposer)
            document = document | {"action": action}
    decision = recount_attestation(document, body["council"])
    if decision.proposal.digest != body["proposal"]:
        raise_ill_formed("the announcement")
    return Announcement(body["document"], document, decision)


def filter_valid_announcements(
    envelopes: Iterable[Envelope],
    council_id: str,
    repository: CouncilRepository,
    proposal_digest: str | None,
) -> Iterator[Announcement]:
    """Yield the valid announcements of `council_id`; with `proposal_digest`, of that proposal."""
    for envelope in envelopes:
        # A substring test is much cheaper than a recount.
        if proposal_digest is not None and proposal_digest.encode() not in envelope.line:
            continue
        try:
            announcement = verify_announcement(envelope, repository)
        except Invalid:
            continue
        proposal = announcement.decision.proposal
        if proposal.council == council_id and proposal_digest in (None, proposal.digest):
            yield announcement
