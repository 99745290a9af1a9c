"""The time to verify an attestation, to count ballots and to compute a council's liveness."""

import io
from fractions import Fraction
from pathlib import Path
from statistics import median

from nacl import bindings

from bench.harness import BenchmarkContext, measure_seconds, print_row, require_true
from vera import Node
from vera.council import records
from vera.council.attestation import VerificationPolicy, seal_attestation, verify_attestation
from vera.council.charter import Charter, build_charter
from vera.council.decision import Decision
from vera.council.tally import Rule
from vera.system.clock import get_time_ms
from vera.wire.canonical import Json, encode_canonical
from vera.wire.envelope import Draft, Envelope, sign_draft
from vera.wire.keys import Signer, decode_base64url
from vera.wire.multipart import build_part_drafts
from vera.wire.validators import compute_digest
from vera_tools.scenarios.liveness import compute_pass_probability

LARGE_COUNCIL_SIZE = 1000
SMALL_COUNCIL_REPEAT_COUNT = 500
LARGE_COUNCIL_REPEAT_COUNT = 3


class SignedDecision:
    """A council and one proposal, which its first `approval_count` members have approved."""

    def __init__(self, member_count: int, approval_count: int) -> None:
        self.member_count = member_count
        self.approval_count = approval_count
        self.envelopes: list[Envelope] = []
        self._last_envelopes: dict[str, Envelope] = {}  # by sender key

        signers = [Signer() for _ in range(member_count)]
        self._proposer = signers[0]
        charter = _build_charter(signers)
        action = records.build_action({"release": "1.4", "target": "production"}, private=False)
        proposal_envelope = self._sign_proposal(charter, action)
        proposal = records.parse_proposal(proposal_envelope, proposal_envelope.fields)

        self._record_envelopes = [proposal_envelope]
        ballots = []
        for voter in signers[:approval_count]:
            domain = charter.electorate[voter.key]
            draft = records.build_ballot_draft(proposal.digest, "yes", 0, domain)
            envelope = self._append_draft(voter, draft)
            self._record_envelopes.append(envelope)
            ballots.append(records.parse_ballot(envelope, envelope.fields))

        decision = Decision.from_ballots(charter, proposal, ballots)
        self.council_id = charter.digest
        self.proposal_digest = proposal.digest
        self.attestation: Json = seal_attestation(
            charter, [], decision, action, self._proposer, get_time_ms()
        )

    def list_signature_checks(self) -> list[tuple[bytes, bytes]]:
        """Return the arguments of `crypto_sign_open` for each signature in the attestation."""
        sealed_members = dict(self.attestation)
        del sealed_members["action"], sealed_members["sig"]
        sealed_bytes = encode_canonical(sealed_members)
        seal = self._proposer.sign(sealed_bytes)
        checks = [(seal + sealed_bytes, decode_base64url(self._proposer.key))]
        for envelope in self._record_envelopes:
            checks.append(
                (envelope.signature + envelope.signed_bytes, decode_base64url(envelope.sender))
            )
        return checks

    def _sign_proposal(self, charter: Charter, action: Json) -> Envelope:
        for document in (charter.document, action):
            for draft in build_part_drafts(document):
                self._append_draft(self._proposer, draft)
        expires_at = 2 * get_time_ms()
        draft = records.build_proposal_draft(
            charter.digest, charter, "deploy", "Deploy", compute_digest(action), None, expires_at
        )
        return self._append_draft(self._proposer, draft)

    def _append_draft(self, signer: Signer, draft: Draft) -> Envelope:
        previous = self._last_envelopes.get(signer.key)
        if previous is None:
            envelope = sign_draft(draft, signer, 1, None, get_time_ms())
        else:
            envelope = sign_draft(draft, signer, previous.seq + 1, previous.link, get_time_ms())
        self._last_envelopes[signer.key] = envelope
        self.envelopes.append(envelope)
        return envelope


def benchmark_councils(context: BenchmarkContext) -> None:
    small_decision = SignedDecision(member_count=4, approval_count=3)
    _report_verification(small_decision, SMALL_COUNCIL_REPEAT_COUNT)
    large_decision = SignedDecision(LARGE_COUNCIL_SIZE, LARGE_COUNCIL_SIZE)
    _report_verification(large_decision, LARGE_COUNCIL_REPEAT_COUNT)
    _report_tally(context, large_decision)
    _report_liveness()


def _build_charter(signers: list[Signer]) -> Charter:
    members = [
        {"name": f"m{index}", "key": signer.key, "domain": f"d{index % 3}"}
        for index, signer in enumerate(signers)
    ]
    return build_charter("bench", members, [], {"deploy": Rule("bft", ["d0", "d1"], True)})


def _report_verification(decision: SignedDecision, repeat_count: int) -> None:
    """Compare the time to verify the attestation with the time to verify only its signatures."""
    policy = VerificationPolicy(decision.council_id)
    verification_time = get_time_ms()
    signature_checks = decision.list_signature_checks()

    def verify_whole_attestation() -> None:
        verification = verify_attestation(decision.attestation, policy, verification_time)
        require_true(verification, "verify_attestation()")

    def verify_signatures() -> None:
        for signed_message, public_key in signature_checks:
            bindings.crypto_sign_open(signed_message, public_key)

    # The two measurements alternate, so that a change of machine speed affects both.
    total_durations = []
    signature_durations = []
    for _ in range(repeat_count):
        total_durations.append(measure_seconds(verify_whole_attestation))
        signature_durations.append(measure_seconds(verify_signatures))
    total_seconds = median(total_durations)
    ratio = total_seconds / median(signature_durations)
    print_row(
        f"Verifying an attestation, {decision.approval_count:,} of {decision.member_count:,}",
        f"{total_seconds * 1000:.2f} ms = {ratio:.2f} times its signatures",
        "1.5",
    )


def _report_tally(context: BenchmarkContext, decision: SignedDecision) -> None:
    empty_node = context.work_directory / "tally"
    full_node = context.prepare_full_node()
    empty_log_ms = context.compute_median(lambda: _measure_tally_ms(empty_node, decision))
    full_log_ms = context.compute_median(lambda: _measure_tally_ms(full_node, decision))
    result = f"{full_log_ms:.0f} ms ({empty_log_ms:.0f} ms with no other messages)"
    print_row(f"A tally of {decision.member_count:,} members", result, "100 ms")


def _measure_tally_ms(node_directory: Path, decision: SignedDecision) -> float:
    def count_ballots() -> None:
        tally = node.councils.get_decision(decision.proposal_digest)
        require_true(tally.approved, "get_decision().approved")

    archive = b"\n".join(envelope.line for envelope in decision.envelopes)
    with Node(node_directory) as node:
        node.councils.trust(decision.council_id)
        node.import_from(io.BytesIO(archive))
    # Reopening the node empties its in-memory caches.
    with Node(node_directory) as node:
        return 1000 * measure_seconds(count_ballots)


def _report_liveness() -> None:
    electorate = {str(index): f"d{index % 5}" for index in range(100)}
    rule = Rule("2/3", ["d0", "d1", "d2"], True)
    seconds = measure_seconds(lambda: compute_pass_probability(electorate, rule, Fraction(9, 10)))
    print_row("Exact liveness of 100 members", f"{seconds * 1000:.1f} ms", "1 s")
