"""Several relay processes on one database enforce one policy, directly or behind PgBouncer."""

import asyncio
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import asyncpg
import pytest

from support.attachments import compute_sha256, download_blob, sign_attachment, upload_blob
from support.erasure import LONG_REWRITE_WAIT
from support.faults import WRONG_CLOCK, inject_child_fault
from support.peers import Sender, send_request, upload_envelopes
from support.pgbouncer import run_pgbouncer
from support.polling import read_metric, wait_until
from support.relay_processes import RelayCluster
from vera import Level, VeraError, limits
from vera.admission.examiner import Examiner
from vera.audit import audit_relays
from vera.leases.arbitration import LeaseTaken
from vera.system.clock import get_time_ms
from vera.trust.permits import Permit, sign_permit
from vera.wire import discovery

pytestmark = [pytest.mark.embedded, pytest.mark.slow]


@pytest.fixture
def cluster(postgres, start_relay):
    return RelayCluster(postgres, start_relay)


@pytest.fixture
def relays(cluster):
    return [cluster.start_relay(name=name) for name in ("server", "other")]


def can_post(relay, sender):
    return upload_envelopes(relay, [sender.sign_message()]) != ["not_permitted"]


def test_allow_list_holds_on_every_process(cluster, relays, node, cli, start_relay):
    first, second = relays
    admitted, barred, removed = map(Sender, ["admitted", "barred", "removed"])
    root, other = node("server"), node("other")
    for sender in (admitted, barred, removed):
        root.allow(sender.key, Level.POSTER)
    wait_until(lambda: can_post(second, removed))  # The first process has had no request.
    assert can_post(second, barred)
    outdated_directory = root.directory.with_name("outdated")
    outdated_directory.mkdir()
    shutil.copy(root.directory / "allowlist.json", outdated_directory)

    root.allow(removed.key, None)
    other.allow(barred.key, Level.OBSERVER)
    assert not can_post(second, barred)
    assert not can_post(first, barred)
    assert not can_post(second, removed)
    assert list(other.node_directory.trust_files.allowlist.read()) == [barred.key]

    first.stop()
    first.start()
    relays += [cluster.start_relay(name=name) for name in ("empty", "outdated")]
    cli("moved")("move-relay", "--from-database", cluster.database_url)
    assert can_post(start_relay(name="moved"), admitted)
    moved_entries = node("moved").node_directory.trust_files.allowlist.read()
    assert moved_entries == {admitted.key: Level.POSTER, barred.key: Level.OBSERVER}
    for relay in relays:
        enforced_entries = json.loads(relay.log.with_name("allowlist.json").read_bytes())
        assert enforced_entries == {admitted.key: "poster", barred.key: "observer"}


def test_allow_list_is_moved_into_database(start_relay, cluster, node, cli):
    sender = Sender()
    start_relay("--private").stop()
    node("server").allow(sender.key, Level.POSTER)
    cli("server")("move-relay", "--to-database", cluster.database_url)
    relay = cluster.start_relay(name="other")
    assert can_post(relay, sender)
    assert not can_post(relay, Sender("non-member"))


def test_invalid_or_deleted_file_changes_no_other_process(relays, node):
    first, second = relays
    sender = Sender()
    node("server").allow(sender.key, Level.POSTER)
    assert can_post(first, sender)
    path = first.directory / "allowlist.json"
    path.write_text("{")
    assert send_request(first, "/health").status == 503
    assert can_post(second, sender)
    path.unlink()
    assert can_post(first, sender)


def test_operators_and_roots_hold_on_running_processes(cluster, relays, node):
    first, second = relays
    operator = node("operator")

    def is_operator():
        send_request(first, "/health")
        with operator.sync_service.open_connection(second.url) as connection:
            try:
                return Examiner(operator.node_directory, connection).list_applicants() == []
            except VeraError:
                return False

    assert not is_operator()
    node("server").trust.add_anchor("operators", operator.key)
    assert is_operator()
    node("server").trust.remove_anchor(operator.key)
    assert not is_operator()

    old_root, new_root = node("server").key, Sender("root")
    assert not can_post(second, new_root)
    cluster.start_relay("--root", new_root.key, name="third")
    first.stop()
    first.start()
    for relay in relays:
        assert can_post(relay, new_root)
        assert old_root.encode() not in send_request(relay, discovery.PATH).body


def test_adopted_permit_holds_on_every_process(relays, node):
    first, second = relays
    root, sender = node("server"), Sender()
    permit = Permit("grant", root.key, 1, sender.key, Level.POSTER)
    documents = [sign_permit(root.node_directory.signer, permit, get_time_ms())]
    assert not can_post(first, sender)
    node("other").members.bundles.adopt_permits(documents, "bundle")
    assert send_request(second, "/health").status == 200
    assert read_metric(second, "vera_log_envelopes") == 0  # The permit is in no envelope.
    assert can_post(first, sender)


def test_attachments_and_their_quota_are_shared(cluster):
    options = ("--open", "--attachment-quota", "1")
    relays = [cluster.start_relay(*options, name=name) for name in ("server", "other")]
    content = bytes(limits.MIB - 1)
    sender = Sender()
    envelopes = [sign_attachment(sender, content) for _ in relays]
    with ThreadPoolExecutor() as pool:
        responses = pool.map(upload_blob, relays, envelopes, [content] * 2)
        statuses = [response.status for response in responses]
    assert sorted(statuses) == [201, 403]
    upload_envelopes(relays[0], envelopes)
    stored_id = envelopes[statuses.index(201)].id
    for relay in relays:
        assert download_blob(relay, stored_id, compute_sha256(content)).body == content


