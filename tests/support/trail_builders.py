"""Trails for the tests of vera-recount, built from spec/gate.md without the `vera` package."""

import itertools
import json

from support.attestation_builders import (
    ANN,
    HOUR_MS,
    NOW_MS,
    KeyPair,
    build_attestation,
    compute_digest,
    compute_record_digest,
    sign_record,
)
from vera_recount import recount

GATE = KeyPair("gate")
HOLDER = KeyPair("holder")
DELEGATE = KeyPair("delegate")
UPSTREAM = {"function": "bank.pay"}
ARGUMENTS = {"amount": 5}
UNRESTRICTED_LIMITS = {"amount": {"any": True}}
CAPABILITY_EXPIRES_AT = NOW_MS + 100 * HOUR_MS
UNKNOWN_DIGEST = "f" * 64

# Tests that choose a `seq` use values below 100.
_default_seqs = itertools.count(100)


class TrailBuilder:
    """The attestation of one capability, with methods that sign the records that refer to it."""

    def __init__(self, action_value, gate, **attestation_options):
        self.gate = gate
        self.attestation = build_attestation(value=action_value, **attestation_options)
        self.council_id = self.attestation["council"]
        self.root_id = compute_record_digest(self.attestation["proposal"])
        self._salt = self.attestation["action"]["salt"] or "salt"
        is_standing = action_value["kind"] == "vera/capability"
        self.mint = self.sign_mint() if is_standing else None

    def sign_mint(self, sender=None, body_overrides=None, topic=None, **header_overrides):
        body = {"capability": self.root_id, **(body_overrides or {})}
        topic = topic or f"vera/mint/{self.council_id[:32]}"
        header = {"expires": CAPABILITY_EXPIRES_AT, **header_overrides}
        return sign_record(sender or self.gate, topic, body, **header)

    def sign_delegation(self, sender=HOLDER, expires=CAPABILITY_EXPIRES_AT, **body_overrides):
        body = {
            "root": self.root_id,
            "parent": self.root_id,
            "holder": DELEGATE.key,
            "arguments": UNRESTRICTED_LIMITS,
            "uses": 1,
            **body_overrides,
        }
        return sign_record(sender, f"vera/delegation/{self.root_id[:32]}", body, expires=expires)

    def sign_revocation(self, sender, seq=2, ts=NOW_MS, **body_overrides):
        body = {"root": self.root_id, "capability": self.root_id, **body_overrides}
        return sign_record(sender, f"vera/revocation/{self.root_id[:32]}", body, seq=seq, ts=ts)

    def salt_arguments(self, arguments=ARGUMENTS):
        return {"salt": self._salt, "value": arguments}

    def sign_receipt(
        self, event="started", *, seq=None, ts=NOW_MS, sender=None, topic=None, **body_overrides
    ):
        body = {
            "event": event,
            "reason": "allowed",
            "caller": HOLDER.key,
            "tool": "pay",
            "bundle": compute_digest(UPSTREAM),
            "arguments": compute_digest(self.salt_arguments()),
            "chain": [self.root_id],
            "use": None,
            **body_overrides,
        }
        topic = topic or f"vera/receipt/{self.root_id[:32]}"
        return sign_record(sender or self.gate, topic, body, seq=seq or next(_default_seqs), ts=ts)

    def sign_outcome(self, event, started_receipt, **options):
        return self.sign_receipt(event, use=compute_record_digest(started_receipt), **options)

    def sign_delegated_receipt(self, delegation, **options):
        """Return a `started` receipt for a call by DELEGATE under `delegation`."""
        chain = [compute_record_digest(delegation), self.root_id]
        options = {"caller": DELEGATE.key, "chain": chain} | options
        return self.sign_receipt(**options)

    def build_trail(self, *receipts, sealer=ANN, **overrides):
        fields = {
            "v": 1,
            "kind": "vera/trail",
            "attestation": self.attestation,
            "mint": self.mint,
            "delegations": [],
            "revocations": [],
            "receipts": list(receipts),
            "arguments": [],
            **overrides,
        }
        return fields | {"sig": sealer.sign_json(fields)}


def propose_call(value_overrides=None, gate=ANN, is_private=True, **attestation_options):
    """Return the builder for a single call. ANN is the proposer, and so the default `gate`."""
    value = {
        "kind": "vera/call",
        "gate": gate.key,
        "upstream": UPSTREAM,
        "caller": HOLDER.key,
        "tool": "pay",
        "arguments": ARGUMENTS,
        **(value_overrides or {}),
    }
    return TrailBuilder(value, gate, is_private=is_private, **attestation_options)


def propose_standing_capability(value_overrides=None, **attestation_options):
    value = {
        "kind": "vera/capability",
        "gate": GATE.key,
        "bundle": compute_digest(UPSTREAM),
        "holder": HOLDER.key,
        "tool": "pay",
        "arguments": {"amount": {"maximum": 10}},
        "uses": 2,
        "expires": CAPABILITY_EXPIRES_AT,
        **(value_overrides or {}),
    }
    return TrailBuilder(value, GATE, **attestation_options)


CALL = propose_call()
STANDING = propose_standing_capability()
STARTED = STANDING.sign_receipt()
SUCCEEDED = STANDING.sign_outcome("succeeded", STARTED)
NOT_RUN = STANDING.sign_outcome("not_run", STARTED)
DELEGATION = STANDING.sign_delegation()


def recount_trail(trail, **options):
    """Verify `trail` long after its approval expired, for the council and gate that it names."""
    attestation = trail.get("attestation") or STANDING.attestation
    action = attestation["action"] or STANDING.attestation["action"]
    default_options = {
        "council": attestation["council"],
        "gate": action["value"].get("gate", GATE.key),
        "at": NOW_MS + 1000 * HOUR_MS,
    }
    return recount(json.dumps(trail).encode(), **(default_options | options))
