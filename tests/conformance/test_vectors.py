"""Test vectors from other implementations and from the RFCs."""

import json
import shutil

import pytest

from support.peers import import_envelopes
from vera import Level, Node
from vera.errors import Invalid
from vera.transparency.merkle import Frontier
from vera.trust import retraction
from vera.wire import keys
from vera.wire.canonical import encode_canonical, parse_json
from vera.wire.discovery import verify_discovery
from vera.wire.envelope import verify_envelope


@pytest.fixture
def load_vector(vectors):
    return lambda relative_path: json.loads((vectors / relative_path).read_bytes())


@pytest.fixture
def envelope_cases(load_vector):
    return load_vector("agent-commons/envelopes.json")["cases"]


def describe_verification(wire_text):
    """Return the result of verifying an envelope, in the format of the vectors."""
    try:
        envelope = verify_envelope(wire_text.encode("utf-8", "surrogatepass"))
    except Invalid:
        return {"accept": False}
    return {"accept": True, "id": envelope.id}


def get_error_kind(verify_value, value):
    with pytest.raises(Invalid) as exception_info:
        verify_value(value)
    return exception_info.value.kind


def select_fields(value, field_names):
    return {name: value[name] for name in field_names}


def test_envelope_verification_matches_vectors(envelope_cases):
    for case in envelope_cases:
        assert describe_verification(case["wire"]) == case["vera"], case["name"]


def test_canonical_line_keeps_envelope_id(envelope_cases):
    accepted_cases = [case for case in envelope_cases if case["vera"]["accept"]]
    for case in accepted_cases:
        line = verify_envelope(case["wire"].encode()).line
        assert line == encode_canonical(parse_json(line))
        assert verify_envelope(line).id == case["vera"]["id"]


def test_rejection_reasons_match_other_implementation(envelope_cases):
    rejected_cases = [
        case for case in envelope_cases if not case["ok"] and not case["vera"]["accept"]
    ]
    assert len(rejected_cases) > 15
    for case in rejected_cases:
        expected_kind = "bad_shape" if case["name"] == "id_field_added_only" else case["reason"]
        assert get_error_kind(verify_envelope, case["wire"].encode()) == expected_kind, case["name"]


def test_size_limits_match_vectors(load_vector):
    for case in load_vector("agent-commons/size-limits.json")["cases"]:
        line = case["wire_template"].replace("@PAD@", "x" * case["pad"]).encode()
        if case["ok"] and not case["policy_blocked"]:
            assert verify_envelope(line).id == case["id"]
        else:
            assert get_error_kind(verify_envelope, line) == "too_large"


def test_discovery_verification_matches_vectors(load_vector):
    for case in load_vector("agent-commons/discovery.json")["cases"]:
        expected = case["verdict"]
        if expected["ok"]:
            assert verify_discovery(case["doc"]).key == expected.get("agentId"), case["name"]
        else:
            assert get_error_kind(verify_discovery, case["doc"]) == expected["reason"], case["name"]


@pytest.mark.parametrize("name", ["arrays", "french", "structures", "unicode", "values", "weird"])
def test_canonical_json_matches_rfc_8785(vectors, name):
    input_json = (vectors / "rfc8785" / "input" / f"{name}.json").read_bytes()
    expected_json = (vectors / "rfc8785" / "output" / f"{name}.json").read_bytes()
    assert encode_canonical(parse_json(input_json)) == expected_json


def test_signatures_match_rfc_8032(load_vector):
    for case in load_vector("rfc8032/ed25519.json"):
        signer = keys.Signer(bytes.fromhex(case["seed_hex"]))
        message = bytes.fromhex(case["message_hex"])
        signature = bytes.fromhex(case["signature_hex"])
        assert keys.decode_base64url(signer.key).hex() == case["public_hex"]
        assert signer.sign(message) == signature
        assert keys.is_signed(signer.key, message, signature)
        assert not keys.is_signed(signer.key, message + b"x", signature)


