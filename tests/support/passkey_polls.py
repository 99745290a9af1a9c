"""A charter with each form of member, and ballots under it that both verifiers count."""

from support.attestation_builders import (
    ANN,
    BOB,
    NON_MEMBER,
    NOW_MS,
    KeyPair,
    Vote,
    build_attestation,
    build_charter,
    build_rule,
    compute_digest,
    compute_record_digest,
    encode_base64url,
    generate_mutations,
    seal_attestation,
    sign_ballot,
    sign_record,
)
from support.authenticator import (
    ALGORITHMS,
    SoftwareAuthenticator,
)
from support.councils import verify_with_both_verifiers

KEYLESS_SEAT = "1" * 32
VIEWER = KeyPair("viewer")

# ANN has a key and one passkey for each algorithm, BOB only a key, and "kim" only a passkey.
AUTHENTICATORS = {algorithm: SoftwareAuthenticator(algorithm) for algorithm in ALGORITHMS}
KIM_AUTHENTICATOR = SoftwareAuthenticator()
ANN_PASSKEYS = [authenticator.passkey.to_json() for authenticator in AUTHENTICATORS.values()]
KIM_PASSKEY = KIM_AUTHENTICATOR.passkey.to_json()
ANN_MEMBER = {"name": "ann", "key": ANN.key, "domain": "ops", "passkeys": ANN_PASSKEYS}
BOB_MEMBER = {"name": "bob", "key": BOB.key, "domain": "ops"}
KIM_MEMBER = {"name": "kim", "id": KEYLESS_SEAT, "domain": "law", "passkeys": [KIM_PASSKEY]}


def build_passkey_charter(kim=KIM_MEMBER, rule_overrides=None, **overrides):
    """Return a charter under which one approval passes a proposal."""
    fields = {
        "members": [ANN_MEMBER, BOB_MEMBER, kim],
        "viewers": [VIEWER.key],
        "rules": {"main": build_rule(threshold="1/3", **rule_overrides or {})},
    }
    return build_charter(**fields | overrides)


def change_kim_passkey(**overrides):
    return build_passkey_charter(KIM_MEMBER | {"passkeys": [KIM_PASSKEY | overrides]})


def encode_public_key(algorithm, public_key):
    return {"algorithm": algorithm, "public_key": encode_base64url(public_key)}


class Poll:
    """A proposal by ANN under `charter`, with methods that sign and count ballots on it."""

    def __init__(self, charter, **decision_options):
        self.attestation = build_attestation(charter, votes=[], **decision_options)
        self.council_id = self.attestation["council"]
        self.proposal_digest = compute_record_digest(self.attestation["proposal"])

    def build_statement(self, **overrides):
        return {
            "kind": "vera/passkey-ballot",
            "council": self.council_id,
            "proposal": self.proposal_digest,
            "seat": ANN.key,
            "vote": "yes",
            "counter": 0,
            "reason": None,
            "ts": NOW_MS,
            **overrides,
        }

    def sign_body(self, authenticator=AUTHENTICATORS["ES256"], fault=None, **overrides):
        statement = self.build_statement(**overrides)
        challenge = bytes.fromhex(compute_digest(statement))
        credential = authenticator.sign_challenge(challenge, **fault or {})
        assertion = {
            "credential": credential["id"],
            "authenticator_data": credential["response"]["authenticatorData"],
            "client_data": credential["response"]["clientDataJSON"],
            "signature": credential["response"]["signature"],
        }
        return {"ballot": statement, "assertion": assertion}

    def carry_body(self, body, carrier=NON_MEMBER, **header_overrides):
        topic = f"vera/passkey-ballot/{self.proposal_digest[:32]}"
        return sign_record(carrier, topic, body, **header_overrides)

    def sign_passkey_ballot(self, *arguments, **overrides):
        body = self.sign_body(*arguments, **overrides)
        return sign_record(
            NON_MEMBER, f"vera/passkey-ballot/{body['ballot']['proposal'][:32]}", body
        )

    def sign_kim_ballot(self, fault=None):
        return self.sign_passkey_ballot(KIM_AUTHENTICATOR, fault, seat=KEYLESS_SEAT)

    def sign_key_ballot(self, voter, choice="yes", counter=0):
        return sign_ballot(Vote(voter, choice, counter), self.proposal_digest)

    def seal_ballots(self, ballots, approval_count, reason=None):
        reason = reason or ("approved" if approval_count else "threshold_failed")
        result = {"approved": reason == "approved", "reason": reason, "approvals": approval_count}
        result = self.attestation["result"] | result
        return seal_attestation(self.attestation, ballots=ballots, result=result)

    def verify_ballots(self, ballots, approval_count, reason=None):
        """Return the report for an attestation that states `approval_count` and `reason`."""
        return verify_document(self.seal_ballots(ballots, approval_count, reason))

    def assert_approval_count(self, ballots, expected_count):
        report = self.verify_ballots(ballots, expected_count)
        assert report["valid"], report
        assert report["approvals"] == expected_count


def verify_document(attestation):
    return verify_with_both_verifiers(attestation, attestation["council"])


CHARTER = build_passkey_charter()
POLL = Poll(CHARTER)


def list_mutations(value):
    digest = compute_digest(value)
    return [item for item in generate_mutations(value) if compute_digest(item) != digest]
