"""The JavaScript client in examples/js, against a real relay."""

import base64
import json
import shutil
import subprocess
import threading
from contextlib import closing
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from support.councils import build_charter_toml
from support.paths import REPOSITORY_DIRECTORY
from support.requirements import require_dependency
from vera import verify_attestation

CLIENT_SCRIPT = REPOSITORY_DIRECTORY / "examples" / "js" / "client.mjs"
# These keys have different orders by code point, by UTF-16 code unit and in a JavaScript object.
BODY = {"\uff5e": 0.1, "😀": 1e21, "é": [1.5e-7], "10": None, "9": "ü", "__proto__": {}}
MULTIPART_ACTION = BODY | {"notes": "é" * 10_000}
# These messages fill three pages of the paging proxy.
MESSAGE_TEXTS = ["pay 10", "second", "third", "fourth", "fifth"]


class JsClient:
    def __init__(self, state_path):
        self.state_path = state_path

    def run_command(self, *arguments):
        """Run a command that must succeed, and return its parsed output."""
        process = self._run_process(arguments)
        assert process.stderr == ""
        assert process.returncode == 0
        return json.loads(process.stdout)

    def run_failing_command(self, *arguments):
        """Run a command that must fail, and return its error output."""
        process = self._run_process(arguments)
        assert process.returncode == 1, process.stderr
        return process.stderr

    def read_state(self):
        return json.loads(self.state_path.read_bytes())

    def _run_process(self, arguments):
        command = ["node", CLIENT_SCRIPT, self.state_path, *arguments]
        return subprocess.run(command, capture_output=True, encoding="utf-8", timeout=100)


class PagingProxyHandler(BaseHTTPRequestHandler):
    def forward_request(self):
        path = self.path
        if path.startswith("/log?"):
            path += "&limit=2"
        request_body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        headers = {name: value for name, value in self.headers.items() if name == "Vera-Auth"}
        with closing(HTTPConnection(self.server.relay_address)) as connection:
            connection.request(self.command, path, request_body, headers)
            response = connection.getresponse()
            response_body = self.server.transform_body(path, response.read())
        self.send_response_only(response.status)
        for name in ("Vera-Checkpoint", "Vera-Proof"):
            value = response.getheader(name)
            if value:
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(response_body)

    do_GET = do_POST = forward_request


class PagingProxy(HTTPServer):
    """Serves a relay's log in pages of two lines. A test can replace `transform_body`."""

    def __init__(self, relay_url):
        super().__init__(("127.0.0.1", 0), PagingProxyHandler)
        self.relay_address = relay_url.removeprefix("http://")
        self.url = f"http://127.0.0.1:{self.server_port}"

    def transform_body(self, path, body):
        return body


@pytest.fixture
def client(tmp_path):
    require_dependency(shutil.which("node"), "node")
    return JsClient(tmp_path / "state.json")


@pytest.fixture
def client_key(client, team):
    """The key of `client`, which has joined the team's relay."""
    key = client.run_command("id")["key"]
    client.run_command("join", team.root.members.invite().link.text())
    return key


@pytest.fixture
def council_id(team, client_key):
    members = {"ana": (team.root.key, "human"), "script": (client_key, "agent")}
    return team.root.councils.create(build_charter_toml(members)).council


@pytest.fixture
def proposal_digest(team, council_id):
    """A proposal that needs only the client's vote to pass."""
    proposal = team.root.councils.propose_action(council_id, "deploy", "Deploy", MULTIPART_ACTION)
    team.root.vote(proposal.digest, "yes")
    return proposal.digest


@pytest.fixture
def proxy(team, cleanup):
    server = cleanup.enter_context(PagingProxy(team.relay.url))
    threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
    cleanup.callback(server.shutdown)
    return server


@pytest.fixture
def proxy_invite_link(team, proxy):
    return team.root.members.invite().link.text().replace(team.relay.url, proxy.url)


@pytest.fixture
def outdated_state(client, team, proxy_invite_link):
    """The state of `client`, which joined through the proxy before MESSAGE_TEXTS were posted."""
    client.run_command("join", proxy_invite_link)
    for text in MESSAGE_TEXTS:
        team.root.post({"text": text})
    return client.read_state()


