"""The schemas in spec/schemas accept what vera writes, and reject mutations of it."""

import copy
import json
from collections import defaultdict
from contextlib import ExitStack

import pytest
from jsonschema import Draft202012Validator
from referencing import Registry, Resource

from support.councils import LiveCouncil
from support.gates import GateHarness
from support.paths import REPOSITORY_DIRECTORY
from support.peers import send_request
from vera import Level, Node
from vera_tools.local_relay import LocalRelay

SCHEMA_DIRECTORY = REPOSITORY_DIRECTORY / "spec" / "schemas"
SCHEMAS = {path.stem: json.loads(path.read_bytes()) for path in SCHEMA_DIRECTORY.glob("*.json")}
REGISTRY = Registry().with_resources(
    (f"{name}.json", Resource.from_contents(schema)) for name, schema in SCHEMAS.items()
)
RECORD_KINDS = ("proposal", "ballot", "mint", "delegation", "revocation", "receipt")
DIGEST = "0" * 64
DELETE = sentinel("DELETE")

# For each schema: the path of a member, and a value that makes the instance invalid.
MUTATIONS = {
    "envelope": [
        ("id", "x"),
        ("seq", 0),
        ("from", "A" * 42 + "B"),
        ("type", "x"),
        ("body", DELETE),
    ],
    "record": [
        ("extra", 1),
        ("prev", DELETE),
        ("prev", DIGEST + "\n"),
        ("refs", ["a"]),
        ("v", True),
    ],
    "discovery": [
        ("sig", DELETE),
        ("identity", None),
        ("pow.bits", 33),
        ("endpoints.messages", DELETE),
    ],
    "permit": [("type", "x"), ("seq", 1.5), ("sig", DELETE), ("issuer", "ana")],
    "profile": [("body.name", ""), ("body.skills", ["C"]), ("body.skills", ["c"] * 17)],
    "charter": [("epoch", 0.5), ("rules", {}), ("rules.deploy.threshold", "01/2"), ("x", 1)],
    "action": [("salt", "short"), ("value", DELETE)],
    "proposal": [("expires", DELETE), ("body.title", ""), ("topic", f"vera/ballot/{DIGEST[:32]}")],
    "ballot": [("expires", 1), ("body.vote", "maybe"), ("body.reason", DELETE), ("topic", None)],
    "passkey-ballot": [("body.ballot.seat", "ana"), ("body.assertion.signature", DELETE)],
    "attestation": [("ballots.0.body.counter", "0"), ("charter.parent", DIGEST), ("inclusion", {})],
    "call": [("arguments", []), ("caller", None)],
    "capability": [("uses", 10_001), ("arguments.to", {})],
    "limits": [("to.any", True), ("to", {"optional": True}), ("to.like", "x")],
    "mint": [("expires", DELETE), ("body.capability", DIGEST[:32])],
    "delegation": [("body.uses", 0), ("body.arguments", None)],
    "revocation": [("body.root", DELETE), ("expires", 1)],
    "receipt": [("body.event", "ran"), ("body.use", "x"), ("body.chain", [1])],
    "trail": [("attestation.action", None), ("receipts.0.body.tool", 1), ("mint", {})],
}


def list_validation_errors(schema_name, instance):
    validator = Draft202012Validator(SCHEMAS[schema_name], registry=REGISTRY)
    return [f"{error.json_path}: {error.message}" for error in validator.iter_errors(instance)]


def apply_mutation(instance, path, replacement):
    """Return a copy of `instance` with `replacement` at the dotted `path`."""
    mutated_instance = copy.deepcopy(instance)
    *parent_keys, last_key = (int(key) if key.isdigit() else key for key in path.split("."))
    parent = mutated_instance
    for key in parent_keys:
        parent = parent[key]
    if replacement is DELETE:
        del parent[last_key]
    else:
        parent[last_key] = replacement
    return mutated_instance


def fetch_discovery(relay):
    return send_request(relay, "/.well-known/agent-commons.json").json


def execute_single_call(gate):
    """Return the digest of the call's proposal."""
    proposal_digest = gate.approve_call(to="ops")
    assert gate.attempt_call(to="ops") == "ran"
    return proposal_digest


def use_standing_capability(council, gate):
    """Mint, delegate, use and revoke a capability, and return its id."""
    capability_id = gate.grant_standing_capability()
    council.bot.sync()
    capabilities = council.bot.capabilities
    delegation_id = capabilities.delegate_capability(capability_id, council.bot2.key, uses=1).digest
    assert gate.present_capability(delegation_id, council.bot2, to="dev") == "allowed"
    assert gate.present_capability(delegation_id, council.bot2, to="nobody") != "allowed"
    capabilities.revoke_capability(delegation_id)
    council.gate.sync()
    return capability_id


