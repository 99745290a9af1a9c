"""Attestations for the tests of vera-recount, built from spec/ without the `vera` package."""

import base64
import functools
import hashlib
import itertools
import json
from typing import NamedTuple

import rfc8785
from nacl.signing import SigningKey

from vera_recount import recount

NOW_MS = 1_800_000_000_000
HOUR_MS = 3_600_000
CLOCK_SKEW_MS = 300_000
PROPOSAL_EXPIRES_AT = NOW_MS + 48 * HOUR_MS
ACTION_VALUE = {"deploy": 2}


def compute_sha256(data):
    return hashlib.sha256(data).digest()


def compute_digest(value):
    return compute_sha256(rfc8785.dumps(value)).hex()


def encode_base64(data):
    return base64.b64encode(data).decode()


def encode_base64url(data):
    return base64.urlsafe_b64encode(data, padded=False).decode()


def omit_members(value, *names):
    return {name: member for name, member in value.items() if name not in names}


class KeyPair:
    """An Ed25519 key pair that is derived from `seed_text`."""

    def __init__(self, seed_text):
        self._signing_key = SigningKey(compute_sha256(seed_text.encode()))
        self.public_bytes = bytes(self._signing_key.verify_key)
        self.key = encode_base64url(self.public_bytes)

    def sign_bytes(self, message):
        return self._signing_key.sign(message).signature

    def sign_json(self, value):
        return encode_base64url(self.sign_bytes(rfc8785.dumps(value)))


def find_key_pair_with_prefix(prefix):
    key_pairs = (KeyPair(str(index)) for index in itertools.count())
    return next(key_pair for key_pair in key_pairs if key_pair.key.startswith(prefix))


ANN = KeyPair("ann")
BOB = KeyPair("bob")
CAT = KeyPair("cat")
NON_MEMBER = KeyPair("non-member")
WITNESS = KeyPair("witness")
# A command line parser can mistake this key for a flag.
RELAY = find_key_pair_with_prefix("-")
MEMBER_DOMAINS = {ANN: "ops", BOB: "ops", CAT: "law"}

WITNESS_KEY_DATA = b"\x04" + WITNESS.public_bytes
WITNESS_KEY_ID = compute_sha256(b"witness\n" + WITNESS_KEY_DATA)[:4]
WITNESS_VERIFIER_KEY = f"witness+{WITNESS_KEY_ID.hex()}+{encode_base64(WITNESS_KEY_DATA)}"


def build_rule(**overrides):
    return {
        "threshold": "2/3",
        "required_domains": [],
        "require_domain_assent": False,
        "approvals_per_domain": {},
        "proposer_votes": True,
        **overrides,
    }


def build_charter(**overrides):
    members = [
        {"name": member.key, "key": member.key, "domain": domain}
        for member, domain in MEMBER_DOMAINS.items()
    ]
    return {
        "v": 1,
        "kind": "vera/charter",
        "name": "board",
        "epoch": 0,
        "parent": None,
        "members": members,
        "proposers": [],
        "rules": {"main": build_rule()},
        **overrides,
    }


def build_charter_with_rule(**rule_overrides):
    return build_charter(rules={"main": build_rule(**rule_overrides)})


FIRST_CHARTER = build_charter()
COUNCIL_ID = compute_digest(FIRST_CHARTER)
SECOND_CHARTER = build_charter(epoch=1, parent=COUNCIL_ID)
TWO_RULE_CHARTER = build_charter(rules={"main": build_rule(), "other": build_rule()})


@functools.cache
def compute_proof_of_work(signed_bytes):
    prefix_hash = hashlib.sha256(signed_bytes)
    for nonce in itertools.count():
        candidate_hash = prefix_hash.copy()
        candidate_hash.update(b"%d" % nonce)
        if candidate_hash.digest() < b"\x00\x10":  # 12 leading zero bits
            break
    return str(nonce)


def compute_record_digest(record):
    return compute_digest(omit_members(record, "pow", "sig"))


def sign_record(sender, topic, body, **header_overrides):
    fields = {
        "v": 1,
        "from": sender.key,
        "seq": 1,
        "prev": None,
        "ts": NOW_MS,
        "type": "announce",
        "topic": topic,
        "body": body,
        "refs": [],
        **header_overrides,
    }
    signed_bytes = rfc8785.dumps(fields)
    signature = encode_base64url(sender.sign_bytes(signed_bytes))
    return fields | {"pow": compute_proof_of_work(signed_bytes), "sig": signature}


class Vote(NamedTuple):
    voter: KeyPair
    choice: str = "yes"
    counter: int = 0
    timestamp: int = NOW_MS
    domain: str | None = None  # None selects the voter's domain in the charter.


TWO_YES_VOTES = (Vote(ANN), Vote(BOB))


def sign_ballot(vote, proposal_digest):
    body = {
        "proposal": proposal_digest,
        "vote": vote.choice,
        "counter": vote.counter,
        "domain": vote.domain or MEMBER_DOMAINS.get(vote.voter, "x"),
        "reason": None,
    }
    return sign_record(vote.voter, f"vera/ballot/{proposal_digest[:32]}", body, ts=vote.timestamp)


