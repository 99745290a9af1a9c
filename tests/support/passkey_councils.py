"""Councils with passkey seats for tests, and the generator of `spec/passkey-vectors.json`."""

import json
from contextlib import suppress

from cryptography.hazmat.primitives.asymmetric.utils import (
    decode_dss_signature,
    encode_dss_signature,
)

from support.authenticator import ALGORITHMS, ASSERTION_FAULTS, OMITTED, SoftwareAuthenticator
from support.councils import HOUR_MS, NOW_MS, InMemoryCouncil, reseal_attestation, sign_record
from support.peers import Sender
from vera.council import passkey_ballots
from vera.council.charter import build_charter
from vera.council.passkey_ballots import BallotStatement, PasskeyBallot
from vera.council.passkeys import parse_browser_assertion
from vera.council.tally import Rule
from vera.errors import Invalid
from vera.wire.envelope import Draft

_P256_ORDER = 0xFFFFFFFF00000000FFFFFFFFFFFFFFFFBCE6FAADA7179E84F3B9CAC2FC632551


def negate_signature(signature):
    """Return the other valid ECDSA signature with the same `r`."""
    r, s = decode_dss_signature(signature)
    return encode_dss_signature(r, _P256_ORDER - s)


def cast_passkey_vote(carrier, authenticator, proposal, vote="yes", reason=None):
    """Vote through the node `carrier`, as a console does."""
    service = carrier.councils.passkeys
    carrier.sync()
    council = carrier.councils.find_council(
        carrier.councils.get_decision(proposal).proposal.council
    )
    seat = service.find_seat(council, authenticator.id).seat
    statement = service.prepare_ballot(proposal, seat, vote, reason).statement
    return service.publish_ballot(statement, authenticator.sign_challenge(statement.challenge))


class PasskeyCouncil(InMemoryCouncil):
    """Seat 0 has a key and an ES256 passkey; 1 and 2 have only EdDSA and RS256 passkeys."""

    def __init__(self, rule=None):
        super().__init__("h")
        self.authenticators = [SoftwareAuthenticator(algorithm) for algorithm in ALGORITHMS]
        self.seats = [self.members[0].key, "1" * 32, "2" * 32]
        self.carrier = Sender("carrier")
        self.viewer = Sender("viewer")
        members = [
            {
                "name": f"m{index}",
                "id" if index else "key": seat,
                "domain": "human",
                "passkeys": [self.authenticators[index].passkey.to_json()],
            }
            for index, seat in enumerate(self.seats)
        ]
        rules = {"deploy": rule or Rule(1)}
        self.charter = build_charter("ops", members, [], rules, viewers=[self.viewer.key])
        self.first, self.id = self.charter, self.charter.digest
        self.envelopes += self._sign_document(self.charter.document)

    def build_statement(self, index, **fields):
        defaults = {
            "council": self.id,
            "proposal": self.proposal.digest,
            "seat": self.seats[index],
            "vote": "yes",
            "counter": 0,
            "reason": None,
            "ts": NOW_MS,
        }
        return BallotStatement(**defaults | fields)

    def carry_ballot(self, index, *, overrides=None, signed=None, carried_at=NOW_MS, **fields):
        """Return an envelope whose statement has `fields`. `signed` is the one that was signed."""
        statement = self.build_statement(index, **fields)
        challenge = (signed or statement).challenge
        credential = self.authenticators[index].sign_challenge(challenge, **overrides or {})
        record = PasskeyBallot(statement, parse_browser_assertion(credential))
        draft = passkey_ballots.build_passkey_ballot_draft(record)
        envelope = sign_record(self.carrier, draft, carried_at)
        self.envelopes.append(envelope)
        return envelope

    def verify_envelope(self, envelope):
        record = passkey_ballots.parse_passkey_ballot(envelope, envelope.fields)
        ballot = passkey_ballots.verify_passkey_ballot(record, self.charter, self.proposal)
        return self.proposal.digest, ballot

    def seal_envelopes(self, envelopes):
        """Return an attestation that embeds all `envelopes`, even those that the count drops."""
        ballots = []
        for envelope in envelopes:
            with suppress(Invalid):
                ballots.append(self.verify_envelope(envelope))
        document = self.seal_attestation(ballots)
        document["ballots"] = [envelope.fields for envelope in envelopes]
        return reseal_attestation(document, self.members[0])


