"""Long-running commands exit promptly on SIGTERM and Ctrl+C, and leave no child process."""

import asyncio
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from contextlib import suppress
from urllib.parse import urlsplit

import pytest

from support.cli import PROGRAM_DIRECTORY
from support.console import launch_chromium
from support.gates import GateHarness
from support.paths import TEST_DIRECTORY
from support.polling import read_metric, wait_until
from vera import AsyncNode
from vera_tools.local_relay import LocalRelay

pty = pytest.importorskip("pty")

# The target is 2 s. This timeout allows for machine load, and is below every network timeout.
EXIT_TIMEOUT_SECONDS = 4
UPSTREAM = TEST_DIRECTORY / "support" / "upstream.py"
SLEEP_COMMAND = ["sleep", "100"]
INITIALIZE_PARAMETERS = {
    "protocolVersion": "2025-06-18",
    "capabilities": {},
    "clientInfo": {"name": "test", "version": "1"},
}


class LocalWitness(LocalRelay):
    command = "witness"


def list_child_pids(process):
    result = subprocess.run(["pgrep", "-P", str(process.pid)], capture_output=True, text=True)
    return [int(pid) for pid in result.stdout.split()]


def is_running(pid):
    result = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    state = result.stdout.strip()
    return state != "" and not state.startswith("Z")


def is_console_long_poll(request):
    return urlsplit(request.url).query.removeprefix("after=").isdigit()


