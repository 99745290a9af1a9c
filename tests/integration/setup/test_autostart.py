"""The units for systemd and launchd. `PATH` has only stubs of `systemctl` and `launchctl`."""

import plistlib
import sys

import platformdirs
import pytest

from support.cli import InProcessCli
from vera_tools.setup.service import autostart, control

# It records its arguments, fails as `STUB_FAILURE` says, and starts a unit as the real one would.
STUB_SOURCE = """
import os, plistlib, shlex, subprocess, sys
from pathlib import Path

arguments = sys.argv[1:]
with open(Path.home() / "calls", "a") as file:
    print(*arguments, file=file)
if os.environ.get("STUB_FAILURE") in arguments:
    sys.exit("stub failure")
argv = None
if "enable" in arguments:
    unit = (Path.home() / ".config/systemd/user" / arguments[-1]).read_text()
    argv = shlex.split(unit.split("ExecStart=:")[1].splitlines()[0])
if "bootstrap" in arguments:
    argv = plistlib.loads(Path(arguments[-1]).read_bytes())["ProgramArguments"]
if argv:
    subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
"""


@pytest.fixture
def home(tmp_path, monkeypatch):
    home = tmp_path / "my home"
    (home / "bin").mkdir(parents=True)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("PATH", str(home / "bin"))
    monkeypatch.delenv("XDG_DATA_HOME", raising=False)
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    return home


@pytest.fixture
def default_directory(home):
    return platformdirs.user_data_path("vera", appauthor=False)


@pytest.fixture
def vera(default_directory, monkeypatch):
    """The default directory, as if `home` were the account's permanent home directory."""
    monkeypatch.setattr(autostart, "_is_temporary", lambda directory: False)
    monkeypatch.setattr(autostart, "_is_account_home", lambda directory: True)
    yield InProcessCli(default_directory)
    control.stop_service(default_directory)


def install_stub(home, program):
    (home / "stub.py").write_text(STUB_SOURCE)
    path = home / "bin" / program
    path.write_text(f'#!/bin/sh\nexec "{sys.executable}" "$HOME/stub.py" "$@"\n')
    path.chmod(0o755)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("init_system", "stop_command"),
    [(autostart.Systemd(), "disable --now vera.service"), (autostart.Launchd(), "bootout")],
    ids=["systemd", "launchd"],
)
def test_unit_runs_the_service_until_stop(vera, home, init_system, stop_command):
    install_stub(home, init_system.program)
    status = vera("service", "start", "--port", "0")
    assert status["running"] and status["autostart"] == init_system.name
    calls = (home / "calls").read_text()
    assert vera("service", "start") == status
    assert (home / "calls").read_text() == calls
    vera("service", "stop")
    assert stop_command in (home / "calls").read_text()
    assert not init_system.unit_path.exists()


@pytest.mark.slow
@pytest.mark.parametrize("failing_command", ["show-environment", "enable"])
def test_unusable_manager_leaves_no_unit(vera, home, monkeypatch, failing_command):
    install_stub(home, "systemctl")
    monkeypatch.setenv("STUB_FAILURE", failing_command)
    process = vera.run_text("service", "start", "--port", "0")
    assert "is running" in process.stdout
    assert ("stub failure" in process.stderr) == (failing_command == "enable")
    assert not autostart.Systemd().unit_path.exists()


def test_only_default_directory_gets_a_unit(vera, home):
    assert autostart.list_init_systems(vera.directory)
    assert not autostart.list_init_systems(home / "other")


@pytest.mark.parametrize(
    ("function_name", "value"), [("_is_temporary", False), ("_is_account_home", True)]
)
def test_temporary_directory_or_changed_home_gets_no_unit(
    default_directory, tmp_path, monkeypatch, function_name, value
):
    monkeypatch.setattr(autostart.tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(autostart, function_name, lambda directory: value)
    assert not autostart.list_init_systems(default_directory)


def test_launch_agent_restarts_only_after_failure():
    properties = plistlib.loads(autostart.Launchd().format_unit(["python", "a & <b>"]))
    assert properties["ProgramArguments"] == ["python", "a & <b>"]
    assert properties["RunAtLoad"] and properties["KeepAlive"] == {"SuccessfulExit": False}


def test_systemd_arguments_are_escaped():
    unit = autostart.Systemd().format_unit(["/python", '100% "$x"\\\nUser=root'])
    assert rb'ExecStart=:"/python" "100%% \"$x\"\\\nUser=root"' in unit.splitlines()
