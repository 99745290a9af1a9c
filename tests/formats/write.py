"""Writes a commons in today's formats, and `spec/vectors.json`. Its keys protect nothing.

    python tests/formats/write.py tests/formats/N

Run it into a new folder when a format changes. An older folder is never written again.
"""

import json
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

from vera import AwaitingAssent, Level, Node
from vera.policy.config import GateConfig
from vera.system.clock import get_time_ms
from vera.wire.canonical import encode_canonical, encode_indented
from vera.wire.envelope import Draft, sign_draft
from vera.wire.keys import Signer
from vera_tools.local_relay import LocalRelay

CHARTER = """name = "ops"
proposers = ["gate"]
members.me = { key = "you", domain = "human" }
rules.deploy = { threshold = "1" }"""


def write_commons(directory):
    with ExitStack() as stack:
        relay = stack.enter_context(LocalRelay(directory / "node", "--private"))
        node, gate = (stack.enter_context(Node(directory / name)) for name in ("node", "gate"))
        gate.join(node.members.invite().link.text())
        node.allow(gate.key, Level.POSTER, "gate")
        council = node.councils.create(CHARTER).council
        guard = stack.enter_context(gate.open_gate(GateConfig(council, {"tool": "deploy"}, 0), {}))
        for number in (1, 2):
            with suppress(AwaitingAssent):
                guard.authorize_call("tool", {"n": number})
        pending, proposal = (decision.proposal.digest for decision in node.proposals())
        node.vote(proposal, "yes")
        guard.finish_call(guard.start_call(guard.authorize_call("tool", {"n": 1})), "succeeded")
        read = gate.post({"text": "read"}, idempotency_key="first").id
        gate.post({"text": "private"}, to=[node.key], reply_to=read)
        (directory / "attestation.json").write_bytes(encode_indented(node.attest(proposal)))
        (directory / "trail.json").write_bytes(encode_indented(node.trails.export_trail(proposal)))
        node.ack(read)
        node.search("read")
        node.post("unsent", push=False)
        facts = {"council": council, "proposal": proposal, "pending": pending, "read": read}
        facts |= {"at": get_time_ms(), "gate": gate.key, "relay": relay.key}
        checkpoint = str(node.status().relays[0].checkpoint)
    (directory / "facts.json").write_bytes(encode_indented(facts))
    for lock in (*directory.rglob("lock"), *directory.rglob("*.lock")):
        lock.unlink()
    for cache in (*directory.rglob("index.sqlite"), *directory.rglob("search.sqlite")):
        cache.unlink()
    return facts, checkpoint


def write_vectors(directory, facts, checkpoint):
    signer, link, envelopes = Signer(bytes(range(32))), None, []
    bodies = (
        {"text": "hello"},
        {"é": 0.1, "\uff01": 1e21, "😀": [False, None, "\n"], "10": 1, "9": 2},
    )
    for seq, body in enumerate(bodies, 1):
        envelope = sign_draft(
            Draft("announce", "vectors", body), signer, seq, link, 1_800_000_000_000
        )
        link = envelope.link
        about = {"signed": envelope.signed_bytes.decode(), "id": envelope.id, "link": link}
        envelopes.append({"line": envelope.line.decode(), "reason": None, **about})
    for change, reason in [
        ({"sig": json.loads(envelopes[0]["line"])["sig"]}, "bad_sig"),
        ({"pow": "x" * 33}, "bad_pow"),
        ({"id": envelope.id}, "bad_shape"),
        ({"seq": 0}, "bad_seq"),
        ({"type": "order"}, "bad_type"),
    ]:
        envelopes.append(
            {"line": encode_canonical(envelope.fields | change).decode(), "reason": reason}
        )
    verdicts = [
        {"council": facts["council"], "at": facts["at"], "reason": "approved"},
        {"council": facts["council"], "at": facts["at"] + 10**8, "reason": "proposal_expired"},
        {"council": facts["council"], "at": facts["at"] - 10**8, "reason": "future_date"},
        {"council": "0" * 64, "at": facts["at"], "reason": "wrong_council"},
    ]
    vectors = {
        "v": 1,
        "key": {"seed": signer.seed.hex(), "key": signer.key},
        "envelopes": envelopes,
        "log": {
            "relay": facts["relay"],
            "lines": (directory / "node/relay/log.jsonl").read_text().splitlines(),
            "checkpoint": checkpoint,
        },
        "attestation": {
            "file": json.loads((directory / "attestation.json").read_text()),
            "verdicts": verdicts,
        },
    }
    (Path(__file__).parents[2] / "spec" / "vectors.json").write_bytes(encode_indented(vectors))


if __name__ == "__main__":
    target = Path(sys.argv[1])
    target.mkdir()
    write_vectors(target, *write_commons(target))
