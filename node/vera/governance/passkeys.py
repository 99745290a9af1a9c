"""`PasskeyService`, which is `node.councils.passkeys`: sign-in, ballots and enrollment.

A `credential` is the JSON form of what the browser returns, as `PublicKeyCredential.toJSON` has it.
"""

from dataclasses import dataclass

from vera import limits
from vera.council import charter_edits, passkey_ballots, passkeys, records
from vera.council.charter import HUMAN_DOMAIN
from vera.council.charter_toml import read_name
from vera.council.decision import Decision
from vera.council.passkey_ballots import BallotStatement, PasskeyBallot
from vera.council.passkeys import Passkey
from vera.council.tally import YES
from vera.directory.node_directory import NodeDirectory
from vera.errors import InputError, Invalid, Refused
from vera.governance.ballot_checks import refuse_ballot
from vera.governance.ballots import BallotService, get_next_counter
from vera.governance.councils import CharterResult, CouncilRegistry
from vera.governance.decisions import DecisionReader
from vera.governance.proposals import ProposalService
from vera.governance.repository import Council
from vera.sync.credential_check import check_public_value
from vera.sync.results import Posted
from vera.sync.service import SyncService
from vera.system.clock import get_time_ms
from vera.text.escaping import quote_untrusted
from vera.wire.canonical import Json
from vera.wire.config_reader import ConfigValue


@dataclass(frozen=True)
class PasskeySeat:
    council_id: str
    seat: str  # the key in `Charter.electorate`
    name: str  # untrusted text
    domain: str
    passkey: Passkey


@dataclass(frozen=True)
class BallotRequest:
    """The page passes `statement.challenge` and `passkeys` to `navigator.credentials.get`."""

    statement: BallotStatement
    passkeys: tuple[Passkey, ...]


