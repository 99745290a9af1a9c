"""The console's access checks and notifications, against a `vera console` subprocess."""

import json
import shlex
import sys
from urllib.parse import urlencode

import pytest

from support.commons_scenario import open_scenario
from support.console import start_server_command
from support.console_client import ConsoleClient, open_console
from support.councils import LiveCouncil
from support.gates import GateHarness
from support.polling import wait_until
from support.servers import StubServer
from vera import InputError

COPY_STDIN_SCRIPT = "import sys; open(sys.argv[1], 'w').write(sys.stdin.read())"


@pytest.fixture(scope="module")
def scenario(tmp_path_factory):
    """The console of a locked key, after it has sent notifications of one proposal."""
    with open_scenario(tmp_path_factory, "--open") as scenario:
        council = scenario.council = LiveCouncil(scenario.relay, scenario.open_node)
        council.ana.node_directory.identity.lock_key("correct horse")
        passphrase_path = scenario.directory / "passphrase"
        passphrase_path.write_text("correct horse")
        scenario.command_input_path = scenario.directory / "notification"
        notify_argv = [sys.executable, "-c", COPY_STDIN_SCRIPT, str(scenario.command_input_path)]
        scenario.webhook_requests = []

        def record_request(request):
            scenario.webhook_requests.append((request.path, request.body))
            return 200, {}

        webhook = scenario.cleanup.enter_context(StubServer(record_request))
        command = start_server_command(
            "console",
            f"--dir={council.ana.directory}",
            "--port=0",
            f"--passphrase-file={passphrase_path}",
            f"--notify-url={webhook.url}/hook?t=1",
            f"--notify-command={shlex.join(notify_argv)}",
        )
        scenario.console = ConsoleClient(scenario.cleanup.enter_context(command).url)
        scenario.proposal = GateHarness(council).propose_call(to="POISON")
        wait_until(lambda: scenario.webhook_requests)
        yield scenario


@pytest.fixture
def console(scenario):
    return scenario.console


@pytest.fixture
def webhook_body(scenario):
    path, body = scenario.webhook_requests[0]
    assert path == "/hook?t=1"
    return body


def encode_ballot(proposal):
    return urlencode({"proposal": proposal, "vote": "yes"})


def count_ballots(scenario):
    return len(scenario.council.gate.tally(scenario.proposal).count.effective_ballots)


def test_webhook_receives_new_proposal_digest(scenario, webhook_body):
    assert json.loads(webhook_body)["new"] == [scenario.proposal]


def test_notify_command_receives_webhook_body(scenario, webhook_body):
    input_path = scenario.command_input_path
    wait_until(lambda: input_path.exists() and input_path.read_bytes())
    assert input_path.read_bytes() == webhook_body


def test_notification_omits_private_values(console, webhook_body):
    assert b"POISON" not in webhook_body
    assert b"send" not in webhook_body
    assert console.base_path.strip("/").encode() not in webhook_body


def test_notice_link_reveals_nothing_without_secret(scenario, console):
    page = console.send_request(f"/decision?id={scenario.proposal}")
    script = console.send_request("/open_card.js")
    assert (page.status, script.status) == (403, 200)
    for private_value in ("POISON", console.base_path.strip("/")):
        assert private_value not in page.body + script.body


def test_page_is_served_with_secret(console):
    assert "POISON" in console.read_text()


def test_page_is_served_to_localhost(console):
    assert console.send_request(console.base_path, headers={"Host": "localhost"}).status == 200


def test_link_without_trailing_slash_redirects(console):
    response = console.send_request(console.base_path.rstrip("/"))
    assert response.status == 303
    assert response.headers["Location"] == console.base_path.lstrip("/")


def test_request_without_secret_is_forbidden(console):
    truncated_path = console.base_path[:-2] + "/"
    for path in ("/", "/news", "/wrong/", "/wrong/news", "/console.css", "/%ff/", truncated_path):
        assert console.send_request(path).status == 403


@pytest.mark.parametrize(
    "headers", [{"Host": "rebound.invalid:8789"}, {"Origin": "http://other.invalid"}]
)
def test_request_from_other_site_is_forbidden(console, headers):
    assert console.send_request(console.base_path, headers=headers).status == 403


def test_vote_without_secret_is_forbidden(scenario, console):
    ballot = encode_ballot(scenario.proposal)
    assert console.send_request("/wrong/vote", ballot, {"Origin": console.origin}).status == 403
    assert count_ballots(scenario) == 0


@pytest.mark.parametrize("headers", [{}, {"Origin": "http://127.0.0.1:1"}])
def test_vote_without_console_origin_is_forbidden(scenario, console, headers):
    ballot = encode_ballot(scenario.proposal)
    assert console.send_request(f"{console.base_path}vote", ballot, headers).status == 403
    assert count_ballots(scenario) == 0


def test_vote_by_get_is_not_found(scenario, console):
    assert console.get_page(f"vote?{encode_ballot(scenario.proposal)}").status == 404
    assert count_ballots(scenario) == 0


def test_vote_with_digest_prefix_is_refused(scenario, console):
    assert console.post_form("vote", proposal=scenario.proposal[:8], vote="yes").status == 400
    assert count_ballots(scenario) == 0


def test_console_signs_with_locked_key(console):
    response = console.post_form("post", text="hello", nonce="1")
    assert response.headers["Location"] == "messages?notice=posted"


def test_static_file_has_its_content_type(console):
    assert console.get_page("console.js").headers.get_content_type() == "text/javascript"


def test_port_in_use_is_input_error(console, node):
    port = int(console.host.rpartition(":")[2])
    with pytest.raises(InputError, match="cannot listen"), open_console(node(), port):
        pass


def test_expect_header_is_not_answered_before_the_access_check(console):
    assert console.send_request("/wrong/", headers={"Expect": "other"}).status == 403