def build_ballot_cases(council):
    """Return, by expected result and then by name, envelopes for the proposal of `council`."""
    carry = council.carry_ballot
    verified = {algorithm: carry(index) for index, algorithm in enumerate(ALGORITHMS)}
    for name, overrides in {
        "negated_signature": {"edit_signature": negate_signature},
        "no_cross_origin_field": {"client_fields": {"crossOrigin": OMITTED}},
        "extra_client_field": {"client_fields": {"other_keys_can_be_added_here": "x"}},
        "escaped_slashes": {"edit_client_data": lambda data: data.replace(b"/", b"\\/")},
        "extensions": {"flags": 0x9D, "edit_authenticator_data": lambda data: data + b"\xa0"},
    }.items():
        verified[name] = carry(0, overrides=overrides)
    verified["reason"] = carry(1, reason="geprüft ✓")

    dropped = {name: carry(0, overrides=fault) for name, fault in ASSERTION_FAULTS.items()}
    for index in (1, 2):
        for name in ("changed_signature", "padded_signature"):
            dropped[f"{ALGORITHMS[index]}_{name}"] = carry(index, overrides=ASSERTION_FAULTS[name])
    for name, value in {"vote": "no", "counter": 1, "reason": "x", "ts": NOW_MS - 1}.items():
        dropped[f"signed_other_{name}"] = carry(
            0, signed=council.build_statement(0, **{name: value})
        )
    for name in ("council", "proposal"):
        other_statement = council.build_statement(0, **{name: "0" * 64})
        dropped[f"signed_other_{name}"] = carry(0, signed=other_statement)
        dropped[f"other_{name}"] = carry(0, **{name: "0" * 64})
    dropped["other_seat"] = carry(0, seat=council.seats[1])
    dropped["viewer_seat"] = carry(0, seat=council.viewer.key)

    valid_envelope = verified["ES256"]
    body = valid_envelope.fields["body"]

    def change_body(part, **fields):
        changed_body = body | {part: body[part] | fields}
        return sign_record(council.carrier, Draft("announce", valid_envelope.topic, changed_body))

    other_topic = passkey_ballots.get_passkey_ballot_topic("0" * 64)
    ill_formed = {
        "other_kind": change_body("ballot", kind="vera/ballot"),
        "extra_field": change_body("ballot", domain="human"),
        "short_seat": change_body("ballot", seat="1" * 31),
        "empty_signature": change_body("assertion", signature=""),
        "padded_base64": change_body("assertion", credential=body["assertion"]["credential"] + "="),
        "long_client_data": change_body("assertion", client_data="A" * 2732),
        "other_topic": sign_record(council.carrier, Draft("announce", other_topic, body)),
    }
    return {"verifies": verified, "dropped": dropped, "ill-formed": ill_formed}


def build_attestation_cases(council):
    """Return, by name, an attestation and the fields of its report at `NOW_MS`."""
    carry = council.carry_ballot
    council.sign_ballot(0)
    key_ballot = council.envelopes[-1]
    refusal = carry(0, vote="no", counter=1)
    cases = {
        "three_algorithms": ([carry(0), carry(1), carry(2)], 3, "approved"),
        "copies": ([carry(0), carry(0)], 1, "approved"),
        "key_of_passkey_seat": ([key_ballot], 0, "threshold_failed"),
        "key_does_not_void": ([key_ballot, carry(0, vote="no"), carry(1)], 1, "approved"),
        "replayed_yes": ([refusal, carry(0)], 0, "threshold_failed"),
        "one_counter": (
            [carry(0), carry(0, vote="no"), carry(0, counter=1)],
            0,
            "threshold_failed",
        ),
        "invalid_no": (
            [carry(0), carry(0, vote="no", signed=council.build_statement(0))],
            1,
            "approved",
        ),
        "old_statement": ([carry(0, ts=NOW_MS - 25 * HOUR_MS)], 1, "too_old"),
        "future_statement": ([carry(0, ts=NOW_MS + HOUR_MS)], 1, "future_date"),
        "old_envelope": ([carry(0, carried_at=NOW_MS - 25 * HOUR_MS)], 1, "approved"),
    }
    return {
        name: (
            council.seal_envelopes(envelopes),
            {"valid": True, "approvals": approvals, "reason": reason},
        )
        for name, (envelopes, approvals, reason) in cases.items()
    }


def build_vectors():
    council = PasskeyCouncil().propose()
    return {
        "council": council.id,
        "at": NOW_MS,
        "charter": council.charter.document,
        "proposal": json.loads(council.proposal.line),
        "ballots": [
            {"name": name, "record": envelope.fields, "result": result}
            for result, envelopes in build_ballot_cases(council).items()
            for name, envelope in envelopes.items()
        ],
        "attestations": [
            {"name": name, "attestation": attestation, "report": report}
            for name, (attestation, report) in build_attestation_cases(council).items()
        ],
    }


if __name__ == "__main__":
    print(json.dumps(build_vectors(), indent=1))
