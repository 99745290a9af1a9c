"""Erasure under SIGKILL at each step, and among several processes on PostgreSQL."""

import asyncio
import secrets
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from http.client import HTTPException
from itertools import count

import asyncpg
import pytest

from support.attachments import sign_attachment, upload_blob
from support.erasure import (
    LONG_REWRITE_WAIT,
    SECRET,
    list_files_with_text,
    sign_erasure,
    summarize_report,
)
from support.faults import inject_child_fault
from support.peers import Sender, list_bodies, send_request, upload_envelopes
from support.polling import wait_until
from support.relay_processes import RelayCluster
from support.release_fixtures import copy_fixture, restore_database
from vera import Node
from vera.audit import audit_relays
from vera.log.verify import verify_log
from vera.wire.envelope import parse_envelope
from vera_tools.local_relay import LocalRelay

pytestmark = pytest.mark.slow

# The process kills itself at the step whose number is in the file at `path`. Each call that makes a
# change durable or visible is a step, which ends before the call.
KILL_AT_STEP = """
import itertools, os, signal
steps = itertools.count()
def count_steps(function):
    def call(*arguments, **keywords):
        if os.path.exists({path!r}) and next(steps) == int(open({path!r}).read()):
            os.kill(os.getpid(), signal.SIGKILL)
        return function(*arguments, **keywords)
    return call
os.fsync = count_steps(os.fsync)
from vera.log import index, journal
index.Index.commit = count_steps(index.Index.commit)
journal.write_head = count_steps(journal.write_head)
"""
ERASE_PROGRAM = "import sys, vera; vera.Node(sys.argv[1]).erase(sys.argv[2])"


def test_node_survives_kill_at_each_step(node, tmp_path):
    template = node("template")
    message_id = template.post(f"key {SECRET}", topic=SECRET).id
    template.post("key kept")
    template.search("key", offline=True)
    template.close()
    step_path = tmp_path / "step"
    for step in count():
        directory = shutil.copytree(template.directory, tmp_path / f"copy-{step}")
        with Node(directory) as copy:
            assert not copy.is_log_damaged()  # This records the copied file's fingerprint.
        step_path.write_text(str(step))
        with inject_child_fault(KILL_AT_STEP.format(path=str(step_path)), tmp_path):
            command = [sys.executable, "-c", ERASE_PROGRAM, directory, message_id]
            exit_code = subprocess.run(command).returncode
        with Node(directory) as copy:
            assert copy.verify().ok
            copy.erase(message_id)
            assert list_files_with_text(directory) == []
            assert summarize_report(copy.verify()) == (1, [], [])
            assert list_bodies(copy.search("key", offline=True)) == ["key kept"]
        if exit_code == 0:
            break
        assert exit_code == -signal.SIGKILL
    assert step >= 10


def test_relay_survives_kill_at_each_step(start_relay, tmp_path):
    step_path = tmp_path / "step"
    author = Sender()
    with inject_child_fault(KILL_AT_STEP.format(path=str(step_path)), tmp_path):
        relay = start_relay("--open")
        for step in count():
            envelope = author.sign_message(SECRET)
            record = sign_erasure(author, envelope)
            upload_envelopes(relay, [envelope])
            (tmp_path / "next-step").write_text(str(step))
            (tmp_path / "next-step").replace(step_path)
            with suppress(OSError, HTTPException):
                upload_envelopes(relay, [record])
                break
            assert relay.process.wait() == -signal.SIGKILL
            step_path.unlink()
            relay.start()
            # The record was written before the first step, so the start completes the erasure.
            assert list_files_with_text(relay.directory) == []
            assert verify_log(relay.log.parent).ok
    assert step >= 8


def list_table_files_with_text(postgres, database_url, text=SECRET):
    """Search the files of all tables and indexes, but not the server's write-ahead log."""
    postgres.execute_sql(database_url, "CHECKPOINT")
    return list_files_with_text(postgres.data_directory / "base", text)


