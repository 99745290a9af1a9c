"""`ProposalService`: publishes proposals and amendments."""

from vera import limits
from vera.council import records, rounds
from vera.council.charter import AMEND, Charter
from vera.council.tally import apply_rule
from vera.directory.node_directory import NodeDirectory
from vera.errors import InputError, Refused
from vera.governance.ballot_checks import find_recovered_seat
from vera.governance.councils import CharterResult, CouncilRegistry
from vera.governance.repository import Council
from vera.remedies import Remedy
from vera.sync.results import Posted
from vera.sync.service import SyncService
from vera.system.clock import get_time_ms
from vera.text.escaping import quote_untrusted
from vera.wire import encryption
from vera.wire.canonical import Json
from vera.wire.keys import Signer
from vera.wire.multipart import build_part_drafts
from vera.wire.validators import compute_digest


class ProposalService:
    def __init__(
        self, node_directory: NodeDirectory, sync_service: SyncService, councils: CouncilRegistry
    ) -> None:
        self._node_directory = node_directory
        self._sync_service = sync_service
        self._councils = councils
        self._repository = councils.repository

    def propose_action(
        self,
        council: str | None,
        rule: str | None,
        title: str,
        action: Json = None,
        *,
        private: bool = False,
        lifetime_ms: int = limits.DEFAULT_PROPOSAL_LIFETIME_MS,
        push: bool = True,
    ) -> Posted:
        """Publish a proposal, whose id is the result's `digest`. `title` is always public."""
        document = records.build_action(action, private=private)
        active_council = self._councils.find_active_council(council, sync=push)
        rule_names = [name for name in active_council.charter.rules if name != AMEND]
        if rule is None and len(rule_names) == 1:
            [rule] = rule_names
        if rule is None or rule not in rule_names:
            choices = ", ".join(map(quote_untrusted, rule_names))
            hint = Remedy.NAME_RULE.with_values(rule_names=choices)
            raise InputError("name one of the charter's rules", hint, kind="unknown_rule")
        _check_proposer(active_council.charter, rule, self._node_directory.key)
        return self._publish_proposal(active_council, rule, title, document, lifetime_ms, push)

    def propose_amendment(
        self,
        council: str | None,
        toml: str,
        source: str = "the charter",
        *,
        title: str | None = None,
        lifetime_ms: int = limits.DEFAULT_PROPOSAL_LIFETIME_MS,
        push: bool = True,
        recovery_signer: Signer | None = None,
    ) -> CharterResult:
        """Propose that the charter in `toml` replace the current one."""
        active_council = self._councils.find_active_council(council, sync=push)
        charter = self._councils.parse_charter(toml, source, active_council.charter)
        return self.propose_charter(
            active_council,
            charter,
            title=title,
            lifetime_ms=lifetime_ms,
            push=push,
            recovery_signer=recovery_signer,
        )

    def propose_charter(
        self,
        council: Council,
        charter: Charter,
        *,
        title: str | None = None,
        lifetime_ms: int = limits.DEFAULT_PROPOSAL_LIFETIME_MS,
        push: bool = True,
        recovery_signer: Signer | None = None,
    ) -> CharterResult:
        """Propose `charter`, which is a successor of the current charter of `council`."""
        charter = self._councils.record_recovery_keys(charter, council.charter)
        title = title or f"Amend the charter, for epoch {charter.epoch}"
        posted = self.publish_amendment(
            council, charter, title, lifetime_ms, push=push, recovery_signer=recovery_signer
        )
        cannot_post = self._councils.find_members_unable_to_post(charter, query_relays=push)
        return CharterResult(charter, posted, cannot_post)

    def publish_amendment(
        self,
        council: Council,
        charter: Charter,
        title: str,
        lifetime_ms: int,
        *,
        push: bool = True,
        recovery_signer: Signer | None = None,
    ) -> Posted:
        """Propose exactly `charter`. A `recovery_signer` signs in place of this node's key."""
        self.check_amender(council.charter, recovery_signer)
        action = records.build_action(charter.document, private=False)
        return self._publish_proposal(
            council, AMEND, title, action, lifetime_ms, push, recovery_signer
        )

    def check_amender(self, charter: Charter, recovery_signer: Signer | None) -> None:
        """Raise `Refused` unless an amendment of `charter` from this signer could pass."""
        key = self._node_directory.key
        if recovery_signer:
            key = find_recovered_seat(charter, recovery_signer)
        elif self._node_directory.get_policy().is_revoked(key):
            raise Refused("this key is revoked or retired", kind="revoked")
        _check_proposer(charter, AMEND, key)

    def _publish_proposal(
        self,
        council: Council,
        rule_name: str,
        title: str,
        action: Json,
        lifetime_ms: int,
        push: bool,
        recovery_signer: Signer | None = None,
    ) -> Posted:
        key = self._node_directory.key
        charter = council.charter
        if not 0 < lifetime_ms <= limits.MAX_PROPOSAL_LIFETIME_MS:
            max_days = limits.MAX_PROPOSAL_LIFETIME_MS // limits.DAY_MS
            raise InputError(f"a proposal's lifetime must be above 0 and at most {max_days} days")

        document = action
        sealed_digest = None
        if action["salt"]:
            document = encryption.encrypt_value(action, key, charter.recipients)
            sealed_digest = compute_digest(document)
        round_number = 0
        if rule_name == AMEND:
            amendments = self._repository.list_amendments(council.id, charter)
            round_number = rounds.get_next_round(amendments)
        proposal_draft = records.build_proposal_draft(
            council.id,
            charter,
            rule_name,
            title,
            compute_digest(action),
            sealed_digest,
            get_time_ms() + lifetime_ms,
            round_number,
        )
        drafts = [*build_part_drafts(document), proposal_draft]
        if recovery_signer:
            return self._sync_service.publish_as(recovery_signer, drafts)[-1]
        return self._sync_service.publish_drafts(drafts, push=push)[-1]


def _check_proposer(charter: Charter, rule_name: str, key: str) -> None:
    if not charter.can_propose(key, is_amendment=rule_name == AMEND):
        hint = 'proposers = ["*"] does not cover amendments' if charter.has_wildcard else None
        raise Refused(f"the charter does not list this key, {key}", hint, kind="not_a_member")
    for rule in charter.get_rules(rule_name):
        if not apply_rule(charter.electorate, rule, charter.electorate, key).approved:
            raise Refused(
                f"a proposal from this key could never pass the rule {quote_untrusted(rule_name)}",
                "if the rule leaves out the proposer's vote, let another key propose",
                kind="cannot_pass",
            )
