"""The tools for proposals, votes and attestations."""

import re
from collections.abc import Collection, Sequence
from typing import Literal

from vera import InputError, Misconduct, Node, Posted, Refused, limits, meok
from vera.council.attestation import ANY_ACTION, VerificationPolicy
from vera.governance import sov3
from vera.governance.service import is_key_exposed
from vera.system.clock import get_time_ms
from vera.text.escaping import quote_untrusted
from vera.text.formatting import format_timestamp
from vera.wire.canonical import Json
from vera.wire.strict_json import validate_json
from vera.wire.url import normalize_relay_url
from vera.wire.validators import is_digest
from vera_tools.mcp.arguments import (
    JsonArgument,
    ListArgument,
    Seconds,
    parse_json_argument,
    parse_list_argument,
)
from vera_tools.mcp.attestation_references import (
    REFERENCE_KIND,
    create_reference,
    resolve_reference,
)
from vera_tools.mcp.declarations import declare_tool
from vera_tools.mcp.results import (
    AttestationVerificationResult,
    ProposalListResult,
    ProposalResult,
    VoteCollectionResult,
    format_error,
    truncate_to_fit,
)

_MAX_SOV3_VOTES = 50
# Values that match these patterns cannot carry instructions, so they need no frame.
_SOV3_TIMESTAMP_PATTERN = re.compile(r"[0-9TZ:+. -]{0,40}")
_PROPOSAL_ID_PATTERN = re.compile(r"[A-Za-z0-9_.:-]{0,64}")