class Launcher:
    """Each `start_*` method returns once `process` is idle in the state in the method's name."""

    def __init__(self, request, tmp_path, cleanup):
        self.get_fixture = request.getfixturevalue
        self.tmp_path = tmp_path
        self.cleanup = cleanup
        self.stdout_path = tmp_path / "stdout"
        self.stderr_path = tmp_path / "stderr"

    def spawn(self, directory, *arguments, use_terminal=False):
        if use_terminal:
            self.stdin_fd, read_fd = pty.openpty()
        else:
            read_fd, self.stdin_fd = os.pipe()
        self.cleanup.callback(os.close, self.stdin_fd)
        with self.stdout_path.open("wb") as stdout, self.stderr_path.open("wb") as stderr:
            self.process = subprocess.Popen(
                [PROGRAM_DIRECTORY / "vera", "--dir", directory, *map(str, arguments)],
                stdin=read_fd,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
                # If pytest runs in the background, the child would inherit SIG_IGN for SIGINT.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
        os.close(read_fd)
        self.cleanup.callback(self.process.wait)
        self.cleanup.callback(self.process.kill)

    def wait_until(self, condition):
        wait_until(lambda: self.process.poll() is not None or condition())
        assert self.process.poll() is None, self.stderr_path.read_text()

    def wait_for_output(self, text):
        self.wait_until(lambda: text in self.stdout_path.read_text())

    def wait_for_long_poll(self, relay):
        self.wait_until(lambda: read_metric(relay, "vera_waiting_readers") > 0)

    def read_url(self):
        self.wait_for_output("\n}")
        return json.loads(self.stdout_path.read_text())["url"]

    def send_message(self, **message):
        os.write(self.stdin_fd, json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")

    def initialize_mcp(self):
        self.send_message(id=1, method="initialize", params=INITIALIZE_PARAMETERS)
        self.wait_for_output("serverInfo")
        self.send_message(method="notifications/initialized")

    def join_relay(self):
        relay, node = self.get_fixture("relay"), self.get_fixture("node")()
        node.join(relay.url)
        return relay, node.directory

    def replace_with_hung_server(self, server):
        """Return a socket on the port of `server` that accepts connections and never replies."""
        server.stop()
        listener = self.cleanup.enter_context(socket.create_server(("127.0.0.1", server.port)))
        listener.settimeout(30)
        return listener

    def accept_connection(self, listener):
        connection, _ = listener.accept()
        self.cleanup.enter_context(connection)

    def spawn_gate(self, command, *arguments, use_terminal=False):
        council, config_path = self.get_fixture("ops"), self.tmp_path / "gate.toml"
        config_path.write_text(
            f'council = "{council.id}"\nwait_seconds = 100\n[callers]\nbot = "{council.bot.key}"\n'
            '[tools]\nwrite = { rule = "deploy" }\nrun = { rule = "deploy" }'
        )
        options = (command, "--config", config_path, *arguments)
        self.spawn(council.gate.directory, *options, use_terminal=use_terminal)
        return council

    def get_upstream_arguments(self):
        return "--", sys.executable, UPSTREAM, self.tmp_path / "effects"

    def start_console_without_relay(self):
        self.spawn(self.tmp_path / "node", "console", "--port", 0, "--json")
        urllib.request.urlopen(f"{self.read_url()}news?after=0").close()

    def start_console_with_relay(self):
        relay, directory = self.join_relay()
        self.spawn(directory, "console", "--port", 0, "--json")
        self.wait_for_long_poll(relay)

    def start_console_with_browser(self):
        self.start_console_with_relay()
        page = self.cleanup.enter_context(launch_chromium()).new_page()
        with page.expect_request(is_console_long_poll):
            page.goto(self.read_url())

    def start_console_with_hung_relay(self):
        relay, directory = self.join_relay()
        listener = self.replace_with_hung_server(relay)
        self.spawn(directory, "console", "--port", 0, "--json")
        self.read_url()
        self.accept_connection(listener)

    def start_console_with_running_notification(self):
        council = self.get_fixture("ops")
        council.propose()
        options = ("--port", 0, "--notify-command", shlex.join(SLEEP_COMMAND))
        self.spawn(council.ci.directory, "console", *options)
        self.wait_until(lambda: list_child_pids(self.process))

    def start_relay_with_mirror_and_witness(self):
        mirrored_relay = self.get_fixture("relay")
        with LocalRelay(self.tmp_path / "mirror", "--open") as first_run:
            log_option = f"--log={first_run.key}"
        witness = self.cleanup.enter_context(LocalWitness(self.tmp_path / "witness", log_option))
        options = ("--mirror", mirrored_relay.url, "--witness", f"{witness.key}@{witness.url}")
        self.spawn(first_run.directory, "relay", "--open", "--port", 0, "--json", *options)
        self.read_url()
        self.wait_for_long_poll(mirrored_relay)

    def start_relay_with_hung_mirror_and_witness(self):
        mirrored_relay = self.get_fixture("relay")
        witness = LocalWitness(self.tmp_path / "witness", f"--log={mirrored_relay.key}")
        listeners = [self.replace_with_hung_server(server) for server in (witness, mirrored_relay)]
        options = ("--mirror", mirrored_relay.url, "--witness", f"{witness.key}@{witness.url}")
        self.spawn(self.tmp_path / "mirror", "relay", "--open", "--port", 0, "--json", *options)
        self.read_url()
        for listener in listeners:
            self.accept_connection(listener)

    def start_witness(self):
        log_option = f"--log={self.get_fixture('node')().key}"
        self.spawn(self.tmp_path / "witness", "witness", log_option, "--port", 0, "--json")
        self.read_url()

    def start_mcp_on_pipe(self):
        self.spawn(self.tmp_path / "node", "mcp")
        self.initialize_mcp()

    def start_mcp_on_terminal(self):
        self.spawn(self.tmp_path / "node", "mcp", use_terminal=True)
        self.initialize_mcp()

    def start_mcp_waiting_on_hung_relay(self):
        relay, directory = self.join_relay()
        listener = self.replace_with_hung_server(relay)
        self.spawn(directory, "mcp")
        self.initialize_mcp()
        call = {"name": "inbox", "arguments": {"wait": 50}}
        self.send_message(id=2, method="tools/call", params=call)
        self.accept_connection(listener)

    def start_gate_on_pipe(self):
        self.spawn_gate("gate", *self.get_upstream_arguments())
        self.initialize_mcp()

    def start_gate_on_terminal(self):
        self.spawn_gate("gate", *self.get_upstream_arguments(), use_terminal=True)
        self.initialize_mcp()

    def start_gate_waiting_for_votes(self):
        self.start_gate_on_pipe()
        self.send_message(id=2, method="tools/call", params={"name": "write", "arguments": {}})
        self.wait_for_long_poll(self.get_fixture("ops").relay)

    def start_gate_waiting_for_upstream_start(self):
        self.spawn_gate("gate", "--", sys.executable, "-c", "import sys; sys.stdin.read()")
        self.wait_until(lambda: list_child_pids(self.process))

    def start_gate_listening(self):
        self.spawn_gate("gate", "--json", "--listen", 0, *self.get_upstream_arguments())
        with pytest.raises(urllib.error.HTTPError) as error_info:
            urllib.request.urlopen(self.read_url())
        error_info.value.close()

    def start_run_waiting_for_votes(self):
        council = self.spawn_gate("run", "--", sys.executable, "-c", "pass")
        self.wait_for_long_poll(council.relay)

    def start_inbox_follow(self):
        relay, directory = self.join_relay()
        self.spawn(directory, "inbox", "--follow")
        self.wait_for_long_poll(relay)

    def start_inbox_follow_with_hung_relay(self):
        relay, directory = self.join_relay()
        listener = self.replace_with_hung_server(relay)
        self.spawn(directory, "inbox", "--follow")
        self.accept_connection(listener)

    def start_inbox_wait(self):
        relay, directory = self.join_relay()
        self.spawn(directory, "inbox", "--wait", 100)
        self.wait_for_long_poll(relay)

    def start_ask(self):
        relay, directory = self.join_relay()
        self.spawn(directory, "ask", "anyone?", "--wait", 100)
        self.wait_for_long_poll(relay)

    def start_admit_watch(self):
        self.spawn(self.get_fixture("team").root.directory, "admit", "--watch")
        self.wait_for_output("Nobody is waiting")

    def start_apply(self, *options):
        team = self.get_fixture("team")
        self.spawn(self.tmp_path / "applicant", "apply", "--url", team.relay.url, *options)
        examiner = self.cleanup.enter_context(team.root.admission.open_examiner(team.relay.url))
        self.wait_until(examiner.list_applicants)
        return examiner

    def start_apply_with_running_solver(self):
        self.start_apply("--solver", shlex.join(SLEEP_COMMAND)).process_applications()
        self.wait_until(lambda: list_child_pids(self.process))


SCENARIOS = [name.removeprefix("start_") for name in vars(Launcher) if name.startswith("start_")]
INTERRUPTED_COMMANDS = ("run", "inbox", "ask", "admit", "apply")


@pytest.fixture
def launcher(request, tmp_path, cleanup):
    return Launcher(request, tmp_path, cleanup)


@pytest.mark.slow
@pytest.mark.parametrize("signal_name", ["SIGTERM", "SIGINT"])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_idle_command_exits_promptly_on_signal(launcher, scenario, signal_name, record_property):
    getattr(launcher, f"start_{scenario}")()
    process, signal_number = launcher.process, signal.Signals[signal_name]
    child_pids = list_child_pids(process)

    start_time = time.monotonic()
    # A terminal sends Ctrl+C to the process group; a supervisor sends SIGTERM to the process.
    send_signal = os.killpg if signal_number == signal.SIGINT else os.kill
    send_signal(process.pid, signal_number)
    try:
        exit_code = process.wait(EXIT_TIMEOUT_SECONDS)
        record_property("exit_seconds", round(time.monotonic() - start_time, 2))
    finally:
        leaked_pids = [pid for pid in child_pids if is_running(pid)]
        for pid in leaked_pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    assert "Traceback" not in launcher.stderr_path.read_text()
    assert leaked_pids == []
    if scenario.startswith(INTERRUPTED_COMMANDS):
        assert exit_code == 128 + signal_number
    elif scenario in ("gate_listening", "gate_waiting_for_upstream_start"):
        assert exit_code in (0, 128 + signal_number)
    else:
        assert exit_code == 0


@pytest.mark.parametrize("signal_name", ["SIGTERM", "SIGINT"])
def test_interrupted_command_reports_signal(launcher, tmp_path, signal_name):
    launcher.spawn(tmp_path / "node", "import", "--in", "-", "--json")
    launcher.wait_until((tmp_path / "node" / "identity.json").exists)
    signal_number = signal.Signals[signal_name]

    launcher.process.send_signal(signal_number)

    assert launcher.process.wait(30) == 128 + signal_number
    assert json.loads(launcher.stdout_path.read_text())["error"]["kind"] == "interrupted"


@pytest.mark.slow
def test_stdio_gate_finishes_running_call_before_exit(launcher):
    launcher.start_gate_on_pipe()
    council = launcher.get_fixture("ops")
    call = {"name": "write", "arguments": {"sleep": 3}}
    launcher.send_message(id=2, method="tools/call", params=call)
    launcher.wait_until(council.ci.proposals)
    proposal = council.ci.proposals()[0].proposal.digest
    council.approve_proposal(proposal)
    launcher.wait_until((launcher.tmp_path / "effects").exists)

    launcher.process.terminate()

    assert launcher.process.wait(30) == 0
    [run] = GateHarness(council).recount_trail(proposal)["executed"]
    assert run["outcome"] == "succeeded"


@pytest.mark.slow
def test_mcp_on_terminal_exits_at_end_of_input(launcher):
    launcher.start_mcp_on_terminal()
    os.write(launcher.stdin_fd, b"\x04")
    assert launcher.process.wait(EXIT_TIMEOUT_SECONDS) == 0


def test_close_does_not_wait_for_blocked_cancelled_call(tmp_path):
    release_event = threading.Event()

    async def cancel_and_close():
        node = AsyncNode(tmp_path / "node")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(node.run(release_event.wait), 0.01)
        await asyncio.wait_for(node.close(), EXIT_TIMEOUT_SECONDS)

    try:
        asyncio.run(cancel_and_close())
    finally:
        release_event.set()


def test_close_waits_for_call_that_is_still_awaited(tmp_path):
    release_event = threading.Event()

    async def close_during_call():
        node = AsyncNode(tmp_path / "node")
        call_task = asyncio.create_task(node.run(release_event.wait))
        close_task = asyncio.create_task(node.close())
        finished_tasks, _ = await asyncio.wait([close_task], timeout=1)
        release_event.set()
        await close_task
        assert not finished_tasks
        assert await call_task

    asyncio.run(close_during_call())
