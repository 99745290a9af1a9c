"""A relay's access mode is private unless a command-line flag has set and persisted another."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.peers import Sender, send_request, upload_envelopes
from support.polling import read_metric, wait_until
from support.relay_processes import RelayCluster
from support.release_fixtures import copy_fixture, restore_database
from vera import Level, VeraError
from vera.wire import discovery
from vera_relay.storage.access_mode import AccessModeFile
from vera_tools.local_relay import LocalRelay

MODES = ["private", "public", "open"]


def probe_mode(relay):
    """Return the mode enforced on a non-member, and assert that discovery advertises that mode."""
    read_status = send_request(relay, "/log").status
    [write_reason] = upload_envelopes(relay, [Sender("non-member").sign_message(ts=1)])
    is_write_refused = write_reason == "not_permitted"
    modes = {(401, True): "private", (200, True): "public", (200, False): "open"}
    mode = modes[read_status, is_write_refused]
    assert send_request(relay, discovery.PATH).json["access"] == mode
    return mode


@pytest.fixture
def cluster(postgres, start_relay):
    return RelayCluster(postgres, start_relay)


def test_default_on_loopback_is_private(start_relay):
    assert probe_mode(start_relay()) == "private"


@pytest.mark.parametrize(
    "mode",
    [
        pytest.param("private", marks=pytest.mark.slow),
        "public",
        pytest.param("open", marks=pytest.mark.slow),
    ],
)
def test_restart_without_flag_keeps_mode(start_relay, mode):
    start_relay(f"--{mode}").stop()
    assert probe_mode(start_relay()) == mode


@pytest.mark.slow
def test_flag_replaces_stored_mode(start_relay):
    start_relay("--open").stop()
    start_relay("--private").stop()
    assert probe_mode(start_relay()) == "private"


@pytest.mark.slow
def test_failed_start_does_not_loosen_mode(start_relay):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        _, occupied_port = listener.getsockname()
        with pytest.raises(VeraError, match="cannot listen"):
            start_relay("--open", "--port", str(occupied_port))
    assert probe_mode(start_relay()) == "private"


@pytest.mark.parametrize(
    "content", ["", "[]", '{"v": 1, "mode": "all"}', '{"v": 2, "mode": "open"}']
)
def test_invalid_mode_file_is_rejected(tmp_path, content):
    (tmp_path / "access.json").write_text(content)
    with pytest.raises(VeraError, match=r"access\.json"):
        AccessModeFile(tmp_path)


@pytest.mark.slow
def test_invalid_mode_file_stops_start(tmp_path):
    directory, _ = copy_fixture("embedded", tmp_path)
    (directory / "server" / "relay" / "access.json").write_text("[]")
    with pytest.raises(VeraError, match=r"access\.json"):
        LocalRelay(directory / "server").stop()


@pytest.mark.slow
def test_embedded_relay_without_stored_mode_is_private(tmp_path):
    directory, _ = copy_fixture("embedded", tmp_path)
    with LocalRelay(directory / "server") as relay:
        assert probe_mode(relay) == "private"


@pytest.mark.slow
def test_postgres_relay_without_stored_mode_is_private(tmp_path, postgres):
    with LocalRelay(tmp_path / "server", "--database", restore_database(postgres)) as relay:
        assert probe_mode(relay) == "private"


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_second_process_without_flag_uses_stored_mode(cluster, mode):
    cluster.start_relay(f"--{mode}")
    assert probe_mode(cluster.start_relay(name="second")) == mode


@pytest.mark.slow
@pytest.mark.parametrize(("before", "after"), [("open", "private"), ("private", "public")])
def test_running_process_follows_mode_change(cluster, before, after):
    first = cluster.start_relay(f"--{before}")
    cluster.start_relay(f"--{after}", name="second")
    assert probe_mode(first) == after


@pytest.mark.slow
def test_waiting_anonymous_reader_is_refused_after_change_to_private(cluster, node):
    first = cluster.start_relay("--public")
    with ThreadPoolExecutor() as pool:
        long_poll = pool.submit(send_request, first, "/log?wait=25")
        wait_until(lambda: read_metric(first, "vera_waiting_readers") == 1)
        second = cluster.start_relay("--private", name="second")
        sender = Sender()
        node("second").allow(sender.key, Level.POSTER)
        assert upload_envelopes(second, [sender.sign_message("secret")]) == [None]
        assert long_poll.result().status == 401


@pytest.mark.slow
def test_connected_member_recovers_after_change_to_private(cluster, node):
    cluster.start_relay("--public")
    root = node("server")
    assert root.sync().error is None
    cluster.start_relay("--private", name="second")
    root.sync()  # This may use the discovery document from before the change.
    assert root.sync().error is None


@pytest.mark.slow
def test_mirror_of_private_relay_stops_after_change_to_public(team, cluster, cli):
    cli("server")("grant", "--agent", cli("mirror").key, "--level", "observer")
    mirror = cluster.start_relay("--root", team.root.key, "--mirror", team.relay.url, name="mirror")
    wait_until(lambda: read_metric(mirror, "vera_mirror_ok", url=team.relay.url) == 1)
    cluster.start_relay("--public", name="second")
    team.root.post("secret")
    wait_until(lambda: read_metric(mirror, "vera_mirror_ok", url=team.relay.url) == 0)
    assert b"secret" not in send_request(mirror, "/log").body


@pytest.mark.slow
def test_running_process_refuses_requests_after_newer_migration(cluster, postgres):
    relay = cluster.start_relay("--open")
    postgres.execute_sql(cluster.database_url, "UPDATE vera_relay SET format = format + 1")
    assert send_request(relay, "/log").status == 503


@pytest.mark.slow
@pytest.mark.embedded
@pytest.mark.parametrize("mode", MODES)
def test_move_to_database_carries_mode(start_relay, cluster, cli, mode):
    start_relay(f"--{mode}").stop()
    cli("server")("move-relay", "--to-database", cluster.database_url)
    assert probe_mode(cluster.start_relay()) == mode


@pytest.mark.slow
@pytest.mark.embedded
@pytest.mark.parametrize(("old_mode", "mode"), [("open", "private"), ("private", "public")])
def test_move_from_database_carries_mode(start_relay, cluster, cli, old_mode, mode):
    start_relay(f"--{old_mode}").stop()
    cluster.start_relay(f"--{mode}").stop()
    cli("server")("move-relay", "--from-database", cluster.database_url)
    assert probe_mode(start_relay()) == mode