class CouncilTools:
    def __init__(
        self,
        node: Node,
        voting_council_ids: Collection[str],
        sov3_urls: Sequence[str],
        issuer_keys: Sequence[str],
    ) -> None:
        self._node = node
        self._voting_council_ids = voting_council_ids
        self._sov3_urls = sov3_urls
        self._issuer = sov3.load_configured_issuer() or node.identity.signer
        self._trusted_issuer_keys = [self._issuer.key, *issuer_keys]

    @declare_tool(
        "propose",
        arguments=["title", "action", "council", "rule", "private"],
        description="Ask a council to approve one exact JSON `action`, encrypted to its members "
        "unless `private` is false. The title is public.",
    )
    def propose_action(
        self,
        title: str,
        action: JsonArgument = None,
        council: str | None = None,
        rule: str | None = None,
        is_private: bool = True,
    ) -> ProposalResult:
        action_value = parse_json_argument(action, "action")
        should_encrypt = is_private and action_value is not None
        posted = self._node.propose(
            title, action_value, council=council, rule=rule, private=should_encrypt
        )
        return self._build_proposal_result(posted.digest, posted)

    @declare_tool(
        "proposals",
        arguments=["wait", "exclude"],
        description="Ids of proposals that need your vote, less `exclude`. Waits up to `wait` "
        "seconds (at most 50) for one.",
        read_only=True,
    )
    def list_proposals(
        self, timeout_seconds: Seconds = 0, excluded_ids: ListArgument | None = None
    ) -> ProposalListResult:
        decisions = self._node.proposals(
            wait=min(timeout_seconds, limits.MAX_MCP_WAIT_SECONDS),
            exclude=parse_list_argument(excluded_ids, "exclude") if excluded_ids else (),
        )
        return {"proposals": truncate_to_fit(decision.proposal.digest for decision in decisions)}

    @declare_tool(
        "vote",
        arguments=["proposal", "vote", "reason"],
        description="Sign a ballot, in a council where your operator lets you. "
        "`read` the proposal first.",
    )
    def cast_vote(
        self, proposal_id: str, vote: Literal["yes", "no", "abstain"], reason: str | None = None
    ) -> ProposalResult:
        sync_report = self._node.sync_if_joined(push=False)
        decision = self._node.councils.get_decision(proposal_id, sync_report)
        proposal = decision.proposal
        if proposal.council not in self._voting_council_ids:
            raise Refused(
                f"you may not vote in council {proposal.council}",
                "only your operator can change that, with `vera mcp --vote COUNCIL`",
                kind="vote_not_enabled",
            )
        if decision.charter.has_human_seat(self._node.key) and is_key_exposed(self._node.identity):
            raise Refused(
                f"key {self._node.key} is a council member in the domain `human`",
                "tell your operator to lock this key, and to give you a key of your own",
                kind="key_unlocked",
            )
        posted = self._node.councils.cast_vote(proposal.digest, vote, reason)
        return self._build_proposal_result(proposal.digest, posted)

    @declare_tool(
        "collect_votes",
        arguments=["proposal_id", "sov3_url"],
        description="Count a proposal's ballots, and attest it if passed. "
        "With `sov3_url`, count that server's unsigned votes instead.",
    )
    def collect_votes(self, proposal_id: str, sov3_url: str | None = None) -> VoteCollectionResult:
        if sov3_url is not None:
            return self._collect_sov3_votes(sov3_url, proposal_id)
        decision = self._node.tally(proposal_id)
        now = get_time_ms()
        denial_reason = decision.get_denial_reason(now)
        votes = truncate_to_fit(
            {"voter": ballot.voter, "vote": ballot.vote, "ts": format_timestamp(ballot.ts)}
            for ballot in decision.count.effective_ballots.values()
        )
        return {
            "proposal_id": decision.proposal.digest,
            "votes": votes,
            "bft_passed": denial_reason is None,
            "attestation": None if denial_reason else create_reference(self._node, decision),
            "reason": denial_reason or "approved",
            "state": decision.get_state(now),
        }

    @declare_tool(
        "verify_attestation",
        arguments=["attestation", "rule", "action"],
        description="Recount an attestation of a trusted council. `valid` means approved and "
        "fresh. Give the `rule` and `action` that you require.",
        read_only=True,
    )
    def verify_attestation(
        self, attestation: JsonArgument, rule: str | None = None, action: JsonArgument = None
    ) -> AttestationVerificationResult:
        document = parse_json_argument(attestation, "attestation")
        if meok.is_meok(document):
            if rule is not None or action is not None:
                raise InputError("`rule` and `action` cannot be required of a MEOK attestation")
            return _build_meok_result(
                meok.verify_meok(document, self._trusted_issuer_keys, get_time_ms())
            )

        council_id = document.get("council") if isinstance(document, dict) else None
        if council_id not in self._node.councils.list_trusted_ids():
            return _build_invalid_result("wrong_council" if is_digest(council_id) else "malformed")
        if document.get("kind") == REFERENCE_KIND:
            document = resolve_reference(self._node, document)
            if document is None:
                return _build_invalid_result("unknown_attestation")
        expected_action: Json = ANY_ACTION
        if action is not None:
            expected_action = validate_json(parse_json_argument(action, "action"), "action")
        return self._verify_document(
            document, VerificationPolicy(council_id, rule, expected_action)
        )

    def _verify_document(
        self, document: Json, policy: VerificationPolicy
    ) -> AttestationVerificationResult:
        try:
            document = validate_json(document, "attestation")
        except InputError:
            return _build_invalid_result("malformed")
        verification = self._node.attestations.verify_document(document, policy)
        if verification.decision is None:
            return _build_invalid_result(verification.reason)
        return {
            "valid": bool(verification),
            "proposal_id": verification.decision.proposal.digest,
            "bft_passed": verification.approved,
            "voter_count": verification.decision.count.tally.approvals,
            "expired": verification.expired,
            "signed_by": document["sealer"],
            "reason": verification.reason,
        }

    def _build_proposal_result(self, proposal_digest: str, posted: Posted) -> ProposalResult:
        result: ProposalResult = {
            "proposal": proposal_digest,
            "published": posted.published,
            "state": self._node.councils.get_decision(proposal_digest).get_state(get_time_ms()),
        }
        if posted.sync.error:
            result["problem"] = f"It is stored and will be sent. {format_error(posted.sync.error)}"
        return result

    def _collect_sov3_votes(self, url: str, proposal_id: str) -> VoteCollectionResult:
        if normalize_relay_url(url) not in self._sov3_urls:
            raise Refused(
                f"`sov3_url` {quote_untrusted(url)} is not configured",
                "only your operator can add it, with `vera mcp --sov3-url URL`",
                kind="url_not_configured",
            )
        collection = sov3.collect_votes(url, proposal_id, self._issuer)
        votes = collection["votes"]
        if len(votes) > _MAX_SOV3_VOTES:
            message = f"the server sent {len(votes)} votes; the limit is {_MAX_SOV3_VOTES}"
            raise Misconduct(message, kind="bad_reply")
        if not all(_SOV3_TIMESTAMP_PATTERN.fullmatch(vote["ts"]) for vote in votes):
            raise Misconduct("the server sent a `ts` that is not a timestamp", kind="bad_reply")
        return {
            "proposal_id": proposal_id,
            "votes": votes,
            "bft_passed": collection["bft_passed"],
            "attestation": collection["attestation"],
            "reason": "issuer_only",
        }


def _build_invalid_result(reason: str) -> AttestationVerificationResult:
    return _build_meok_result(meok.MeokVerification(reason, ""))


def _build_meok_result(verification: meok.MeokVerification) -> AttestationVerificationResult:
    proposal_id = verification.proposal_id
    if not _PROPOSAL_ID_PATTERN.fullmatch(proposal_id):
        # The issuer chose this text. `format_error` puts the quoted text inside a frame.
        proposal_id = format_error(InputError(quote_untrusted(proposal_id)))
    return {
        "valid": verification.valid,
        "proposal_id": proposal_id,
        "bft_passed": verification.bft_passed,
        "voter_count": verification.voter_count,
        "expired": verification.expired,
        "signed_by": verification.signed_by,
        "reason": "issuer_only" if verification.valid else verification.reason,
    }