def test_merkle_roots_match_rfc_6962(load_vector):
    vector = load_vector("rfc6962/roots.json")
    [expected_roots] = [value for name, value in vector.items() if name.startswith("root")]
    tree = Frontier()
    roots = [tree.root.hex()]
    for leaf_hex in vector["leaves_hex"]:
        tree.extend([bytes.fromhex(leaf_hex)])
        roots.append(tree.root.hex())
    assert roots == expected_roots


@pytest.mark.parametrize("admin_set_index", [0, 1])
@pytest.mark.parametrize("is_reversed", [False, True])
class TestRetractions:
    """The vectors give the expected results of one log under two sets of admins."""

    @pytest.fixture
    def expected(self, load_vector, admin_set_index):
        return load_vector("agent-commons/log.expected.json")["folds"][admin_set_index]

    @pytest.fixture
    def reader(self, vectors, load_vector, node, expected, is_reversed):
        lines = (vectors / "agent-commons/log.jsonl").read_bytes().splitlines()
        if is_reversed:
            lines.reverse()
        reader = node()
        import_envelopes(reader, lines)
        for sender in load_vector("agent-commons/log.expected.json")["keys"].values():
            key = sender["agentId"]
            reader.allow(key, Level.ADMIN if key in expected["admins"] else Level.MODERATOR)
        return reader

    def test_inbox_omits_retracted_messages(self, reader, expected, is_reversed):
        message_ids = [message.id for message in reader.inbox(100).messages]
        if is_reversed:
            message_ids.reverse()
        assert message_ids == expected["inbox_ids"]

    def test_retracted_message_names_its_retraction(self, reader, expected):
        messages = reader.inbox(100, withdrawn=True).messages
        withdrawals = {
            message.id: vars(message.withdrawn) for message in messages if message.withdrawn
        }
        assert withdrawals == {
            record["target"]: select_fields(record, ["id", "by", "role", "at"])
            for record in expected["retracted"]
        }

    def test_unauthorized_retraction_has_expected_reason(self, reader, expected):
        policy = reader.node_directory.get_policy()
        for refusal in expected["refused"]:
            target = reader.node_directory.lookup.find_envelope(refusal["target"])
            reason = retraction.get_refusal_reason(refusal["by"], target, policy.get_level)
            assert reason == refusal["reason"]


def test_bundle_of_other_implementation_imports_completely(vectors, load_vector, node):
    reader = node()
    with open(vectors / "agent-commons/export-bundle.json", "rb") as bundle:
        counts = reader.import_from(bundle)
    assert counts.accepted == 60
    assert counts.rejected == 0
    for envelope_id in load_vector("agent-commons/log.expected.json")["ids"]:
        assert reader.node_directory.lookup.find_envelope(envelope_id), envelope_id


class TestNodeDirectoryOfOtherImplementation:
    @pytest.fixture
    def expected(self, load_vector):
        return load_vector("agent-commons/node-dir.expected.json")

    @pytest.fixture
    def directory(self, vectors, tmp_path):
        """A writable copy, which is also the directory of `cli()`."""
        directory = tmp_path / "node"
        directory.mkdir()
        for path in (vectors / "agent-commons/node-dir").iterdir():
            shutil.copyfile(path, directory / path.name)
        return directory

    @pytest.mark.usefixtures("directory")
    def test_verify_reports_expected_fields(self, cli, expected):
        report = cli()("verify")
        assert select_fields(report, expected["verify"]) == expected["verify"]

    @pytest.mark.slow
    @pytest.mark.usefixtures("directory")
    def test_peers_reports_expected_fields(self, cli, expected):
        field_names = ["agentId", "short", "messages", "lastTs", "self", "level"]
        peers = [select_fields(peer, field_names) for peer in cli()("peers")["peers"]]
        assert peers == [select_fields(peer, field_names) for peer in expected["peers"]]

    def test_inbox_applies_allow_list(self, directory):
        with Node(directory) as node:
            inbox = node.inbox()
        assert len(inbox.messages) == 3
        assert inbox.held == 5

    def test_post_continues_existing_chain(self, directory):
        original_log = (directory / "log.jsonl").read_bytes()
        with Node(directory) as node:
            assert node.post("next").seq == 4
            assert node.verify().findings.total_count == 0
        assert (directory / "log.jsonl").read_bytes().startswith(original_log)
