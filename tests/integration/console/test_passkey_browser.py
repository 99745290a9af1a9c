"""Passkeys in Chromium with a virtual authenticator: on localhost, and behind nginx with TLS."""

import json
from concurrent.futures import ThreadPoolExecutor
from subprocess import DEVNULL, PIPE, Popen
from urllib.parse import urljoin

import pytest

from bench.postgres import find_free_port
from support.cli import PROGRAM_DIRECTORY, InProcessCli
from support.console import launch_chromium, start_server_command
from support.councils import verify_with_both_verifiers
from support.devices import Device
from support.gates import GateHarness
from support.nginx import read_server_block, run_server_block
from support.paths import REPOSITORY_DIRECTORY
from support.team_console import ViewedCouncil
from support.terminal import Terminal
from support.workstation import PASSPHRASE, Workstation
from vera import Node, limits
from vera.system.clock import get_time_ms
from vera_tools.protect.service import list_protections
from vera_tools.setup.approval_trial import TEST_COMMAND
from vera_tools.setup.hook_calls import HookCall

pytestmark = pytest.mark.slow

HOST_NAME = "approve.example"
# Makes Python subprocesses resolve the made-up host name to the loopback address.
SITE_CUSTOMIZATION = f"""
import socket
resolve = socket.getaddrinfo
socket.getaddrinfo = lambda host, *rest, **options: resolve(
    "127.0.0.1" if host == {HOST_NAME!r} else host, *rest, **options
)
"""


@pytest.fixture(scope="module")
def browser():
    flags = [f"--host-resolver-rules=MAP {HOST_NAME} 127.0.0.1", "--no-proxy-server"]
    with launch_chromium(*flags) as browser:
        yield browser


@pytest.fixture
def device(browser, cleanup):
    return cleanup.enter_context(Device(browser))


