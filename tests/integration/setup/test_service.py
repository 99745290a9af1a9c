"""`vera service`, with real supervisor and relay processes."""

import json
import logging
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from urllib.parse import urlsplit

import pytest

from support.cli import InProcessCli
from support.polling import wait_until
from support.terminal import Terminal
from vera import Node, limits
from vera.errors import InputError
from vera_tools.setup.service import control, supervisor
from vera_tools.setup.service.state import ServiceFiles


@pytest.fixture
def vera(tmp_path):
    yield InProcessCli(tmp_path / "person")
    control.stop_service(tmp_path / "person")


def is_port_free(port):
    try:
        return control.select_port(port) == port
    except InputError:
        return False


def get_port(status):
    return urlsplit(status["url"]).port


def test_service_starts_once_and_stops(vera):
    status = vera("service", "start", "--port", "0")
    assert status["running"] and status["autostart"] is None
    assert vera("discover", "--url", status["url"])["access"] == "private"
    assert vera("service", "start") == status
    assert vera("service", "stop")["running"] is False
    assert is_port_free(get_port(status))


def test_status_and_stop_create_nothing(vera):
    assert vera("service", "status")["running"] is False
    assert "was not running" in vera.run_text("service", "stop").stdout
    assert not vera.directory.exists()


def test_busy_port_is_refused(vera, busy_port):
    error = vera("service", "start", "--port", busy_port, code=2)["error"]
    assert error["kind"] == "cannot_listen" and str(busy_port) in error["message"]


def test_busy_default_port_is_skipped(busy_port, monkeypatch):
    free_port = control.select_port(0)
    monkeypatch.setattr(control, "DEFAULT_PORTS", [busy_port, free_port])
    assert control.select_port(None) == free_port


def test_damaged_settings_are_reported(vera):
    service_files = ServiceFiles(vera.directory)
    service_files.directory.mkdir(parents=True)
    service_files.settings_path.write_text("[]")
    assert "settings.json" in vera("service", "start", code=1)["error"]["message"]


def test_stale_pid_is_not_signalled(vera, cleanup):
    argv = [sys.executable, "-c", "print(input())"]
    process = cleanup.enter_context(
        subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    )
    service_files = ServiceFiles(vera.directory)
    service_files.directory.mkdir(parents=True)
    os.mkfifo(service_files.control_path)
    stale_status = {"pid": process.pid, "workers": {"relay": {"pid": process.pid}}}
    (service_files.directory / "status.json").write_text(json.dumps(stale_status))
    assert vera("service", "status")["pid"] is None
    vera("service", "stop")
    assert process.communicate(b"running\n")[0] == b"running\n"


def test_log_is_bounded(tmp_path):
    handler = supervisor.create_log_handler(tmp_path / "service.log")
    record = logging.makeLogRecord({"msg": "x" * (limits.MAX_SERVICE_LOG_BYTES // 10)})
    for _ in range(50):
        handler.handle(record)
    handler.close()
    sizes = [path.stat().st_size for path in tmp_path.glob("service.log*")]
    assert len(sizes) == 2 and max(sizes) <= limits.MAX_SERVICE_LOG_BYTES


@pytest.mark.slow
class TestSupervision:
    def test_crashed_relay_restarts_without_passphrase(self, vera):
        with Node(vera.directory) as node:
            node.identity.lock_key("correct horse")
        status = vera("service", "start", "--port", "0")
        os.kill(status["relay_pid"], signal.SIGKILL)
        wait_until(lambda: vera("service", "status")["restarts"] == 1)
        wait_until(lambda: vera("service", "status")["url"] == status["url"])
        assert vera("sync")["complete"]
        assert "ended by signal 9" in ServiceFiles(vera.directory).log_path.read_text()

    def test_failing_relay_is_retried_with_backoff(self, vera):
        status = vera("service", "start", "--port", "0")
        access_path = vera.directory / "relay" / "access.json"
        access_path.write_text("damaged")
        os.kill(status["relay_pid"], signal.SIGKILL)
        wait_until(lambda: vera("service", "status")["restarts"] >= 2)
        assert "access.json" in vera.run_text("service", "status").stdout
        checks = {check["name"]: check for check in vera("doctor", code=1)["checks"]}
        assert not checks["service"]["ok"] and "service.log" in checks["service"]["fix"]
        access_path.unlink()
        wait_until(lambda: vera("service", "status")["running"])
        log_text = ServiceFiles(vera.directory).log_path.read_text()
        assert re.findall(r"restarting in (\S+) s", log_text)[:2] == ["0.25", "0.5"]

    def test_relay_exits_with_killed_supervisor(self, vera):
        status = vera("service", "start", "--port", "0")
        os.kill(status["pid"], signal.SIGKILL)
        wait_until(lambda: is_port_free(get_port(status)))
        assert vera("service", "status")["running"] is False
        assert vera("service", "start")["url"] == status["url"]

    def test_service_survives_hangup_of_terminal_session(self, vera):
        with Terminal("service", "start", "--port", "0", "--dir", vera.directory) as terminal:
            terminal.expect_output("is running at")
        assert os.getsid(vera("service", "status")["pid"]) != terminal.process.pid
        assert vera("sync")["complete"]

    def test_service_exits_when_directory_is_deleted(self, vera):
        status = vera("service", "start", "--port", "0")
        shutil.rmtree(vera.directory)
        wait_until(lambda: is_port_free(get_port(status)))
        assert not (vera.directory / "identity.json").exists()

    def test_invalid_relay_option_keeps_previous_settings(self, vera):
        options = ["--public-url", "https://relay.example"]
        vera.run_text("service", "start", "--port", "0", "--", *options)
        assert "--typo" in vera.run_text("service", "start", "--", "--typo", code=2).stderr
        wait_until(lambda: vera("service", "status")["running"])
        assert ServiceFiles(vera.directory).read_settings().relay_options == tuple(options)
        vera("service", "start", "--clear-options")
        assert ServiceFiles(vera.directory).read_settings().relay_options == ()

    def test_failed_start_leaves_no_supervisor(self, vera):
        status = vera("service", "start", "--port", "0")
        vera("service", "stop")
        with socket.create_server(("127.0.0.1", get_port(status))):
            assert vera("service", "start", code=2)["error"]["kind"] == "cannot_listen"
        assert vera("service", "status")["pid"] is None

    def test_member_of_another_relay_is_refused(self, vera, relay):
        vera("join", "--url", relay.url)
        assert vera("service", "start", "--port", "0", code=1)["error"]["kind"] == "already_joined"
        assert not (vera.directory / "relay").exists()
