"""Behaviour specific to PostgreSQL storage. `--store postgres` runs the other relay tests on it."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException

import pytest

from support.peers import Sender, encode_ndjson, list_bodies, send_request, upload_envelopes
from support.polling import read_metric, wait_until
from support.relay_processes import RelayCluster
from vera import Level, VeraError
from vera.admission.applicant import Application
from vera.admission.examiner import Examiner
from vera.audit import audit_relays

pytestmark = [pytest.mark.embedded, pytest.mark.slow]


@pytest.fixture
def cluster(postgres, start_relay):
    return RelayCluster(postgres, start_relay)


@pytest.fixture
def open_relays(cluster):
    """Three relay processes, of which the first two share a directory."""
    return [cluster.start_relay("--open", name=name) for name in ("server", "server", "other")]


@pytest.fixture
def private_relays(cluster):
    return [cluster.start_relay("--private", name=name) for name in ("server", "other")]


def test_append_wakes_reader_on_other_process(open_relays):
    write_relay, _, read_relay = open_relays
    envelope = Sender().sign_message()
    with ThreadPoolExecutor() as pool:
        long_poll = pool.submit(send_request, read_relay, "/log?from=0&wait=50")
        wait_until(lambda: read_metric(read_relay, "vera_waiting_readers") == 1)
        upload_envelopes(write_relay, [envelope])
        assert long_poll.result().body == envelope.line + b"\n"


def test_processes_sign_one_history_without_gaps(open_relays):
    def write_chain(sender_name):
        positions = []
        for index, envelope in enumerate(Sender(sender_name).sign_messages(12)):
            write_relay = open_relays[index % 3]
            read_relay = open_relays[(index + 1) % 3]
            [result] = send_request(write_relay, "/log", envelope.line).json["results"]
            page = send_request(read_relay, f"/log?from={result['position']}&limit=1")
            assert page.body == envelope.line + b"\n"
            positions.append(result["position"])
        return positions

    with ThreadPoolExecutor(8) as pool:
        positions = itertools.chain.from_iterable(pool.map(write_chain, "abcdefgh"))
        assert sorted(positions) == list(range(96))
    assert len({send_request(relay, "/checkpoint").body for relay in open_relays}) == 1
    assert audit_relays(open_relays[2].url).report.ok


def test_processes_accept_only_one_side_of_concurrent_fork(open_relays):
    batches = [[Sender().sign_message(number)] for number in range(3)]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(upload_envelopes, open_relays, batches))
    assert results.count([None]) == 1
    assert results.count(["fork"]) == 2


def test_invite_is_redeemed_once_across_processes(private_relays, node):
    link = node("server").members.invite().link.text()

    def try_join(name, relay):
        try:
            return node(name).join(link.replace(private_relays[0].url, relay.url)).error is None
        except VeraError:
            return False

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(try_join, "abcd", private_relays * 2)).count(True) == 1


def test_membership_changes_apply_on_other_process(private_relays, node):
    first_relay, second_relay = private_relays
    members = node("server").members
    member = node("member")
    link = members.invite().link.text()
    assert member.join(link.replace(first_relay.url, second_relay.url)).error is None
    assert member.post("hello").published
    members.apply_change(members.plan_revoke(member.key))
    assert not member.post("again").published


def test_application_is_visible_on_other_process(private_relays, node):
    first_relay, second_relay = private_relays
    root = node("server")
    applicant = node("applicant")
    with applicant.sync_service.open_connection(second_relay.url) as connection:
        Application(applicant.node_directory, connection).advance_stages(None, "a note", 0)
    with root.sync_service.open_connection(first_relay.url) as connection:
        applications = Examiner(root.node_directory, connection).list_applicants()
    assert [application.key for application in applications] == [applicant.key]


class RetryingLoad:
    """Posts envelopes, and retries each on alternating relays until one acknowledges it."""

    def __init__(self, relays):
        self.relays = relays
        self.acknowledged_lines = []
        self.statuses_with_retry_after = set()
        self.stop_event = threading.Event()

    def post_until_stopped(self, sender_name):
        sender = Sender(sender_name)
        while not self.stop_event.is_set():
            self.post_with_retries(sender.sign_message().line)

    def post_with_retries(self, line):
        for relay in itertools.cycle(self.relays):
            try:
                response = send_request(relay, "/log", line)
            except OSError, HTTPException:  # SIGKILL may truncate a response.
                continue
            retry_after = response.headers.get("Retry-After")
            self.statuses_with_retry_after.add((response.status, retry_after))
            if response.status == 200:
                self.acknowledged_lines.append(line)
                return
            self.stop_event.wait(0.02)

    def wait_for_progress(self):
        initial_count = len(self.acknowledged_lines)
        wait_until(lambda: len(self.acknowledged_lines) > initial_count + 20)


def test_acknowledged_lines_survive_relay_or_database_crash(cluster, postgres, node):
    killed_relay = cluster.start_relay("--open")
    surviving_relay = cluster.start_relay("--open")
    load = RetryingLoad([killed_relay, surviving_relay])
    client = node()
    client.join(surviving_relay.url)
    with ThreadPoolExecutor() as pool:
        writers = [pool.submit(load.post_until_stopped, name) for name in "abc"]
        try:
            load.wait_for_progress()
            killed_relay.process.kill()
            load.wait_for_progress()
            killed_relay.start()
            postgres.stop()
            assert send_request(surviving_relay, "/health").status == 503
            pending_post = pool.submit(client.post, "retried")
            postgres.start()
            pending_post.result()
            # Crash recovery can outlast the client's retries. The post is then in its outbox.
            assert client.sync().error is None
            load.wait_for_progress()
        finally:
            load.stop_event.set()
    for writer in writers:
        writer.result()
    assert load.statuses_with_retry_after == {(200, None), (503, "1")}
    served_lines = send_request(killed_relay, "/log?limit=10000").body.splitlines()
    assert len(served_lines) == len(set(served_lines))
    assert len(served_lines) == len(load.acknowledged_lines) + 1
    assert set(served_lines) > set(load.acknowledged_lines)


def upload_as_separate_rounds(relay, envelopes):
    for envelope in envelopes:
        upload_envelopes(relay, [envelope])


def test_database_that_lost_lines_is_not_served(cluster, postgres):
    relay = cluster.start_relay("--open")
    first, second, third = Sender().sign_messages(3)
    upload_as_separate_rounds(relay, [first, second])
    postgres.execute_sql(cluster.database_url, "DELETE FROM vera_log WHERE first > 0")
    assert send_request(relay, "/log", third.line).status == 503
    assert send_request(relay, "/checkpoint").status == 503
    relay.stop()
    with pytest.raises(VeraError, match="does not have the log"):
        cluster.start_relay("--open")


def test_database_with_modified_lines_is_not_copied(cluster, postgres):
    upload_as_separate_rounds(cluster.start_relay("--open"), Sender().sign_messages(2))
    postgres.execute_sql(
        cluster.database_url, "UPDATE vera_log SET lines = 'x' || lines WHERE first = 0"
    )
    with pytest.raises(VeraError, match="does not have the log"):
        cluster.start_relay("--open")


def test_replica_that_ends_within_round_is_completed(cluster, postgres):
    relay = cluster.start_relay("--open")
    envelopes = Sender().sign_messages(3)
    upload_as_separate_rounds(relay, envelopes[:2])
    relay.stop()
    upload_envelopes(cluster.start_relay("--open", name="other"), envelopes[2:])
    merge_last_two_rounds = """
        UPDATE vera_log a SET size = b.size, root = b.root, lines = a.lines || b.lines
        FROM vera_log b WHERE a.first = 1 AND b.first = 2; DELETE FROM vera_log WHERE first = 2"""
    postgres.execute_sql(cluster.database_url, merge_last_two_rounds)
    relay.start()
    assert send_request(relay, "/log").body == encode_ndjson(envelopes)


def test_running_relay_cannot_be_moved(relay, cluster, cli):
    result = cli("server")("move-relay", "--to-database", cluster.database_url, code=1)
    assert result["error"]["kind"] == "locked"


def test_relay_with_embedded_log_does_not_start_on_database(relay, cluster):
    upload_envelopes(relay, Sender().sign_messages(1))
    relay.stop()
    with pytest.raises(VeraError, match="log of its own"):
        cluster.start_relay("--open")


def test_move_between_stores_is_transparent_to_nodes(relay, cluster, node, cli, start_relay):
    reader = node()
    sender = Sender()
    reader.allow(sender.key, Level.POSTER)
    upload_envelopes(relay, sender.sign_messages(3))
    reader.join(relay.url)
    relay.stop()

    result = cli("server")("move-relay", "--to-database", cluster.database_url)
    assert result["root"] == reader.status().relays[0].checkpoint.root.hex()
    with pytest.raises(VeraError, match="in a database"):
        relay.start()
    database_relay = cluster.start_relay("--open", "--port", str(relay.port))
    upload_envelopes(database_relay, sender.sign_messages(1))
    inbox = reader.inbox()
    assert len(list_bodies(inbox)) == 4
    assert inbox.error is None

    assert cli("other")("move-relay", "--from-database", cluster.database_url)["size"] == 4
    assert send_request(database_relay, "/log", sender.sign_message().line).status == 503
    database_relay.stop()
    start_relay("--open", "--port", str(relay.port), name="other")
    assert reader.post("after both moves").published
    assert reader.sync().error is None


def test_interrupted_move_can_be_rerun(relay, cluster, cli):
    envelopes = Sender().sign_messages(3)
    upload_envelopes(relay, envelopes)
    relay.stop()
    relay_directory = relay.log.parent
    move_arguments = ("move-relay", "--to-database", cluster.database_url)
    # This is the state after a crash just before the commit.
    (relay_directory / "in-database").touch()
    assert cli("server")(*move_arguments)["size"] == 3
    assert cli("server")(*move_arguments, code=1)["error"]["kind"] == "moved"
    # This is the state after a crash just after the commit.
    for path in next(relay_directory.glob("moved-*")).iterdir():
        path.rename(relay_directory / path.name)
    assert cli("server")(*move_arguments)["size"] == 3
    assert send_request(cluster.start_relay("--open"), "/log").body == encode_ndjson(envelopes)


@pytest.mark.parametrize(
    ("url", "exit_code"),
    [
        ("postgresql://u:hunter2@127.0.0.1:1/x", 1),
        ("postgresql://u:hunter2/@[/x", 2),
        ("mysql://u:hunter2@h", 2),
    ],
)
def test_database_error_omits_password(cli, url, exit_code):
    stderr = cli().run_text("relay", "--database", url, code=exit_code).stderr
    assert "database" in stderr
    assert "hunter2" not in stderr
