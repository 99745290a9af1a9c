"""Long-running watchers detect changes that another process makes to a node's joined relays."""

import signal
import subprocess
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from support.cli import PROGRAM_DIRECTORY
from support.console import launch_chromium, start_server_command
from support.gates import GateHarness
from support.malicious_relay import MaliciousRelay
from support.mcp import launch_mcp_server
from support.polling import read_metric, wait_until
from support.sync_scenarios import back_up_relay, restore_relay
from vera import Level
from vera.admission.applicant import Application


def move_relay(relay):
    """Restart `relay` on another port."""
    old_port = relay.port
    while relay.port == old_port:
        relay.stop()
        relay.port = 0
        relay.start()


def wait_for_report(reports, predicate):
    assert any(predicate(report) for report in reports), "the watch timed out"


def has_alarm(report):
    return report.error is not None and report.error.is_alarm


def fetch_console_page(console, path):
    with urllib.request.urlopen(console.url + path) as response:
        return response.read().decode()


@pytest.fixture
def start_watch(cleanup):
    def start_generator(node):
        reports = cleanup.enter_context(closing(node.sync_service.watch_changes(20)))
        next(reports)
        return reports

    return start_generator


@pytest.fixture
def start_command(tmp_path, cleanup):
    """Starts a command, and returns its process and a function that reads its output so far."""

    def start_process(node, *arguments):
        output_path = tmp_path / "output"
        with output_path.open("wb") as output:
            command = [PROGRAM_DIRECTORY / "vera", "--dir", node.directory, *arguments]
            process = subprocess.Popen(command, stdout=output, stderr=output)
        cleanup.callback(process.wait)
        cleanup.callback(process.kill)
        return process, output_path.read_text

    return start_process


@pytest.fixture
def rolled_back_node(relay, node):
    """A node whose relay was rolled back after the node synced a message."""
    reader = node()
    reader.join(relay.url)
    back_up_relay(relay)
    reader.post("lost")
    reader.sync()
    restore_relay(relay)
    return reader


def test_watch_starts_syncing_after_join(node, start_watch, cleanup):
    relay = cleanup.enter_context(MaliciousRelay())
    reports = start_watch(node())
    node().join(relay.url)
    wait_for_report(reports, lambda report: report.pulled)


def test_offline_watch_ignores_join(node, cleanup):
    relay = cleanup.enter_context(MaliciousRelay())
    with closing(node().sync_service.watch_changes(0.3, offline=True)) as reports:
        next(reports)
        node().join(relay.url)
        assert not any(report.relay_results for report in reports)


def test_watch_stops_syncing_after_leave(relay, node, start_watch):
    node().join(relay.url)
    reports = start_watch(node())
    node().leave_relay(relay.url)
    wait_for_report(reports, lambda report: not report.relay_results)
    wait_until(lambda: read_metric(relay, "vera_waiting_readers") == 0)


@pytest.mark.slow
@pytest.mark.embedded
def test_watch_resumes_after_accept(rolled_back_node, node, start_watch):
    reports = start_watch(rolled_back_node)
    node().accept_relay()
    wait_for_report(reports, lambda report: report.pulled and not report.error)


@pytest.mark.slow
@pytest.mark.embedded
def test_watch_resumes_when_its_alarm_is_stored_after_accept(rolled_back_node, node, start_watch):
    other_node = node()
    [relay] = other_node.relays.list_relays()
    # `last_sync` is updated only if it would change by a second or more.
    other_node.relays.save_sync_status(relay, 1, None)
    reports = start_watch(rolled_back_node)
    other_node.accept_relay()
    other_node.relays.save_sync_status(relay, None, "alarm from an earlier sync")
    wait_for_report(reports, lambda report: report.pulled and not report.error)


@pytest.mark.slow
@pytest.mark.embedded
def test_watch_does_not_sync_alarmed_relay_without_accept(rolled_back_node):
    reports = list(rolled_back_node.sync_service.watch_changes(3))
    assert len(reports) == 1
    assert has_alarm(reports[0])


@pytest.mark.slow
@pytest.mark.embedded
def test_watch_restores_alarm_that_was_cleared_without_accept(rolled_back_node, start_watch):
    reports = start_watch(rolled_back_node)
    registry = rolled_back_node.relays
    [relay] = registry.list_relays()
    registry.save_sync_status(relay, None, None)
    assert has_alarm(next(reports))
    assert registry.find_by_url(relay.url).last_error