@pytest.fixture
def council(relay, node, monkeypatch):
    for name in ("DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    return ViewedCouncil(relay, node)


def enroll_from_terminal(terminal, device):
    """Open the link that `terminal` prints, and return the code, which both must show."""
    link = terminal.expect_output(r"(http\S+/enroll#\S+)\s")[1]
    code = device.enroll_passkey(link)
    terminal_code = terminal.expect_output(r"(?s)code is\s+([0-9a-f ]+).*same code\?")[1]
    assert terminal_code.split() == code.split()
    return "".join(code.split())


def answer_prompt(terminal, prompt, answer):
    terminal.expect_output(prompt)
    terminal.type_line(answer)


def approve_call(device, council, argument):
    """Approve the open card, and assert that the call runs only afterwards."""
    device.wait_for_text(argument)
    assert council.harness.attempt_call(to=argument) != "ran"
    device.click_button("Approve")
    device.wait_for_text("Your ballot is signed and published")
    assert council.harness.attempt_call(to=argument) == "ran"


def suspend_and_resume(device, council):
    device.page.get_by_role("link", name="Decisions").first.click()
    device.page.get_by_text("Suspend…").click()
    device.click_button("Suspend ops")
    device.wait_for_text("is suspended")
    assert council.harness.attempt_call(to="next").kind == "council_suspended"
    device.click_button("Resume")
    device.page.get_by_text("is suspended").wait_for(state="detached")
    assert council.harness.attempt_call(to="next").kind == "pending"


class TestLaptop:
    def test_passkey_replaces_the_passphrase(self, council, device, cleanup):
        directory = council.ana.directory
        council.ana.identity.lock_key(PASSPHRASE)
        with Terminal("passkey", "enroll", "--dir", directory, "--port", 0) as terminal:
            answer_prompt(terminal, "Passphrase", PASSPHRASE)
            enroll_from_terminal(terminal, device)
            terminal.type_line("y")
            answer_prompt(terminal, "(?s)second passkey.*Vote yes", "y")
            answer_prompt(terminal, "(?s)is amended.*Remove its passphrase", "y")
            terminal.expect_output("vera console")
        proposal = council.propose_call(to="laptop-call")
        refusal = InProcessCli(directory)("vote", proposal, "yes", "--yes", code=1)
        assert refusal["error"]["kind"] == "passkey_required"

        console = cleanup.enter_context(start_server_command("console", "--dir", directory))
        notice_link = urljoin(console.url, f"/decision?id={proposal}")
        device.page.goto(notice_link)
        device.wait_for_text("Open the link that")
        device.page.goto(console.url)
        device.page.goto(notice_link)
        approve_call(device, council, "laptop-call")
        suspend_and_resume(device, council)

    def test_second_passkey_needs_another_authenticator(self, council, device, browser, cleanup):
        options = ["--dir", council.ana.directory, "--port", find_free_port()]
        with Terminal("passkey", "enroll", *options) as terminal:
            enroll_from_terminal(terminal, device)
            terminal.type_line("y")
            answer_prompt(terminal, "Vote yes", "y")
            terminal.expect_output("is amended")
        with Terminal("passkey", "enroll", *options) as terminal:
            device.page.goto("about:blank")
            device.page.goto(terminal.expect_output(r"(http\S+/enroll#\S+)\s")[1])
            device.click_button("Create the passkey", loads_page=False)
            device.wait_for_text("already has your passkey")
            enroll_from_terminal(terminal, cleanup.enter_context(Device(browser)))

    def test_declined_code_proposes_nothing(self, council, device):
        with Terminal("passkey", "enroll", "--dir", council.ana.directory, "--port", 0) as terminal:
            enroll_from_terminal(terminal, device)
            terminal.type_line("n")
            terminal.expect_output("discarded")
        assert council.ana.councils.list_decisions() == []

    def test_command_without_terminal_casts_no_vote(self, council, device):
        argv = [PROGRAM_DIRECTORY / "vera", "passkey", "enroll", "--json", "--port=0"]
        argv += ["--dir", council.ana.directory]
        with Popen(argv, stdin=DEVNULL, stdout=PIPE, stderr=PIPE, text=True) as process:
            link = next(line for line in process.stderr if "/enroll#" in line)
            code = device.enroll_passkey(link.strip())
            result = json.loads(process.communicate()[0])
        assert (result["code"], result["passed"]) == ("".join(code.split()), False)
        assert council.ana.tally(result["proposal"]).count.effective_ballots == {}


class TestInit:
    @pytest.fixture
    def workstation(self, tmp_path, monkeypatch, cleanup):
        workstation = cleanup.enter_context(Workstation(tmp_path, monkeypatch))
        workstation.require_passphrase()
        workstation.install_client("claude")
        return workstation

    @pytest.fixture
    def terminal(self, workstation, device, cleanup):
        """`vera init`, when `device` has a passkey and shows the card of the test call."""
        terminal = cleanup.enter_context(Terminal("init", "--port", 0))
        answer_prompt(terminal, "(?s)Enter to use a passkey.*New passphrase", "")
        enroll_from_terminal(terminal, device)
        terminal.type_line("y")
        device.page.goto(terminal.expect_output(r"(http\S+/decision\S+)\s")[1])
        return terminal

    @pytest.mark.parametrize(
        ("button", "expected"), [("Approve", "let the call pass"), ("Refuse", "blocked the call")]
    )
    def test_passkey_decides_the_test_call(self, terminal, device, button, expected):
        device.click_button(button)
        device.wait_for_text("Your ballot is signed and published")
        terminal.type_line("")
        terminal.expect_output(expected)
        assert terminal.process.wait() == 0

    def test_no_key_votes_in_the_new_council(self, workstation, terminal, device, cleanup):
        terminal.type_line("")
        terminal.expect_output("You did not vote")
        assert terminal.process.wait() == 0
        person = cleanup.enter_context(Node(workstation.directory))
        charter = person.councils.find_council(None).charter
        assert (charter.epoch, list(charter.passkeys)) == (0, [person.key])
        assert not workstation.run_init()["locked"]
        checks = workstation.vera("doctor")["checks"]
        assert [check["status"] for check in checks if check["name"] == "key"] == ["ok"]
        assert charter.recovery_keys and all(check["name"] != "lockout" for check in checks)

        console = cleanup.enter_context(start_server_command("console"))
        device.page.goto(console.url)
        [protection] = list_protections(workstation.directory)
        call = cleanup.enter_context(HookCall(protection, TEST_COMMAND))
        device.click_button("Approve")
        device.wait_for_text("Your ballot is signed and published")
        assert call.wait_for_reply().is_allowed or workstation.send_call(TEST_COMMAND).is_allowed


def test_team_console_works_on_localhost(council, device, cleanup):
    origin = f"http://localhost:{find_free_port()}"
    cleanup.enter_context(
        start_server_command("console", "--dir", council.server.directory, "--origin", origin)
    )
    with Terminal(
        "passkey", "enroll", "--dir", council.ana.directory, "--origin", origin
    ) as terminal:
        enroll_from_terminal(terminal, device)
        terminal.type_line("y")
        answer_prompt(terminal, "Vote yes", "y")
        terminal.expect_output("now signs in")
    council.propose_call(to="trial-call")
    device.page.goto(origin)
    device.click_button("Sign in with a passkey")
    approve_call(device, council, "trial-call")


class TestTeam:
    @pytest.fixture
    def proxy(self, council, tmp_path, monkeypatch, cleanup):
        """The documented nginx configuration in front of the console. It has the `origin`."""
        port, console_port = find_free_port(), find_free_port()
        origin = f"https://{HOST_NAME}:{port}"
        options = ["--origin", origin, "--port", console_port, "--trusted-proxy", "127.0.0.1"]
        cleanup.enter_context(
            start_server_command("console", "--dir", council.server.directory, *options)
        )
        server_block = read_server_block(REPOSITORY_DIRECTORY / "docs" / "passkeys.md")
        server_block = server_block.replace("8789", str(console_port))
        proxy = run_server_block(server_block, port, tmp_path, cleanup)
        proxy.origin = origin
        (tmp_path / "sitecustomize.py").write_text(SITE_CUSTOMIZATION)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))
        monkeypatch.setenv("SSL_CERT_FILE", str(proxy.certificate_path))
        return proxy

    @pytest.fixture
    def phone(self, council, proxy, device):
        """A device whose owner, who has no node, has been enrolled from a QR code."""
        options = ["--dir", council.ana.directory, "--origin", proxy.origin, "--name", "bo"]
        with Terminal("passkey", "enroll", *options) as terminal:
            code = enroll_from_terminal(terminal, device)
            assert "▄" in terminal.output
            device.page.reload()
            device.wait_for_text(code[:4])
            terminal.type_line("y")
            answer_prompt(terminal, "Vote yes", "n")
            digest = terminal.expect_output(r"vera vote (\w+) yes")[1]
        amendment = council.ana.tally(digest)
        assert amendment.proposal.proposer == council.ana.key
        assert code in council.ana.councils.framed(amendment)
        device.page.get_by_role("link", name="sign in").click()
        device.click_button("Sign in with a passkey", loads_page=False)
        device.wait_for_text("once the council has approved it")
        council.pass_amendment(digest)
        return device

    def open_card(self, phone, proxy, proposal):
        phone.page.goto(f"{proxy.origin}/decision?id={proposal}")
        assert "phone-call" not in phone.page.content()
        phone.click_button("Sign in with a passkey")
        phone.wait_for_text("phone-call")

    def test_phone_approves_a_call_that_both_verifiers_accept(self, council, proxy, phone):
        proposal = council.propose_call(to="phone-call")
        self.open_card(phone, proxy, proposal)
        approve_call(phone, council, "phone-call")
        attestation = council.gate.attestations.create_attestation(proposal).document
        report = verify_with_both_verifiers(attestation, council.id, at=get_time_ms())
        assert (report["valid"], report["reason"]) == (True, "approved")
        assert "vera/passkey-ballot" in json.dumps(attestation["ballots"])

        suspend_and_resume(phone, council)
        phone.click_button("Sign out")
        phone.wait_for_text("Sign in with a passkey")

    def test_phone_starts_and_revokes_a_timed_approval(self, council, proxy, phone, cleanup):
        self.open_card(phone, proxy, council.propose_call(to="phone-call"))
        waiting_gate = GateHarness(council, wait_seconds=60)
        cleanup.enter_context(waiting_gate.service)
        with ThreadPoolExecutor() as executor:
            result = executor.submit(waiting_gate.attempt_call, to="phone-call")
            phone.page.get_by_text("Approve calls like this for 30 minutes").click()
            phone.wait_for_text("with exactly these arguments")
            phone.click_button("Allow for 30 minutes")
            assert result.result() == "ran"
        phone.wait_for_text("approve this card")
        phone.click_button("Approve")
        phone.wait_for_text("This approval is active")
        assert [council.harness.attempt_call(to="phone-call") for _ in range(2)] == ["ran"] * 2
        assert council.harness.attempt_call(to="other-call").kind == "pending"
        phone.click_button("Revoke")
        phone.page.get_by_text("This approval is active").wait_for(state="detached")
        assert council.harness.attempt_call(to="phone-call") != "ran"

    def test_vote_without_user_verification_counts_for_nothing(self, council, proxy, phone):
        proposal = council.propose_call(to="phone-call")
        self.open_card(phone, proxy, proposal)
        phone.omit_user_verification()
        phone.page.get_by_label("Reason").fill("typed text")
        phone.click_button("Approve", loads_page=False)
        phone.wait_for_text("without user verification")
        assert phone.page.get_by_label("Reason").input_value() == "typed text"
        assert council.harness.attempt_call(to="phone-call") != "ran"

    def test_forged_header_does_not_evade_the_rate_limit(self, proxy):
        def request_page(source_host, forged_address):
            headers = {"Host": HOST_NAME, "X-Forwarded-For": forged_address}
            return proxy.send_request(source_host, "/", headers=headers).status

        request_count = 3 * limits.MAX_ANONYMOUS_REQUESTS_PER_SECOND * limits.MAX_BURST_SECONDS
        statuses = {request_page("127.0.0.2", f"10.0.0.{index}") for index in range(request_count)}
        assert statuses == {401, 429}
        assert request_page("127.0.0.3", "127.0.0.2") == 401