@pytest.mark.parametrize("is_pooled", [False, True])
def test_rate_limits_are_shared(cluster, postgres, cleanup, is_pooled):
    if is_pooled:
        pooler = run_pgbouncer(postgres, cluster.database_url, "transaction")
        cluster.database_url = cleanup.enter_context(pooler)
    options = ("--open", "--rate-limit", "1", "--address-rate-limit", "15")
    first, second = (cluster.start_relay(*options, name=name) for name in ("server", "other"))
    envelopes = Sender().sign_messages(200)
    upload_envelopes(first, envelopes)

    def get_detail(relay, line):
        return send_request(relay, "/log", line).json.get("detail", "")

    # A duplicate is not charged to its key, so only the first process has charged this one.
    wait_until(lambda: "this key" in get_detail(second, envelopes[0].line))
    assert upload_envelopes(second, [Sender("other").sign_message()]) == [None]
    upload_envelopes(first, [b"junk"] * 1000)
    wait_until(lambda: send_request(second, "/log", b"junk").status == 503)
    new_relay = cluster.start_relay(*options, name="third")
    assert "this address" in get_detail(new_relay, b"junk")


def test_process_with_fast_clock_does_not_end_lease(cluster, node, tmp_path):
    first = cluster.start_relay("--open")
    with inject_child_fault(WRONG_CLOCK.format(minutes=10), tmp_path):
        second = cluster.start_relay("--open", name="other")
    holder, rival = node("holder"), node("rival")
    holder.join(first.url)
    rival.join(second.url)
    holder.leases.acquire("task:a", ttl=300)
    with pytest.raises(LeaseTaken):
        rival.leases.acquire("task:a")
    assert rival.leases.acquire("task:b")


def test_concurrent_rotations_hold_on_every_process(relays, node):
    members = [node(name) for name in "abcd"]
    link = node("server").members.invite(uses=4).link.text()
    for member, relay in zip(members, relays * 2, strict=True):
        assert member.join(link.replace(relays[0].url, relay.url)).error is None
    retired = Sender()
    retired.signer = members[0].identity.signer
    retired.seq = 1000
    retired.link = "0" * 64
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda member: member.keys.rotate(), members))
    for relay in relays:
        assert upload_envelopes(relay, [retired.sign_message()]) == ["retired"]
    assert all(node(name).post("after the rotation").published for name in "abcd")


@pytest.mark.parametrize("pool_mode", ["session", "transaction"])
def test_relay_works_behind_pgbouncer(cluster, postgres, cleanup, node, tmp_path, pool_mode):
    direct_url = cluster.database_url
    cluster.database_url = cleanup.enter_context(run_pgbouncer(postgres, direct_url, pool_mode))
    with inject_child_fault(LONG_REWRITE_WAIT, tmp_path):
        relays = [cluster.start_relay("--open", name=name) for name in ("server", "other")]

    def write_chain(name):
        for index, envelope in enumerate(Sender(name).sign_messages(10)):
            assert upload_envelopes(relays[index % 2], [envelope]) == [None]

    with ThreadPoolExecutor() as pool:
        long_poll = pool.submit(send_request, relays[1], "/log?from=0&wait=50")
        wait_until(lambda: read_metric(relays[1], "vera_waiting_readers") == 1)
        upload_envelopes(relays[0], [Sender().sign_message()])
        assert long_poll.result().body
        list(pool.map(write_chain, "abcd"))

    author = node("author")
    author.join(relays[0].url)
    path = tmp_path / "report.txt"
    path.write_text("content")
    posted = author.post("with an attachment", attachments=[path])
    assert postgres.execute_sql(direct_url, "SELECT count(*) FROM vera_blobs") == "1"
    assert author.leases.acquire("task:a")
    assert author.erase(posted.id).error is None
    assert postgres.execute_sql(direct_url, "SELECT count(*) FROM vera_rewrites") == "0"
    assert audit_relays(relays[1].url).report.ok
    # Consecutive queries use different sessions of the pooler. None has a setting left in it.
    query = "SELECT name FROM pg_settings WHERE source = 'session' AND name = 'jit'"

    async def list_session_settings():
        connection = await asyncpg.connect(cluster.database_url, statement_cache_size=0)
        rows = [row for _ in range(10) for row in await connection.fetch(query)]
        await connection.close()
        return rows

    assert asyncio.run(list_session_settings()) == []


@pytest.mark.parametrize(
    ("pool_mode", "synchronous_commit", "message"),
    [
        ("transaction", "off", "synchronous_commit is off"),
        ("statement", "on", "not allowed in statement pooling mode"),
    ],
)
def test_unsafe_pooler_is_refused(cluster, postgres, pool_mode, synchronous_commit, message):
    name = cluster.database_url.rpartition("/")[2]
    postgres.execute_sql(name, f"ALTER DATABASE {name} SET synchronous_commit={synchronous_commit}")
    pooler = run_pgbouncer(postgres, cluster.database_url, pool_mode)
    with pooler as cluster.database_url, pytest.raises(VeraError, match=message):
        cluster.start_relay()
