"""A home directory, repositories and stub clients, for tests of `vera init` and `vera doctor`."""

import os
import shutil
import subprocess
from functools import partial

from support.cli import InProcessCli
from support.requirements import require_dependency
from vera_tools.cli.commands import doctor, init
from vera_tools.hooks.command import Client, stop_daemon
from vera_tools.protect.model import Host
from vera_tools.protect.service import list_protections
from vera_tools.setup.hook_calls import send_hook_call
from vera_tools.setup.service.control import stop_service

PASSPHRASE = "correct horse"


class Workstation:
    """Replaces this process's environment, so that no real client is found or configured."""

    def __init__(self, root, monkeypatch):
        self.root = root
        self.home = root / "home"
        self.directory = self.home / "vera"
        self.passphrase_file = root / "passphrase"
        self.vera = InProcessCli(self.directory)
        self._monkeypatch = monkeypatch
        self._program_directory = root / "bin"
        self._program_directory.mkdir(parents=True)
        self.home.mkdir()
        self.passphrase_file.write_text(f"{PASSPHRASE}\n")
        for program in ("git", "bash"):
            require_dependency(shutil.which(program), program)
            (self._program_directory / program).symlink_to(shutil.which(program))
        for name in list(os.environ):
            if not name.startswith(("PYTHON", "PYTEST", "COVERAGE", "VERA_", "LD_")):
                monkeypatch.delenv(name)
        monkeypatch.setenv("HOME", str(self.home))
        monkeypatch.setenv("PATH", str(self._program_directory))
        monkeypatch.setenv("VERA_DIR", str(self.directory))
        monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
        for module in (init, doctor):
            monkeypatch.setattr(module, "Host", partial(Host, system_root=root / "system"))
        self.repository = self.enter_repository("shop")

    def __enter__(self):
        return self

    def __exit__(self, *exception_info):
        for agent_directory in self.directory.glob("agents/*"):
            stop_daemon(agent_directory)
        stop_service(self.directory)

    def require_passphrase(self):
        self._monkeypatch.delenv("VERA_ALLOW_UNLOCKED")

    def install_client(self, program):
        """Put an empty `program` on `PATH`."""
        (self._program_directory / program).touch(0o755)

    def enter_directory(self, path):
        path.mkdir(exist_ok=True)
        self._monkeypatch.chdir(path)
        return path

    def enter_repository(self, name):
        path = self.enter_directory(self.home / name)
        self.run_git("init")
        return path

    def run_git(self, *arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        return subprocess.check_output(["git", *identity, *arguments], stderr=subprocess.STDOUT)

    def run_init(self, *arguments, **options):
        """Run `vera init` for Claude Code on a free port, and return its JSON."""
        return self.vera("init", "--client", Client.CLAUDE_CODE, "--port", 0, *arguments, **options)

    def send_call(self, command):
        """Send `command` to the first agent's hook. It is not executed."""
        return send_hook_call(list_protections(self.directory)[0], command)

    def take_snapshot(self):
        """Return the content of each file, except caches and sync state."""
        return {
            path: path.read_bytes()
            for path in self.home.rglob("*")
            # The relay writes `checkpoint` in the background, through a temporary file.
            if not (path.parent.name == "relay" and "checkpoint" in path.name)
            if path.is_file() and ".sqlite" not in path.name and path.suffix != ".cache"
        }