def attest_after_amendment(council):
    """Return an attestation that has an amendment and inclusion proofs."""
    amended_charter = council.toml.replace("1/2", "1/3")
    amendment = council.ana.councils.propose_amendment(council.id, amended_charter)
    council.approve_proposal(amendment.posted.digest)
    council.bot.sync()
    proposal_digest = council.propose({"release": 1.4})
    council.approve_proposal(proposal_digest)
    council.ana.sync()
    decision = council.ana.councils.get_decision(proposal_digest)
    attestation = council.ana.attestations.seal_decision(decision, disclose=False, prove=True)
    assert attestation["amendments"]
    assert attestation["inclusion"]
    return attestation


def group_log_by_schema(lines):
    """Return the envelopes of a log, and the objects that they contain, by schema name."""
    instances = defaultdict(list)
    for line in lines:
        envelope = json.loads(line)
        instances["envelope"].append(envelope)
        kind = envelope["topic"].split("/")[1]
        if kind == "amendment":
            kind = "proposal"
        if kind in RECORD_KINDS:
            instances["record"].append(envelope)
            instances[kind].append(envelope)
        elif kind == "profile":
            instances["profile"].append(envelope)
        elif kind == "permit":
            instances["permit"] += envelope["body"]["permits"]
        elif kind == "document":
            # Every document in this scenario has one part. An encrypted action has no `kind`.
            document = json.loads(envelope["body"]["text"])
            if "kind" in document:
                instances[document["kind"].removeprefix("vera/")].append(document)
    return instances


def generate_instances(council, root):
    """Write every kind of object with `council` and `root`, and return them by schema name."""
    root.members.invite(name="job", uses=2)
    root.members.apply_change(root.members.plan_rename("you", "owner"))
    council.bot.set_profile("Zoë", ["c++", "python"])
    gate = GateHarness(council)
    call_id = execute_single_call(gate)
    capability_id = use_standing_capability(council, gate)
    call_trail = council.gate.trails.export_trail(call_id)
    capability_trail = council.gate.trails.export_trail(capability_id)
    undisclosed_attestation = council.gate.attest(call_id)
    amended_attestation = attest_after_amendment(council)
    root.members.apply_change(root.members.plan_grant(council.ci.key, Level.MODERATOR))
    root.members.apply_change(root.members.plan_revoke(council.bot2.key))

    instances = group_log_by_schema(send_request(council.relay, "/log").body.splitlines())
    capability = capability_trail["attestation"]["action"]["value"]
    instances["attestation"] += [undisclosed_attestation, amended_attestation]
    instances["trail"] = [call_trail, capability_trail]
    instances["call"] = [call_trail["attestation"]["action"]["value"]]
    instances["capability"] = [capability]
    instances["limits"] = [capability["arguments"]]
    instances["discovery"] = [fetch_discovery(council.relay)]
    passkey_vectors = json.loads((SCHEMA_DIRECTORY.parent / "passkey-vectors.json").read_bytes())
    passkey_attestation = passkey_vectors["attestations"][0]["attestation"]
    instances["passkey-ballot"] = passkey_attestation["ballots"]
    instances["charter"].append(passkey_vectors["charter"])
    instances["attestation"].append(passkey_attestation)
    return dict(instances)


@pytest.fixture(scope="module")
def instances_by_schema(tmp_path_factory):
    directory = tmp_path_factory.mktemp("schemas")
    with ExitStack() as stack:
        relay = stack.enter_context(LocalRelay(directory / "server", "--public"))
        root = stack.enter_context(Node(directory / "server"))

        def create_member(name):
            member = stack.enter_context(Node(directory / name))
            member.join(root.members.invite().link.text())
            return member

        return generate_instances(LiveCouncil(relay, create_member), root)


def test_schemas_are_valid_json_schemas():
    for schema in SCHEMAS.values():
        Draft202012Validator.check_schema(schema)


def test_every_schema_has_mutations():
    assert SCHEMAS.keys() == {"common", *MUTATIONS}


@pytest.mark.slow
def test_scenario_writes_every_permit_type(instances_by_schema):
    permit_types = {permit["type"] for permit in instances_by_schema["permit"]}
    assert permit_types == {"invite", "multi-invite", "grant", "revoke", "name"}


@pytest.mark.slow
@pytest.mark.parametrize("schema_name", MUTATIONS)
def test_schema_accepts_written_instances(instances_by_schema, schema_name):
    for instance in instances_by_schema[schema_name]:
        assert list_validation_errors(schema_name, instance) == []


@pytest.mark.slow
@pytest.mark.parametrize("schema_name", MUTATIONS)
def test_schema_rejects_mutated_instance(instances_by_schema, schema_name):
    instance = instances_by_schema[schema_name][0]
    for path, replacement in MUTATIONS[schema_name]:
        mutated_instance = apply_mutation(instance, path, replacement)
        assert list_validation_errors(schema_name, mutated_instance), path


@pytest.mark.parametrize(
    "access_flag", ["--private", pytest.param("--public", marks=pytest.mark.slow)]
)
def test_discovery_schema_accepts_access_mode(start_relay, access_flag):
    assert list_validation_errors("discovery", fetch_discovery(start_relay(access_flag))) == []