@pytest.mark.slow
@pytest.mark.embedded
def test_console_recovers_after_accept(ops, cleanup):
    back_up_relay(ops.relay)
    ops.ci.post("lost")
    ops.ci.sync()
    restore_relay(ops.relay)
    console = cleanup.enter_context(
        start_server_command("console", "--dir", ops.ci.directory, "--port", 0)
    )
    page = cleanup.enter_context(launch_chromium()).new_page()
    page.goto(f"{console.url}health")
    page.get_by_text("A relay has failed a check").wait_for()
    assert "in sync" not in page.inner_text("main")

    ops.ci.accept_relay()
    page.get_by_text("in sync").wait_for()
    assert page.get_by_role("alert").count() == 0
    page.goto(console.url)
    ops.propose()
    page.locator(".decision").wait_for()


@pytest.mark.slow
def test_console_is_not_in_sync_while_relay_is_unresponsive(relay, node, cleanup):
    reader = node()
    reader.join(relay.url)
    relay.process.send_signal(signal.SIGSTOP)
    cleanup.callback(relay.process.send_signal, signal.SIGCONT)
    console = cleanup.enter_context(
        start_server_command("console", "--dir", reader.directory, "--port", 0)
    )
    assert "in sync" not in fetch_console_page(console, "health")
    relay.process.send_signal(signal.SIGCONT)
    wait_until(lambda: "in sync" in fetch_console_page(console, "health"))


@pytest.mark.slow
def test_inbox_follow_continues_at_moved_url(relay, node, start_command):
    reader, writer = node(), node("writer")
    reader.join(relay.url)
    reader.allow(writer.key, Level.POSTER)
    _, read_output = start_command(reader, "inbox", "--follow")
    wait_until(lambda: read_metric(relay, "vera_waiting_readers"))
    move_relay(relay)
    reader.join(relay.url)
    writer.post("after the move", url=relay.url)
    wait_until(lambda: "after the move" in read_output())


@pytest.mark.slow
def test_inbox_follow_warns_after_leaving_last_relay(relay, node, start_command):
    reader = node()
    reader.join(relay.url)
    _, read_output = start_command(reader, "inbox", "--follow")
    wait_until(lambda: read_metric(relay, "vera_waiting_readers"))
    reader.leave_relay(relay.url)
    wait_until(lambda: "has left its last relay" in read_output())


@pytest.mark.slow
def test_mcp_wait_continues_at_moved_url(relay, node):
    reader, writer = node(), node("writer")
    reader.join(relay.url)
    reader.allow(writer.key, Level.POSTER)
    with launch_mcp_server("mcp", "--dir", reader.directory) as client:
        call = client.start_call("inbox", wait=50)
        wait_until(lambda: read_metric(relay, "vera_waiting_readers"))
        move_relay(relay)
        reader.join(relay.url)
        writer.post("after the move", url=relay.url)
        assert "after the move" in call.result(30).content[0].text


@pytest.mark.slow
def test_waiting_gate_receives_votes_at_moved_url(ops):
    gate = GateHarness(ops, wait_seconds=30)
    with ThreadPoolExecutor() as executor:
        call = executor.submit(gate.attempt_call, to="ops")
        wait_until(lambda: read_metric(ops.relay, "vera_waiting_readers"))
        move_relay(ops.relay)
        for member in ops.nodes.values():
            member.join(ops.relay.url)
        ops.approve_proposal(ops.ci.proposals()[0].proposal.digest)
        assert call.result() == "ran"


@pytest.mark.slow
def test_admit_watch_continues_at_moved_url(team, node, start_command):
    _, read_output = start_command(team.root, "admit", "--watch")
    wait_until(lambda: "Nobody is waiting" in read_output())
    move_relay(team.relay)
    applicant = node("applicant")
    with applicant.sync_service.open_connection(team.relay.url) as connection:
        application = Application(applicant.node_directory, connection)
        assert application.advance_stages(None, None, 20).challenge_path


@pytest.mark.slow
def test_admit_watch_exits_after_leave(team, start_command):
    process, read_output = start_command(team.root, "admit", "--watch")
    wait_until(lambda: "Nobody is waiting" in read_output())
    team.root.leave_relay(team.relay.url)
    assert process.wait(20) == 1
    assert "has left" in read_output()
