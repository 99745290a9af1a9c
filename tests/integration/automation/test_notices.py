"""Notices of waiting decisions, sent to mock servers on loopback."""

import json
import os
import select
import shlex
import stat
import sys
from contextlib import contextmanager

import pytest
from anyio.from_thread import start_blocking_portal

from support.cli import Cli, InProcessCli
from support.councils import LiveCouncil
from support.gates import GateHarness
from support.polling import wait_until
from support.servers import StubServer
from vera import AsyncNode, limits
from vera_tools.notifications import Notifier


class MockWebhook(StubServer):
    """Responds with each of `statuses` once, and then with 200."""

    def __init__(self, *statuses):
        self.statuses = list(statuses)
        self.accepted_bodies = []
        super().__init__()

    def respond(self, request):
        if self.statuses:
            return self.statuses.pop(0), {}
        self.accepted_bodies.append(json.loads(request.body))
        return 200, {}

    def list_notified_ids(self):
        return [digest for body in self.accepted_bodies for digest in body["new"]]


@pytest.fixture
def webhook():
    with MockWebhook() as server:
        yield server


@contextmanager
def run_notifier(node, url=None, command=()):
    async_node = AsyncNode(node.directory)
    with (
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(async_node),
        portal.wrap_async_context_manager(Notifier(command, url).run_in_background(async_node)),
    ):
        yield


def test_notice_is_retried_and_sent_once_across_restarts(ops, webhook, monkeypatch):
    monkeypatch.setattr(limits, "MIN_NOTICE_RETRY_SECONDS", 0.01)
    webhook.statuses = [502, 400]
    failing_command = [sys.executable, "-I", "-S", "-c", "raise SystemExit(1)"]
    with run_notifier(ops.ana, webhook.url, failing_command), run_notifier(ops.ana, webhook.url):
        first = GateHarness(ops).propose_call(to="POISON")
        wait_until(webhook.list_notified_ids)
        second = ops.propose()
        wait_until(lambda: second in webhook.list_notified_ids())
        ops.approve_proposal(second)
    with run_notifier(ops.ana, webhook.url):
        third = ops.propose()
        wait_until(lambda: third in webhook.list_notified_ids())
    assert webhook.list_notified_ids() == [first, second, third]
    link = f"http://127.0.0.1:8789/decision?id={first}"
    assert webhook.accepted_bodies[0] == {
        "text": f"vera: 1 proposal waiting for your vote\n{link}",
        "waiting": 1,
        "new": [first],
        "link": link,
        "links": [link],
    }


def test_stored_targets_are_private_and_can_be_tested(tmp_path, webhook):
    cli = InProcessCli(tmp_path / "node")
    target_id = cli("notify", "add", "-", input=f"{webhook.url}/TOKEN\r\n".encode())["id"]
    cli("notify", "link", "https://approve.example.com/")
    assert stat.S_IMODE((cli.directory / "notify.json").stat().st_mode) == 0o600
    assert "TOKEN" not in cli.run_text("notify", "list").stdout
    cli("notify", "test")
    assert webhook.accepted_bodies[0]["link"] == "https://approve.example.com/"
    webhook.statuses = [404]
    assert "HTTP 404" in cli.run_text("notify", "test", code=1).stdout
    cli("notify", "remove", target_id)
    assert cli("notify", "list")["targets"] == []


def test_url_without_scheme_names_the_expected_form(tmp_path):
    result = InProcessCli(tmp_path)("notify", "link", "approve.example.com", code=2)
    assert "must start with http:// or https://" in result["error"]["message"]


def test_redirect_is_reported_without_its_url(tmp_path):
    cli = InProcessCli(tmp_path)
    with StubServer(lambda request: (308, {}, {"Location": f"{request.path}/"})) as server:
        cli("notify", "add", f"{server.url}/TOKEN")
        output = cli.run_text("notify", "test", code=1).stdout
    assert "redirect" in output
    assert "TOKEN" not in output


@pytest.mark.slow
def test_stopping_kills_children_of_command(ops, tmp_path):
    """The child holds the FIFO open, so the read ends only when the child has exited."""
    fifo_path = tmp_path / "fifo"
    os.mkfifo(fifo_path)
    ops.propose()
    with run_notifier(ops.ana, command=["sh", "-c", 'sleep 300 > "$0" & wait', str(fifo_path)]):
        fifo = fifo_path.open("rb")
    with fifo:
        assert select.select([fifo], [], [], 30)[0]


@pytest.mark.parametrize(
    "arguments",
    [
        ["add"],
        ["add", "chat.example"],
        ["add", "--command", "'unclosed"],
        ["link", "http://127.0.0.1:8789/SECRET/"],
        ["remove", "0"],
        ["test"],
    ],
)
def test_invalid_input_stores_nothing(tmp_path, arguments):
    InProcessCli(tmp_path)("notify", *arguments, code=2)
    assert not (tmp_path / "notify.json").exists()


@pytest.mark.slow
def test_apprise_url_is_delivered_and_its_failure_is_reported(tmp_path, webhook):
    cli = Cli(tmp_path)
    address = webhook.url.removeprefix("http://")
    cli("notify", "add", "nosuchservice://x", code=2)
    cli("notify", "add", f"ntfy://{address}/TOKEN?mode=private")
    cli("notify", "test")
    assert "this is a test notice" in webhook.accepted_bodies[0]["message"]
    webhook.statuses = [500]
    result = cli.run_text("notify", "test", code=1)
    assert "TOKEN" not in result.stdout + result.stderr


@pytest.mark.slow
def test_service_of_locked_member_sends_notices_on_private_relay(team, node, webhook, tmp_path):
    ops = LiveCouncil(team.relay, team.add_member)
    output_path = tmp_path / "notice"
    script = "import sys; open(sys.argv[1], 'w').write(sys.stdin.read())"
    cli = Cli(ops.ana.directory)
    assert cli("service", "start", code=1)["error"]["kind"] == "already_joined"
    passphrase_path = tmp_path / "passphrase"
    passphrase_path.write_text("correct horse")
    cli("lock", "--passphrase-file", passphrase_path)
    cli("notify", "add", webhook.url)
    try:
        assert cli("service", "start")["notices"] is True
        command = shlex.join([sys.executable, "-c", script, str(output_path)])
        cli("notify", "add", "--command", command)
        proposal = GateHarness(ops).propose_call()
        wait_until(lambda: webhook.list_notified_ids() == [proposal])
        wait_until(lambda: output_path.exists() and proposal in output_path.read_text())
    finally:
        cli("service", "stop")