def test_every_process_and_table_is_purged(postgres, start_relay, tmp_path):
    cluster = RelayCluster(postgres, start_relay)
    with inject_child_fault(LONG_REWRITE_WAIT, tmp_path):
        first, second, stopped = (cluster.start_relay("--open") for _ in range(3))
    author = Sender()
    secret = "pg" + SECRET[::-1]  # Other tests leave `SECRET` in this server.
    # The first row is stored in the table itself, and the second in its TOAST table.
    envelopes = [author.sign_message(secret), author.sign_message(f"{secret} " * 1000)]
    for envelope in envelopes:
        upload_envelopes(first, [envelope])
        upload_envelopes(first, [Sender(envelope.id).sign_message()])
    send_request(stopped, "/log")
    stopped.stop()
    assert len(list_table_files_with_text(postgres, cluster.database_url, secret)) == 2

    upload_envelopes(first, [sign_erasure(author, envelope) for envelope in envelopes])

    assert secret.encode() not in send_request(second, "/log").body
    assert list_files_with_text(tmp_path, secret) == []
    assert list_table_files_with_text(postgres, cluster.database_url, secret) == []
    stopped.start()
    for relay in (first, second, stopped, cluster.start_relay(name="new")):
        report = audit_relays(relay.url).report
        assert (report.ok, report.erased) == (True, 2)


SHORT_REWRITE_DELAY = """
from vera import limits
limits.MAX_IMMEDIATE_REWRITE_BYTES = {immediate_bytes}
limits.TABLE_REWRITE_POLL_SECONDS = 0.05
"""


@pytest.fixture
def secret():
    """A text that no other test has left in the shared server."""
    return secrets.token_hex(16)


def list_requested_rewrites(postgres, database_url):
    return postgres.execute_sql(database_url, "SELECT name FROM vera_rewrites").split()


def test_large_tables_are_rewritten_in_background(postgres, start_relay, tmp_path, secret):
    cluster = RelayCluster(postgres, start_relay)
    with inject_child_fault(SHORT_REWRITE_DELAY.format(immediate_bytes=0), tmp_path):
        relay = cluster.start_relay("--open")
    author = Sender()
    envelope = sign_attachment(author, secret.encode(), name=secret)
    upload_blob(relay, envelope, secret.encode())
    upload_envelopes(relay, [envelope])
    assert len(list_table_files_with_text(postgres, cluster.database_url, secret)) == 2
    upload_envelopes(relay, [sign_erasure(author, envelope)])
    wait_until(lambda: not list_requested_rewrites(postgres, cluster.database_url))
    assert list_table_files_with_text(postgres, cluster.database_url, secret) == []


def test_large_table_is_not_rewritten_before_its_delay(postgres, start_relay, tmp_path):
    cluster = RelayCluster(postgres, start_relay)
    fault = (
        SHORT_REWRITE_DELAY.format(immediate_bytes=0) + "limits.REWRITE_DELAY_BYTES_PER_SECOND = 1"
    )
    with inject_child_fault(fault, tmp_path):
        relay = cluster.start_relay("--open")
    url = cluster.database_url
    author = Sender()
    envelope = author.sign_message()
    upload_envelopes(relay, [envelope, sign_erasure(author, envelope)])
    assert list_requested_rewrites(postgres, url) == ["vera_log"]
    postgres.execute_sql(url, "UPDATE vera_rewrites SET requested_at = now() - interval '1 year'")
    wait_until(lambda: not list_requested_rewrites(postgres, url))


def test_rewrite_waits_for_older_snapshot(postgres, start_relay, tmp_path, secret):
    cluster = RelayCluster(postgres, start_relay)
    with inject_child_fault(SHORT_REWRITE_DELAY.format(immediate_bytes=2**26), tmp_path):
        relay = cluster.start_relay("--open")
    author = Sender()
    envelope = author.sign_message(secret)
    upload_envelopes(relay, [envelope])

    async def erase_under_snapshot():
        connection = await asyncpg.connect(cluster.database_url)
        await connection.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        upload_envelopes(relay, [sign_erasure(author, envelope)])
        assert list_table_files_with_text(postgres, cluster.database_url, secret)
        await connection.close()

    asyncio.run(erase_under_snapshot())
    wait_until(lambda: not list_requested_rewrites(postgres, cluster.database_url))
    assert list_table_files_with_text(postgres, cluster.database_url, secret) == []


