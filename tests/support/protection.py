"""An admin, a home directory and a git repository, for tests of `vera protect`."""

import os
import subprocess

from support.councils import build_charter_toml
from vera.gate.trail import list_runs
from vera_tools.hooks.command import Client
from vera_tools.protect.inspection import inspect_protection
from vera_tools.protect.model import Host
from vera_tools.protect.service import protect_client, remove_protection

_RULES = '[rules.deploy]\nthreshold = "1/2"'


def create_council(admin, proposers='proposers = ["*"]', rules=_RULES):
    seats = {"admin": (admin.key, "operations")}
    return admin.councils.create(build_charter_toml(seats, rules, proposers)).council


class Machine:
    """Everything that `vera protect` may change is under `root`."""

    def __init__(self, root, admin):
        self.root = root
        self.admin = admin
        self.home = root / "home"
        self.repository = root / "repository"
        self.home.mkdir(parents=True)
        self.repository.mkdir()
        self.host = Host({"HOME": str(self.home)}, root / "system")
        self.run_git("init")

    def run_git(self, *arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        environment = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
        return subprocess.run(
            ["git", *identity, *arguments],
            cwd=self.repository,
            env=environment,
            capture_output=True,
            text=True,
            check=True,
        ).stdout

    def add_worktree(self, name):
        self.run_git("commit", "--allow-empty", "-m", name)
        self.run_git("worktree", "add", self.root / name)
        return self.root / name

    def write_file(self, relative_path, text):
        path = self.root / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode())
        return path

    def take_snapshot(self):
        """Return the mode and content of every path, except git's index."""
        return {
            path: (path.lstat().st_mode, path.read_bytes() if path.is_file() else None)
            for path in self.root.rglob("*")
            if path.name != "index"
        }

    def protect_client(self, client, **options):
        options.setdefault("cwd", self.repository)
        return protect_client(self.admin, Client(client), host=self.host, **options).protection

    def remove_protection(self, client, **options):
        options.setdefault("cwd", self.repository)
        return remove_protection(self.admin.directory, Client(client), host=self.host, **options)

    def list_problem_kinds(self, protection):
        problems = inspect_protection(protection, cwd=self.repository, host=self.host)
        return [problem.kind for problem in problems]


def list_outcomes(admin, proposal):
    """Return the outcome of each call that has used the approval of `proposal`."""
    admin.sync()
    receipts = admin.trails.find_history(proposal).read_receipts()
    return [run.outcome for run in list_runs(list(receipts))]


def vote_on_pending_call(admin, vote, reason=None):
    """Vote on the only waiting proposal, and return its id."""
    [decision] = admin.proposals(wait=30)
    assert admin.vote(decision.proposal.digest, vote, reason).published
    return decision.proposal.digest
