"""Writes the fixtures in this directory. It runs under release 0.1.0 (commit acf598f) only.

    python capture.py OUTPUT_DIRECTORY

The keys protect nothing. Each subdirectory has a `facts.json` with the values that tests expect.
"""

import json
import shutil
import subprocess
import sys
import urllib.request
from contextlib import ExitStack
from pathlib import Path

from vera.admission.applying import Application
from vera.clock import now_ms
from vera.council.capability import caller_token
from vera.gate.config import GateConfig
from vera.gate.guard import Guard
from vera.identity import Identity
from vera.log.checkpoint import Checkpoint

from bench.postgres import LocalPostgres
from vera import Level, Node, limits
from vera.gate.trail import export_trail
from vera.wire.canonical import file_bytes
from vera.wire.keys import Signer
from vera_tools.local_relay import LocalRelay

LIFETIME_MS = limits.PROPOSAL_MAX_MS
DISPOSABLE_FILES = ("lock", "*.lock", "index.sqlite*", "search.sqlite*")


class LocalWitness(LocalRelay):
    command = "witness"


def format_charter(name, members, proposers=()):
    lines = [f'name = "{name}"', f"proposers = {json.dumps(list(proposers))}"]
    for member_name, node in members.items():
        lines.append(f'members.{member_name} = {{ key = "{node.key}", domain = "human" }}')
    lines.append('rules.deploy = { threshold = "1" }')
    lines.append('rules.amend = { threshold = "1" }')
    return "\n".join(lines)


def start_pair(stack, directory, first_name, second_name):
    """Start a private relay in the first node's directory, and invite the second node."""
    stack.enter_context(LocalRelay(directory / first_name, "--private"))
    first = stack.enter_context(Node(directory / first_name))
    second = stack.enter_context(Node(directory / second_name))
    second.join(first.members.invite().link.text())
    first.allow(second.key, Level.POSTER, second_name)
    return first, second


def capture_relay(stack, directory, *options):
    relay = stack.enter_context(LocalRelay(directory / "server", *options))
    root = stack.enter_context(Node(directory / "server"))
    root.post("first")
    root.post("second")
    root.sync()
    applicant = stack.enter_context(Node(directory.parent / "scratch" / directory.name))
    with applicant.courier.line(relay.url) as line:
        application = Application(applicant.home, line).advance(None, "a note", 0)
    return {
        "relay": relay.key,
        "root": root.key,
        "checkpoint": str(root.status().relays[0].checkpoint),
        "applicant": applicant.key,
        "request": application.request,
        "at": now_ms(),
    }


def capture_postgres(stack, directory):
    server = stack.enter_context(LocalPostgres())
    url = server.new_database()
    facts = capture_relay(stack, directory, "--database", url)
    command = [server.programs() / "pg_dump", "--no-owner", "--no-privileges", "--inserts", url]
    dump = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    # Comments and psql meta-commands depend on the version of pg_dump.
    lines = [line for line in dump.splitlines() if line and not line.startswith(("--", "\\"))]
    (directory / "dump.sql").write_text("\n".join(lines) + "\n")
    return facts


def capture_witness(stack, directory):
    signer = Signer(bytes(32))
    witness = stack.enter_context(LocalWitness(directory, f"--log={signer.key}"))
    checkpoint = Checkpoint.sign(signer, 3, bytes(32))
    body = f"old 0\n\n{checkpoint}".encode()
    urllib.request.urlopen(f"{witness.url}/add-checkpoint", body).close()
    return {"witness": witness.key, "log": signer.key, "checkpoint": str(checkpoint)}


def capture_locked(stack, directory):
    identity = Identity(directory)
    identity.lock("fixture passphrase")
    return {"key": identity.key, "passphrase": "fixture passphrase"}


def capture_capability(stack, directory):
    ana, gate = start_pair(stack, directory, "ana", "gate")
    council = ana.councils.create(format_charter("ops", {"ana": ana}, [gate.key])).council
    guard = stack.enter_context(Guard(gate, GateConfig(council, {"restart": "deploy"}, 0), {}))
    proposal = ana.capabilities.propose(
        council,
        "deploy",
        gate=gate.key,
        bundle=guard.books.bundle,
        holder=ana.key,
        tool="restart",
        arguments={"service": {"one_of": ["api", "web"]}},
        uses=5,
        lifetime_ms=LIFETIME_MS,
    ).digest
    ana.vote(proposal, "yes")
    gate.sync()
    guard.mint()
    token = caller_token(ana.home.signer, gate.key, now_ms() + 10**7)
    for service, outcome in (("api", "succeeded"), ("web", "failed")):
        guard.finish(guard.start(guard.assent("restart", {"service": service}, token)), outcome)
    gate.sync()
    ana.sync()
    (directory / "trail.json").write_bytes(file_bytes(export_trail(gate, proposal)))
    return {"council": council, "proposal": proposal, "gate": gate.key, "at": now_ms()}


def start_council(stack, directory):
    ana, bo = start_pair(stack, directory, "ana", "bo")
    members = {"ana": ana, "bo": bo}
    council = ana.councils.create(format_charter("ops", members)).council
    bo.councils.trust(council)
    return members, council


def propose_amendment(node, council, charter):
    return node.councils.amend(council, charter, lifetime_ms=LIFETIME_MS).posted.digest


def capture_amended(stack, directory):
    members, council = start_council(stack, directory)
    ana = members["ana"]
    amendment = propose_amendment(ana, council, format_charter("ops-amended", members))
    for member in members.values():
        member.vote(amendment, "yes")
    proposal = ana.councils.propose(
        council, "deploy", "Deploy", {"version": 2}, lifetime_ms=LIFETIME_MS
    ).digest
    for member in members.values():
        member.vote(proposal, "yes")
    ana.sync()
    (directory / "attestation.json").write_bytes(file_bytes(ana.attest(proposal)))
    return {"council": council, "amendment": amendment, "proposal": proposal, "at": now_ms()}


def capture_stuck(stack, directory):
    members, council = start_council(stack, directory)
    ana, bo = members.values()
    amendment_x = propose_amendment(ana, council, format_charter("ops-x", members))
    amendment_y = propose_amendment(bo, council, format_charter("ops-y", members))
    ana.vote(amendment_x, "yes")
    bo.vote(amendment_y, "yes")
    ana.sync()
    bo.sync()
    return {
        "council": council,
        "ana": ana.key,
        "bo": bo.key,
        "amendment_x": amendment_x,
        "amendment_y": amendment_y,
        "expires": ana.councils.decision(amendment_x).proposal.expires,
        "at": now_ms(),
    }


CAPTURES = {
    "embedded": capture_relay,
    "postgres": capture_postgres,
    "witness": capture_witness,
    "locked": capture_locked,
    "capability": capture_capability,
    "amended": capture_amended,
    "stuck": capture_stuck,
}


def main(output_directory):
    for name, capture in CAPTURES.items():
        with ExitStack() as stack:
            facts = capture(stack, output_directory / name)
        (output_directory / name / "facts.json").write_bytes(file_bytes(facts))
    for pattern in DISPOSABLE_FILES:
        for path in list(output_directory.rglob(pattern)):
            path.unlink()
    shutil.rmtree(output_directory / "scratch")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