def test_skipped_rewrite_stays_requested(postgres, start_relay):
    cluster = RelayCluster(postgres, start_relay)
    cluster.start_relay("--open").stop()
    url = cluster.database_url
    postgres.execute_sql(
        url, "CREATE ROLE non_owner LOGIN; GRANT ALL ON ALL TABLES IN SCHEMA public TO non_owner"
    )
    postgres.execute_sql(
        url, "REVOKE ALL ON vera_log FROM non_owner"
    )  # `ALL` may include MAINTAIN.
    postgres.execute_sql(url, "GRANT SELECT, INSERT, UPDATE ON vera_log TO non_owner")
    relay = start_relay("--database", url.replace("vera@", "non_owner@"))
    author = Sender()
    envelope = author.sign_message()
    upload_envelopes(relay, [envelope, sign_erasure(author, envelope)])
    assert list_requested_rewrites(postgres, url) == ["vera_log"]


def test_idle_replica_keeps_line_that_quotes_erased_signature(postgres, start_relay):
    cluster = RelayCluster(postgres, start_relay)
    running, stopped = (cluster.start_relay("--open") for _ in range(2))
    author = Sender()
    envelope = author.sign_message()
    quotation = Sender("other").sign_message(envelope.fields["sig"])
    upload_envelopes(stopped, [envelope, quotation])
    stopped.stop()
    upload_envelopes(running, [sign_erasure(author, envelope)])
    stopped.start()
    assert quotation.line in send_request(stopped, "/log").body


def test_processes_append_one_placeholder(postgres, start_relay):
    cluster = RelayCluster(postgres, start_relay)
    relays = [cluster.start_relay("--open") for _ in range(2)]
    author = Sender()
    upload_envelopes(relays[0], [sign_erasure(author, author.sign_message(SECRET))])
    for relay in relays:
        assert len(send_request(relay, "/log").body.splitlines()) == 2


def test_erasure_survives_moves(postgres, cli, tmp_path):
    database_url = postgres.create_database()
    directory = tmp_path / "server"
    author = Sender()
    envelopes = [author.sign_message("first"), author.sign_message(SECRET)]
    with LocalRelay(directory, "--open") as relay:
        upload_envelopes(relay, [*envelopes, sign_erasure(author, envelopes[0])])
    cli("server")("move-relay", "--to-database", database_url)
    with LocalRelay(directory, "--database", database_url) as relay:
        upload_envelopes(relay, [sign_erasure(author, envelopes[1])])
    assert list_files_with_text(directory) == []
    cli("server")("move-relay", "--from-database", database_url)
    with LocalRelay(directory) as relay:
        report = audit_relays(relay.url).report
        assert (report.ok, report.erased) == (True, 2)


def test_rows_of_first_release_are_erased(postgres, tmp_path):
    directory, _ = copy_fixture("postgres", tmp_path)
    database_url = restore_database(postgres)
    postgres.execute_sql(database_url, "ANALYZE")
    line = (directory / "server" / "log.jsonl").read_bytes().splitlines()[0]
    envelope = parse_envelope(line)
    with (
        LocalRelay(directory / "server", "--database", database_url) as relay,
        Node(directory / "server") as root,
    ):
        assert root.join(relay.url).error is None
        assert root.erase(envelope.id).error is None
        assert list_files_with_text(directory / "server", envelope.fields["sig"]) == []
    # The division fails if a row or the planner's statistics still have the line.
    postgres.execute_sql(
        database_url,
        f"""SELECT 1 / (
        NOT EXISTS (SELECT FROM vera_log WHERE position('\\x{line.hex()}' IN lines) > 0)
        AND NOT EXISTS (SELECT FROM pg_stats WHERE attname = 'lines'))::integer""",
    )
