"""`CouncilService`, which is `node.councils`: councils, proposals and ballots in one namespace."""

from vera.directory.node_directory import NodeDirectory
from vera.governance.ballots import BallotService, is_key_exposed
from vera.governance.councils import CharterResult, CouncilRegistry, CouncilSeat, parse_council_id
from vera.governance.decisions import DecisionReader
from vera.governance.passkeys import PasskeyService
from vera.governance.proposals import ProposalService
from vera.governance.seats import SeatAmendment, SeatService
from vera.governance.waiting_index import WaitingIndex
from vera.sync.service import SyncService

__all__ = [
    "CharterResult",
    "CouncilSeat",
    "CouncilService",
    "SeatAmendment",
    "is_key_exposed",
    "parse_council_id",
]


class CouncilService:
    def __init__(self, node_directory: NodeDirectory, sync_service: SyncService) -> None:
        councils = CouncilRegistry(node_directory, sync_service)
        self.repository = councils.repository
        self.create = councils.create
        self.parse_charter = councils.parse_charter
        self.trust = councils.trust
        self.remove_trust = councils.remove_trust
        self.list_trusted_ids = councils.list_trusted_ids
        self.list_councils = councils.list_councils
        self.find_council = councils.find_council
        self.find_seats = councils.find_seats
        self.has_human_seat = councils.has_human_seat
        self.list_warnings = councils.list_warnings
        self.find_critical_credentials = councils.find_critical_credentials

        proposals = ProposalService(node_directory, sync_service, councils)
        self.propose_action = proposals.propose_action
        self.propose_amendment = proposals.propose_amendment
        self.propose_charter = proposals.propose_charter

        decisions = DecisionReader(node_directory, councils)
        self.list_decisions = decisions.list_decisions
        self.get_decision = decisions.get_decision
        self.action = decisions.read_action
        self.summarize_decision = decisions.summarize_decision
        self.framed = decisions.frame_decision

        waiting_index = WaitingIndex(node_directory, councils, decisions)
        self.count_waiting = waiting_index.count_waiting
        self.list_waiting_decisions = waiting_index.list_waiting_decisions
        self.list_open_decisions = waiting_index.list_open_decisions
        self.list_waiting_ids = waiting_index.list_waiting_ids

        ballots = BallotService(node_directory, sync_service, self.repository, decisions)
        self.check_ballot = ballots.check_ballot
        self.cast_vote = ballots.cast_vote

        self.seats = SeatService(node_directory, sync_service, councils, proposals, ballots)
        self.replace_seats = self.seats.replace_seats

        self.passkeys = PasskeyService(
            node_directory, sync_service, councils, proposals, decisions, ballots
        )
