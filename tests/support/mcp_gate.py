"""Runs `vera gate` in front of the stub MCP server in `upstream.py`."""

import json
import re
import sys

from support.console import start_server_command
from support.gates import GateHarness
from support.mcp import launch_mcp_server
from support.paths import TEST_DIRECTORY

UPSTREAM_PATH = TEST_DIRECTORY / "support" / "upstream.py"


def parse_pending_proposal(error_text):
    """Return the proposal's digest from the error of a call that waits for votes."""
    assert error_text.startswith("pending: "), error_text
    return re.search(r"[0-9a-f]{64}", error_text)[0]


class McpGateHarness:
    """Allows the tool `look`, guards `write`, and does not list `hidden`."""

    def __init__(self, ops, directory):
        self.ops = ops
        self.config_path = directory / "gate.toml"
        self.effects_path = directory / "effects"
        self.upstream_command = (sys.executable, UPSTREAM_PATH, self.effects_path)

    def write_config(self, extra_toml="", wait_seconds=0):
        """Write the configuration, and return the options that make `vera gate` use it."""
        self.config_path.write_text(
            f'council = "{self.ops.id}"\nwait_seconds = {wait_seconds}\n'
            f'[tools]\nlook = "allow"\nwrite = {{ rule = "deploy" }}\n{extra_toml}'
        )
        return "--dir", self.ops.gate.directory, "--config", self.config_path

    def connect_stdio(self, extra_toml="", wait_seconds=0):
        options = self.write_config(extra_toml, wait_seconds)
        return launch_mcp_server("gate", *options, "--", *self.upstream_command)

    def serve_http(self, wait_seconds=0):
        """Serve the caller `bot` on a free loopback port."""
        options = self.write_config(f'[callers]\nbot = "{self.ops.bot.key}"', wait_seconds)
        return start_server_command("gate", *options, "--listen", 0, "--", *self.upstream_command)

    def read_effects(self):
        """Return `[tool, arguments]` for each call that the upstream received."""
        if not self.effects_path.exists():
            return []
        return [json.loads(line) for line in self.effects_path.read_text().splitlines()]

    def approve_next_proposal(self):
        [decision] = self.ops.ana.proposals(wait=60)
        self.ops.approve_proposal(decision.proposal.digest)
        return decision.proposal.digest

    def list_outcomes(self, proposal):
        return GateHarness(self.ops).list_outcomes(proposal)