def build_decision(
    first_charter=FIRST_CHARTER,
    *,
    current_charter=None,
    votes=TWO_YES_VOTES,
    rule_name="main",
    value=ACTION_VALUE,
    is_private=False,
    body_overrides=None,
    proposer=ANN,
):
    """Return a proposal by `proposer`, with its action and its ballots."""
    council_id = compute_digest(first_charter)
    charter_digest = compute_digest(current_charter) if current_charter else council_id
    salt = encode_base64url(bytes(32)) if is_private else None
    action = {"kind": "vera/action", "salt": salt, "value": value}
    body = {
        "council": council_id,
        "charter": charter_digest,
        "rule": rule_name,
        "title": "Ship",
        "action": compute_digest(action),
        "sealed": "0" * 64 if is_private else None,
        "nonce": "0" * 32,
        **(body_overrides or {}),
    }
    if rule_name == "amend":
        topic = f"vera/amendment/{charter_digest[:32]}"
    else:
        topic = f"vera/proposal/{council_id[:32]}"
    proposal = sign_record(proposer, topic, body, expires=PROPOSAL_EXPIRES_AT)
    ballots = [sign_ballot(vote, compute_record_digest(proposal)) for vote in votes]
    return {"proposal": proposal, "action": action, "ballots": ballots}


def build_amendment(**decision_options):
    return build_decision(rule_name="amend", value=SECOND_CHARTER, **decision_options)


def seal_attestation(attestation, sealer=ANN, **overrides):
    """Return a copy of `attestation` with `overrides` applied, and a valid seal."""
    fields = attestation | {"sealer": sealer.key} | overrides
    return fields | {"sig": sealer.sign_json(omit_members(fields, "action", "sig"))}


def build_attestation(
    first_charter=FIRST_CHARTER,
    *,
    reason="approved",
    approval_count=2,
    amendments=(),
    **decision_options,
):
    """Return an attestation whose stated result has `reason` and `approval_count`."""
    result = {
        "approved": reason == "approved",
        "reason": reason,
        "approvals": approval_count,
        "electorate_size": len(MEMBER_DOMAINS),
    }
    fields = {
        "v": 1,
        "kind": "vera/attestation",
        "council": compute_digest(first_charter),
        "charter": first_charter,
        "amendments": list(amendments),
        "result": result,
        "inclusion": None,
        "sealed_at": NOW_MS,
        **build_decision(first_charter, **decision_options),
    }
    return seal_attestation(fields)


APPROVAL = build_attestation()
# Options of `build_attestation` for a denial that is not final.
DENIAL_OPTIONS = {"reason": "threshold_failed", "approval_count": 1, "votes": [Vote(ANN)]}


def count_left_leaves(leaf_count):
    """Return the largest power of two that is less than `leaf_count`."""
    return 1 << ((leaf_count - 1).bit_length() - 1)


def compute_merkle_root(leaves):
    if len(leaves) == 1:
        return compute_sha256(b"\x00" + leaves[0])
    split_index = count_left_leaves(len(leaves))
    left_root = compute_merkle_root(leaves[:split_index])
    right_root = compute_merkle_root(leaves[split_index:])
    return compute_sha256(b"\x01" + left_root + right_root)


def compute_inclusion_path(leaves, index):
    if len(leaves) == 1:
        return []
    split_index = count_left_leaves(len(leaves))
    left_leaves, right_leaves = leaves[:split_index], leaves[split_index:]
    if index < split_index:
        return [*compute_inclusion_path(left_leaves, index), compute_merkle_root(right_leaves)]
    right_path = compute_inclusion_path(right_leaves, index - split_index)
    return [*right_path, compute_merkle_root(left_leaves)]


def sign_checkpoint(leaves, cosigner):
    """Return RELAY's checkpoint. `cosigner`, if given, signs under the name and id of WITNESS."""
    origin = f"vera/{RELAY.key}"
    text = f"{origin}\n{len(leaves)}\n{encode_base64(compute_merkle_root(leaves))}\n"
    key_id = compute_sha256(f"{origin}\n\x01".encode() + RELAY.public_bytes)[:4]
    note = f"{text}\n— {origin} {encode_base64(key_id + RELAY.sign_bytes(text.encode()))}\n"
    if cosigner is not None:
        timestamp = 7
        signature = cosigner.sign_bytes(f"cosignature/v1\ntime {timestamp}\n{text}".encode())
        note += f"— witness {encode_base64(WITNESS_KEY_ID + timestamp.to_bytes(8) + signature)}\n"
    return note


def add_inclusion_proofs(attestation, cosigner=None, preceding_count=2, following_count=0):
    """Return a copy of `attestation` with an inclusion proof for each record.

    The log has `preceding_count` leaves before the records and `following_count` after them.
    """
    lines = [rfc8785.dumps(record) for record in (attestation["proposal"], *attestation["ballots"])]
    leaves = [b"earlier"] * preceding_count + lines + [b"later"] * following_count
    proofs = []
    for index in range(preceding_count, preceding_count + len(lines)):
        path = compute_inclusion_path(leaves, index)
        proofs.append({"index": index, "hashes": [encode_base64(node) for node in path]})
    inclusion = {"checkpoint": sign_checkpoint(leaves, cosigner), "proofs": proofs}
    return seal_attestation(attestation, inclusion=inclusion)


def recount_attestation(attestation, **options):
    options = {"council": attestation["council"], "at": NOW_MS} | options
    return recount(json.dumps(attestation).encode(), **options)


def generate_mutations(value):
    """Yield copies of `value` in which one nested value is replaced by one of another type."""
    yield from (None, True, -1, 1e300, "é", [[]], {"x": {}})
    if isinstance(value, dict):
        for name, member in value.items():
            for mutation in generate_mutations(member):
                yield value | {name: mutation}
    elif isinstance(value, list) and value:
        first_item, *other_items = value
        for mutation in generate_mutations(first_item):
            yield [mutation, *other_items]
