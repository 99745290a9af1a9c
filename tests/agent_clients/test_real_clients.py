"""Runs `scenarios.py` for each real client, in namespaces that isolate it from this machine."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.agent_clients import CLIENT_PROGRAM_DIRECTORY, SESSION_CLASSES
from support.paths import REPOSITORY_DIRECTORY
from support.requirements import require_dependency

# The namespaces have loopback alone and their own /etc. Their processes end with the test.
UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
SETUP_SCRIPT = 'PATH=$PATH:/usr/sbin:/sbin ip link set lo up && mount -n --bind "$0" /etc && "$@"'
TIMEOUT_SECONDS = 400


@pytest.mark.slow
@pytest.mark.timeout(TIMEOUT_SECONDS + 10)
@pytest.mark.parametrize("client", SESSION_CLASSES)
def test_real_client_is_guarded(client, tmp_path):
    require_dependency(CLIENT_PROGRAM_DIRECTORY.is_dir(), "tests/agent_clients/node_modules")
    has_namespaces = shutil.which("unshare") and subprocess.call([*UNSHARE, "true"]) == 0
    require_dependency(has_namespaces, "support for user namespaces")
    system_directory = tmp_path / "etc"
    system_directory.mkdir()
    (system_directory / "passwd").write_text(f"root:x:0:0::{tmp_path}:/bin/bash\n")
    (system_directory / "vera-test-namespace").touch()
    if Path("/etc/ld.so.cache").exists():
        shutil.copy("/etc/ld.so.cache", system_directory)

    scenarios = Path(__file__).with_name("scenarios.py")
    pytest_argv = [sys.executable, "-m", "pytest", scenarios, "-q", "--tb=short"]
    pytest_argv += ["-k", client, "--basetemp", tmp_path / "run", "-p", "no:cacheprovider"]
    process = subprocess.run(
        [*UNSHARE, "sh", "-c", SETUP_SCRIPT, system_directory, *pytest_argv],
        cwd=REPOSITORY_DIRECTORY,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )
    assert process.returncode == 0, process.stdout
