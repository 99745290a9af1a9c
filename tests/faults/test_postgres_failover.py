"""Failover from a real primary to its streaming standby."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from bench.postgres import LocalPostgres, find_free_port
from support.erasure import sign_erasure
from support.peers import Sender, encode_ndjson, send_request, upload_envelopes
from support.pgbouncer import run_pgbouncer
from support.polling import read_metric, wait_until
from support.requirements import require_dependency
from vera import Level, VeraError
from vera.audit import audit_relays

pytestmark = [pytest.mark.embedded, pytest.mark.slow]


class ReplicatedDatabase:
    def __init__(self, stack):
        self.primary = stack.enter_context(LocalPostgres())
        self.standby = stack.enter_context(LocalPostgres(self.primary))
        self.name = self.primary.create_database().rpartition("/")[2]
        # The standby is first, so a process must skip it.
        hosts = f"127.0.0.1:{self.standby.port},127.0.0.1:{self.primary.port}"
        self.url = f"postgresql://vera@{hosts}/{self.name}"

    def query_primary(self, statement):
        return self.primary.execute_sql(self.name, statement)

    def require_synchronous_standby(self):
        self.query_primary("ALTER SYSTEM SET synchronous_standby_names = '*'")
        self.query_primary("SELECT pg_reload_conf()")
        wait_until(
            lambda: self.query_primary("SELECT sync_state FROM pg_stat_replication") == "sync"
        )

    def stop_replication(self):
        """Stop the standby once it has everything that has been committed."""
        lsn = self.query_primary("SELECT pg_current_wal_flush_lsn()")
        query = f"SELECT flush_lsn >= '{lsn}' FROM pg_stat_replication"
        wait_until(lambda: self.query_primary(query) == "t")
        self.standby.stop()

    def promote_stopped_standby(self):
        self.primary.stop()
        self.standby.start()
        self.standby.promote_standby()


@pytest.fixture
def database(cleanup):
    require_dependency(LocalPostgres.find_program_directory(), "PostgreSQL")
    return ReplicatedDatabase(cleanup)


def wait_for_service(relay):
    wait_until(lambda: send_request(relay, "/checkpoint").status == 200)


def test_synchronous_failover_loses_nothing_and_needs_no_operator(database, start_relay, node):
    database.require_synchronous_standby()
    options = ("--open", "--auto-resume", "--database", database.url)
    relays = [start_relay(*options, name=name) for name in ("server", "other")]
    client = node()
    client.join(relays[0].url)
    lease = client.leases.acquire("task:a", 600)
    acknowledged_lines = []

    def post_until_stopped(name):
        sender = Sender(name)
        while not is_stopped:
            line = sender.sign_message().line
            relay = relays[sender.seq % 2]
            wait_until(lambda: send_request(relay, "/log", line).status == 200)  # noqa: B023
            acknowledged_lines.append(line)

    def wait_for_progress():
        expected_count = len(acknowledged_lines) + 20
        wait_until(lambda: len(acknowledged_lines) > expected_count)

    is_stopped = False
    with ThreadPoolExecutor() as pool:
        writers = [pool.submit(post_until_stopped, name) for name in "abc"]
        try:
            wait_for_progress()
            database.primary.stop()
            lines_before_failover = list(acknowledged_lines)
            # No process can restore a line that this standby lacks.
            query = "SELECT string_agg(convert_from(lines, 'UTF8'), '') FROM vera_log"
            wait_until(
                lambda: (
                    set(database.standby.execute_sql(database.name, query).encode().split(b"\n"))
                    >= set(lines_before_failover)
                )
            )
            database.standby.promote_standby()
            wait_for_progress()
        finally:
            is_stopped = True
    for writer in writers:
        writer.result()
    for relay in relays:
        served_lines = send_request(relay, "/log?limit=10000").body.splitlines()
        assert sorted(served_lines[1:]) == sorted(acknowledged_lines)
    assert client.leases.acquire("task:b").fencing_token > lease.fencing_token
    assert client.sync().error is None


def test_line_that_synchronous_standby_lacks_is_not_served(database, start_relay):
    database.require_synchronous_standby()
    relay = start_relay("--open", "--auto-resume", "--database", database.url)
    database.stop_replication()
    cancel_waits = "SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event='SyncRep'"
    count_waits = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'SyncRep'"
    envelope = Sender().sign_message()
    with ThreadPoolExecutor() as pool:
        post = pool.submit(send_request, relay, "/log", envelope.line)
        wait_until(lambda: database.query_primary(count_waits) == "1")
        relay.process.kill()
        assert post.exception()
        # As after a timeout, the row is now visible although the standby lacks it.
        assert database.query_primary(cancel_waits) == "t"
        start = pool.submit(relay.start)
        wait_until(lambda: start.done() or database.query_primary(count_waits) == "1")
        assert relay.log.read_bytes() == b""
        database.standby.start()
        start.result()
    assert send_request(relay, "/log").body == encode_ndjson([envelope])


def test_asynchronous_failover_never_signs_second_history(database, start_relay, node, cli):
    # `--auto-resume` has no effect, because replication is asynchronous.
    options = ("--auto-resume", "--database", database.url)
    writer = start_relay("--open", *options)
    lagging = start_relay(*options, name="lagging")
    author, member = Sender(), Sender("member")
    erased = author.sign_message("erased text")
    upload_envelopes(writer, [erased])
    wait_for_service(lagging)
    lagging.stop()
    database.stop_replication()

    upload_envelopes(writer, [sign_erasure(author, erased), *author.sign_messages(2)])
    signed_checkpoint = send_request(writer, "/checkpoint").body
    node("server").allow(member.key, Level.POSTER)
    writer.stop()
    writer.options = ("--public", *options)
    writer.start()
    writer.stop()
    database.promote_stopped_standby()

    # Neither of these directories shows that the database has lost lines.
    for name in ("lagging", "empty"):
        with pytest.raises(VeraError, match="may lack acknowledged lines; it has 1"):
            start_relay(*options, name=name)
    resume_arguments = ("resume-relay", "--database", database.url, "--size", "4")
    assert cli("lagging")(*resume_arguments, code=1)["error"]["kind"] == "lines_missing"
    assert cli("server")(*resume_arguments)["size"] == 4
    assert cli("server")(*resume_arguments, code=1)["error"]["kind"] == "not_fenced"

    query = "SELECT count(*) FROM vera_log WHERE position('erased text' IN lines) > 0"
    assert database.standby.execute_sql(database.name, query) == "0"
    relay = start_relay(*options, name="empty")
    assert send_request(relay, "/checkpoint").body == signed_checkpoint
    envelopes = [member.sign_message(), author.sign_message()]
    assert upload_envelopes(relay, envelopes) == [None, "not_permitted"]
    assert audit_relays(relay.url).report.ok


def test_running_processes_restore_lines_when_address_moves(database, start_relay, cli, cleanup):
    port = find_free_port()
    pooler_stack = cleanup.enter_context(ExitStack())

    def move_address(server):
        pooler_stack.close()
        return pooler_stack.enter_context(run_pgbouncer(server, database.url, "transaction", port))

    url = move_address(database.primary)
    relays = [start_relay("--open", "--database", url, name=name) for name in ("server", "other")]
    database.stop_replication()
    *lost_envelopes, next_envelope = Sender().sign_messages(4)
    upload_envelopes(relays[0], lost_envelopes)
    database.promote_stopped_standby()
    move_address(database.standby)

    query = "SELECT max(size) FROM vera_log"
    wait_until(lambda: database.standby.execute_sql(database.name, query) == "3")
    for relay in relays:
        assert send_request(relay, "/log", next_envelope.line).status == 503
    size = max(read_metric(relay, "vera_log_envelopes") for relay in relays)
    cli("operator")("resume-relay", "--database", url, "--size", str(int(size)))
    for relay in relays:
        wait_for_service(relay)
        assert send_request(relay, "/log").body == encode_ndjson(lost_envelopes)

    # The former primary has the same lines, and nothing in it shows that it was replaced.
    database.primary.start()
    move_address(database.primary)
    query = "SELECT count(*) > 1 FROM pg_stat_activity WHERE query LIKE '%access_mode%'"
    wait_until(lambda: database.query_primary(query) == "t")
    for relay in relays:
        assert send_request(relay, "/log", next_envelope.line).status == 503
    move_address(database.standby)
    wait_until(lambda: send_request(relays[1], "/log", next_envelope.line).status == 200)