class PasskeyService:
    def __init__(
        self,
        node_directory: NodeDirectory,
        sync_service: SyncService,
        councils: CouncilRegistry,
        proposals: ProposalService,
        decisions: DecisionReader,
        ballots: BallotService,
    ) -> None:
        self._node_directory = node_directory
        self._sync_service = sync_service
        self._councils = councils
        self._proposals = proposals
        self._decisions = decisions
        self._ballots = ballots

    def find_seat(self, council: Council, credential_id: str) -> PasskeySeat | None:
        """Find the credential in the current charter. A member whose key is revoked has no seat."""
        charter = council.charter
        policy = self._node_directory.get_policy()
        for seat in charter.passkeys:
            passkey = charter.get_passkey(seat, credential_id)
            # After a rotation, the passkey must approve the amendment that has the new key.
            if passkey and not policy.is_revoked(policy.get_current_key(seat)):
                name, domain = charter.names[seat], charter.electorate[seat]
                return PasskeySeat(council.id, seat, name, domain, passkey)
        return None

    def verify_sign_in(self, credential: Json, nonce: bytes, origin: str) -> list[PasskeySeat]:
        """Return the seats, in trusted councils, whose passkey at `origin` signed the challenge.

        The challenge is `build_sign_in_challenge(nonce)`. The caller ensures that `nonce` is its
        own, recent and unused. Raises `Refused` if the result would be empty, or `Invalid`.
        """
        assertion = passkeys.parse_browser_assertion(credential)
        challenge = passkeys.build_sign_in_challenge(nonce)
        seats = []
        errors = []
        # Two charters can list one credential id with different public keys.
        for council in self._councils.list_councils():
            seat = self.find_seat(council, assertion.credential)
            if seat is None or seat.passkey.origin != origin:
                continue
            try:
                passkeys.verify_assertion(seat.passkey, assertion, challenge)
            except Invalid as error:
                errors.append(error)
            else:
                seats.append(seat)
        if seats:
            return seats
        if errors:
            raise errors[0]
        raise Refused(f"no member has this passkey at {origin}", kind="unknown_passkey")

    def prepare_ballot(
        self, proposal: str, seat: str, vote: str, reason: str | None = None, *, sync: bool = True
    ) -> BallotRequest:
        """Build the statement for a passkey of `seat` to sign. Raises `Refused`."""
        records.check_vote(vote, reason)
        check_public_value("the reason", reason)
        self._node_directory.identity.load_signer()
        sync_report = self._sync_service.sync_relays(push=False) if sync else None
        decision = self._decisions.get_decision(proposal, sync_report).latest
        # The rules for rounds need the seat's earlier ballots, which other nodes may have carried.
        needs_all_ballots = decision.proposal.is_amendment and vote == YES
        if needs_all_ballots and sync_report and sync_report.pull_error:
            raise sync_report.pull_error
        self._ballots.check_ballot(decision, vote, passkey_seat=seat)
        statement = BallotStatement(
            council=decision.proposal.council,
            proposal=decision.proposal.digest,
            seat=seat,
            vote=vote,
            counter=get_next_counter(decision, seat),
            reason=reason,
            ts=get_time_ms(),
        )
        return BallotRequest(statement, decision.charter.passkeys[seat])

    def publish_ballot(
        self, statement: BallotStatement, credential: Json, *, push: bool = True
    ) -> Posted:
        """Verify the assertion of `statement`, and carry it in an envelope of this node.

        `statement` may come from the client. Raises `Invalid` or `Refused`.
        """
        record = PasskeyBallot(statement, passkeys.parse_browser_assertion(credential))
        self._node_directory.identity.load_signer()
        with self._ballots.lock_ballots():
            decision = self._decisions.get_decision(statement.proposal).latest
            passkey_ballots.verify_passkey_ballot(record, decision.charter, decision.proposal)
            _check_statement_is_current(statement, decision)
            self._ballots.check_ballot(decision, statement.vote, passkey_seat=statement.seat)
            draft = passkey_ballots.build_passkey_ballot_draft(record)
            return self._sync_service.publish_drafts([draft], push=push)[0]

    def propose_passkey(
        self,
        council: str | None,
        passkey: Passkey,
        name: str | None = None,
        domain: str = HUMAN_DOMAIN,
        *,
        push: bool = True,
    ) -> CharterResult:
        """Propose to add `passkey` to the member `name`; by default, to this key's seat.

        If no member has that name, the amendment adds one in `domain`, with no key. Show the
        result's `warnings` before anyone votes.
        """
        active_council = self._councils.find_active_council(council, sync=push)
        charter = active_council.charter
        if name is None:
            name = charter.names.get(self._node_directory.key)
        if name is None:
            raise InputError("this key is not a member, so the passkey's owner must be named")
        name = read_name(ConfigValue(name, "the member's name"))
        domain = read_name(ConfigValue(domain, "the member's domain"))
        successor = charter_edits.add_passkey(charter, passkey, name, domain)
        if name in charter.names.values():
            title = f"Add a passkey for {quote_untrusted(name)}"
        else:
            title = f"Add the member {quote_untrusted(name)}, with a passkey"
        return self._proposals.propose_charter(active_council, successor, title=title, push=push)

    def propose_viewer(self, council: str | None, key: str, *, push: bool = True) -> CharterResult:
        """Propose that `key` can read the private actions of later proposals."""
        active_council = self._councils.find_active_council(council, sync=push)
        viewer_key = self._councils.find_charter_key(key)
        successor = charter_edits.add_viewer(active_council.charter, viewer_key)
        title = f"Add the viewer {viewer_key}"
        return self._proposals.propose_charter(active_council, successor, title=title, push=push)


def _check_statement_is_current(statement: BallotStatement, decision: Decision) -> None:
    if any(ballot.digest == statement.digest for ballot in decision.count.ballots):
        raise Refused("this ballot has already been counted", kind="already_counted")
    # Two different votes with one counter would void the seat.
    if statement.counter != get_next_counter(decision, statement.seat):
        refuse_ballot("stale_ballot", "this member has voted since the page asked; vote again")
    age_ms = get_time_ms() - statement.ts
    if not -limits.MAX_CLOCK_SKEW_MS <= age_ms <= limits.MAX_PASSKEY_PROMPT_MS:
        refuse_ballot("stale_ballot", "the passkey's prompt was open too long; vote again")
