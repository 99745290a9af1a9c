"""Councils for tests: one in memory, whose keys the test holds, and one of real nodes."""

import json
from hashlib import sha256

from support.peers import Sender
from vera.council import records
from vera.council.attestation import VerificationPolicy, seal_attestation, verify_attestation
from vera.council.charter import build_charter
from vera.council.decision import Decision
from vera.council.tally import Rule
from vera.errors import InputError
from vera.wire import keys
from vera.wire.canonical import encode_canonical
from vera.wire.envelope import sign_draft
from vera.wire.multipart import build_part_drafts
from vera.wire.strict_json import parse_strict_json
from vera.wire.validators import compute_digest
from vera_recount import recount

NOW_MS = 1_800_000_000_000
HOUR_MS = 3_600_000


def sign_record(sender, draft, ts=NOW_MS):
    envelope = sign_draft(draft, sender.signer, sender.seq + 1, sender.link, ts)
    return sender.continue_from(envelope)


class InMemoryCouncil:
    """`domains` has one letter for each member. `envelopes` collects their signed envelopes."""

    def __init__(
        self, domains="hiaa", rule=None, rules=None, parent=None, names=None, proposers=()
    ):
        names = names or [str(index) for index in range(len(domains))]
        self.members = [Sender(name) for name in names]
        seats = [
            {"name": f"m{index}", "key": member.key, "domain": domain}
            for index, (member, domain) in enumerate(zip(self.members, domains, strict=True))
        ]
        rules = rules or {"deploy": rule or Rule("bft")}
        self.charter = build_charter(
            "ops", seats, list(proposers), rules, parent.charter if parent else None
        )
        self.first = parent.first if parent else self.charter
        self.id = self.first.digest
        self.amendments = []
        self.envelopes = [] if parent else self._sign_document(self.charter.document)

    def propose(
        self,
        value="go",
        rule="deploy",
        private=False,
        expires=NOW_MS + 100 * HOUR_MS,
        proposer=None,
    ):
        self.action = records.build_action(value, private=private)
        sealed_digest = "5" * 64 if private else None
        action_digest = compute_digest(self.action)
        draft = records.build_proposal_draft(
            self.id, self.charter, rule, "title", action_digest, sealed_digest, expires
        )
        self.envelopes += self._sign_document(self.action)
        envelope = sign_record(proposer or self.members[0], draft)
        self.envelopes.append(envelope)
        self.proposal = records.parse_proposal(envelope, envelope.fields)
        return self

    def sign_ballot(self, member, vote="yes", counter=0, ts=NOW_MS, domain=None):
        """`member` is an index into `members`, or a `Sender`."""
        voter = self.members[member] if isinstance(member, int) else member
        domain = domain or self.charter.electorate.get(voter.key, "x")
        draft = records.build_ballot_draft(self.proposal.digest, vote, counter, domain)
        envelope = sign_record(voter, draft, ts)
        self.envelopes.append(envelope)
        return records.parse_ballot(envelope, envelope.fields)

    def count_ballots(self, ballots):
        return Decision.from_ballots(self.charter, self.proposal, ballots)

    def seal_attestation(self, ballots, sealer=None, at=NOW_MS):
        signer = (sealer or self.members[0]).signer
        decision = self.count_ballots(ballots)
        return seal_attestation(self.first, self.amendments, decision, self.action, signer, at)

    def pass_amendment(self, voters, domains, **options):
        """Return the next epoch's council, as if the yes votes of `voters` were enough."""
        successor = InMemoryCouncil(domains, parent=self, **options)
        self.propose(successor.charter.document, "amend")
        amendment = self.count_ballots([self.sign_ballot(voter) for voter in voters])
        successor.amendments = [*self.amendments, (amendment, self.action)]
        return successor

    def _sign_document(self, document):
        return [sign_record(self.members[0], draft) for draft in build_part_drafts(document)]


def reseal_attestation(document, sealer):
    signed_fields = {name: document[name] for name in document.keys() - {"action", "sig"}}
    signature = sealer.signer.sign(encode_canonical(signed_fields))
    return document | {"sig": keys.encode_base64url(signature)}


def verify_with_both_verifiers(document, council, at=NOW_MS, **policy_fields):
    """Assert that vera and vera-recount give the same report, and return it."""
    content = document if isinstance(document, bytes) else json.dumps(document).encode()
    recount_options = dict(policy_fields)
    if "action" in recount_options:
        recount_options["action"] = json.dumps(recount_options["action"]).encode()
    quorum = recount_options.pop("quorum", None)
    if quorum:
        recount_options["witnesses"] = [str(witness) for witness in quorum.witnesses]
        recount_options["quorum"] = quorum.threshold
    recount_report = recount(content, council, at=at, **recount_options)

    try:
        parsed_document = parse_strict_json(content, "the attestation")
    except InputError:
        parsed_document = None
    policy = VerificationPolicy(council, **policy_fields)
    report = verify_attestation(parsed_document, policy, at).to_json()
    assert report | {"detail": ""} == recount_report | {"detail": ""}, sha256(content).hexdigest()
    return report


def build_charter_toml(seats, rules='[rules.deploy]\nthreshold = "2/3"', top=""):
    """`seats` maps a name to a key and a domain. `top` is additional top-level TOML."""
    member_lines = [
        f'{name} = {{ key = "{key}", domain = "{domain}" }}'
        for name, (key, domain) in seats.items()
    ]
    return "\n".join(('name = "ops"', top, "[members]", *member_lines, rules, ""))


class LiveCouncil:
    """Nodes on a relay: the members `ana`, `ci`, `bot` and `bot2`, and the proposer `gate`."""

    RULES = '[rules.deploy]\nthreshold = "1/2"\nrequired_domains = ["human", "infra"]'

    def __init__(self, relay, open_node, rules=RULES):
        self.relay = relay
        domains = {"ana": "human", "ci": "infra", "bot": "agent", "bot2": "agent"}
        self.nodes = {name: open_node(name) for name in (*domains, "gate")}
        self.ana, self.ci, self.bot, self.bot2, self.gate = self.nodes.values()
        self.seats = {name: (self.nodes[name].key, domain) for name, domain in domains.items()}
        for node in self.nodes.values():
            node.join(relay.url)
        self.toml = build_charter_toml(self.seats, rules, f'proposers = ["{self.gate.key}"]')
        self.id = self.ana.councils.create(self.toml).council
        for node in self.nodes.values():
            node.councils.trust(self.id)

    def propose(self, action=None, **options):
        posted = self.bot.councils.propose_action(self.id, "deploy", "Deploy", action, **options)
        return posted.digest

    def approve_proposal(self, proposal):
        for voter in (self.ana, self.ci):
            assert voter.councils.cast_vote(proposal, "yes").published

    def sync_decision(self, node, proposal):
        node.sync()
        return node.councils.get_decision(proposal)
