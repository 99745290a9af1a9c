"""References to attestations.

An attestation contains peers' titles and reasons outside any frame, so a model receives a reference
to it and never the document.
"""

from vera import Decision, Node
from vera.governance.announcements import Announcement
from vera.system import files
from vera.wire.canonical import Json, encode_indented
from vera.wire.validators import is_digest

REFERENCE_KIND = "vera/attestation-reference"


def create_reference(node: Node, decision: Decision) -> dict[str, Json] | None:
    """Save an attestation of `decision` to a file, and return a reference to it.

    Announce an attestation if the log has no current one. Return None if the log has none and the
    charter does not let this node seal one.
    """
    proposal = decision.proposal
    announcement = _find_current_announcement(node, decision)
    if announcement is None and node.attestations.can_seal(decision):
        node.attest(proposal.digest)
        announcement = _find_current_announcement(node, decision)
    if announcement is None:
        return None
    directory = node.directory / "attestations"
    files.make_directory(directory)
    path = directory / f"{announcement.digest[:16]}.json"
    files.replace_file(path, encode_indented(node.attestations.export_announcement(announcement)))
    return {
        "kind": REFERENCE_KIND,
        "council": proposal.council,
        "proposal": proposal.digest,
        "digest": announcement.digest,
        "file": str(path),
    }


def resolve_reference(node: Node, reference: Json) -> dict[str, Json] | None:
    """Sync, and return the attestation that `reference` identifies, or None if the log lacks it."""
    proposal_digest = reference.get("proposal")
    node.sync_if_joined(push=False)
    if not is_digest(proposal_digest):
        return None
    if not node.councils.repository.find_proposals(proposal_digest):
        return None
    for announcement in node.attestations.list_announcements(reference["council"], proposal_digest):
        if announcement.digest == reference.get("digest"):
            can_read_action = node.councils.action(announcement.decision) is not None
            return node.attestations.export_announcement(announcement, disclose=can_read_action)
    return None


def _find_current_announcement(node: Node, decision: Decision) -> Announcement | None:
    """Return the newest announcement that includes every decisive ballot of `decision`."""
    proposal = decision.proposal
    required_lines = _get_decisive_lines(decision)
    for announcement in node.attestations.list_announcements(proposal.council, proposal.digest):
        if required_lines <= _get_decisive_lines(announcement.decision):
            return announcement
    return None


def _get_decisive_lines(decision: Decision) -> set[bytes]:
    return {ballot.line for ballot in decision.count.decisive_ballots}