@pytest.mark.slow
def test_posted_body_reaches_python_node_unchanged(client, client_key, team):
    client.run_command("post", "builds", json.dumps(BODY))
    [message] = team.root.inbox().messages
    assert message.sender == client_key
    assert message.untrusted_body == BODY


@pytest.mark.slow
@pytest.mark.usefixtures("client_key")
@pytest.mark.parametrize(
    ("topic", "body_json", "expected_error"),
    [
        ("builds", "[9007199254740993]", "becomes 9007199254740992 as a double"),
        ("builds", '{"a": 1, "a": 2}', "duplicate key"),
        ("vera/permit", "{}", "which the protocol reserves"),
    ],
)
def test_post_rejects_invalid_message(client, topic, body_json, expected_error):
    assert expected_error in client.run_failing_command("post", topic, body_json)


@pytest.mark.slow
def test_show_assembles_multipart_action(client, council_id, proposal_digest):
    proposal = client.run_command("show", council_id, proposal_digest)
    assert proposal["action"]["value"] == MULTIPART_ACTION


def test_changed_vote_counts_in_attestation(client, team, council_id, proposal_digest):
    client.run_command("vote", council_id, proposal_digest, "no")
    client.run_command("vote", council_id, proposal_digest, "yes")
    team.root.sync()
    attestation = team.root.attest(proposal_digest)
    assert verify_attestation(attestation, council_id, action=MULTIPART_ACTION)


@pytest.mark.slow
def test_envelopes_form_one_chain(client, client_key, team, council_id, proposal_digest):
    client.run_command("post", "builds", json.dumps(BODY))
    client.run_command("vote", council_id, proposal_digest, "no")
    assert client.run_command("vote", council_id, proposal_digest, "yes")["seq"] == 3

    envelopes = [entry["envelope"] for entry in client.read_state()["log"]]
    own_envelopes = [envelope for envelope in envelopes if envelope["from"] == client_key]
    assert [envelope["prev"] is None for envelope in own_envelopes] == [True, False, False]
    # The Python node would report an incorrect `prev` as a fork.
    team.root.sync()
    assert team.root.verify().findings.total_count == 0


@pytest.mark.slow
def test_join_rejects_altered_discovery_document(client, proxy, proxy_invite_link):
    proxy.transform_body = lambda path, body: body.replace(b'"private"', b'"public"')
    assert "bad_signature" in client.run_failing_command("join", proxy_invite_link)


@pytest.mark.slow
def test_sync_rejects_altered_page(client, proxy, outdated_state):
    proxy.transform_body = lambda path, body: body.replace(b"pay 10", b"pay 99")
    assert "altered" in client.run_failing_command("sync")
    assert client.read_state() == outdated_state


@pytest.mark.slow
def test_sync_rejects_invalid_consistency_proof(client, proxy, outdated_state):
    invalid_proof = json.dumps({"hashes": [base64.b64encode(bytes(32)).decode()]}).encode()
    proxy.transform_body = lambda path, body: (
        invalid_proof if path.startswith("/proof/consistency") else body
    )
    assert "rewrite" in client.run_failing_command("sync")
    assert client.read_state() == outdated_state


@pytest.mark.slow
def test_read_pulls_every_page(client, outdated_state):
    messages = client.run_command("read")
    assert [message["body"] for message in messages] == [{"text": text} for text in MESSAGE_TEXTS]
    expected_size = outdated_state["checkpoint"]["size"] + len(MESSAGE_TEXTS)
    assert client.read_state()["tree"]["size"] == expected_size


def test_client_follows_erasures(client, team):
    before_join = team.root.post("erased before the client joins")
    after_join = team.root.post("erased afterwards")
    team.root.erase(before_join.id)
    client.run_command("join", team.root.members.invite().link.text())
    assert b"erased afterwards" in client.state_path.read_bytes()
    team.root.erase(after_join.id)
    client.run_command("sync")
    assert b"erased afterwards" not in client.state_path.read_bytes()
