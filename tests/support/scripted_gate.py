"""Runs `vera gate` in front of `scripted_upstream.py`, with clients that use no SDK."""

import json
import subprocess
import sys
from itertools import takewhile

from support.cli import PROGRAM_DIRECTORY
from support.gates import GateHarness
from support.paths import TEST_DIRECTORY
from support.polling import wait_until
from support.rpc_clients import HttpRpcClient, StdioRpcClient

TOOLS_TOML = '[tools]\nlook = "allow"\nwrite = { rule = "deploy" }\n'


def build_tool(name, **fields):
    schema = {"type": "object", "properties": {"path": {"type": "string"}}}
    return {"name": name, "inputSchema": schema, **fields}


def is_running(pid):
    result = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return result.stdout.strip()[:1] not in ("", "Z")


class ScriptedGate:
    """By default it allows the tool `look`, guards `write`, and does not list `hidden`."""

    def __init__(self, ops, directory, cleanup):
        self.ops = ops
        self.directory = directory
        self.config_path = directory / "gate.toml"
        self.log_path = directory / "gate.log"
        script = TEST_DIRECTORY / "support" / "scripted_upstream.py"
        self.server_arguments = ["--", sys.executable, "-P", script, directory]
        self._cleanup = cleanup
        self.set_tools(*map(build_tool, ("look", "write", "hidden")))

    def set_tools(self, *tools):
        self._replace_file("tools.json", json.dumps(tools))

    def write_config(self, tables=TOOLS_TOML, settings="wait_seconds = 0", callers=("bot", "ci")):
        caller_lines = "".join(f'{name} = "{getattr(self.ops, name).key}"\n' for name in callers)
        text = f'council = "{self.ops.id}"\n{settings}\n{tables}\n[callers]\n{caller_lines}'
        self._replace_file("gate.toml", text)

    def build_command(self, *options):
        if not self.config_path.exists():
            self.write_config()
        gate_options = ("--dir", self.ops.gate.directory, "--config", self.config_path, *options)
        return [PROGRAM_DIRECTORY / "vera", "gate", *gate_options, *self.server_arguments]

    def build_subcommand(self, *arguments):
        options = ("--dir", self.ops.gate.directory, "--config", self.config_path)
        return "gate", *arguments, *options, *self.server_arguments

    def start_stdio(self):
        client = StdioRpcClient(self.build_command(), self.log_path)
        self._cleanup.callback(client.close)
        self.process = client.process
        return client

    def connect_stdio(self, **capabilities):
        client = self.start_stdio()
        client.initialize_session(**capabilities)
        return client

    def start_http(self, port=0):
        command = list(map(str, self.build_command("--json", "--listen", port)))
        with self.log_path.open("wb") as log_file:
            self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log_file)
        self._cleanup.enter_context(self.process)
        self._cleanup.callback(self.process.terminate)
        output = b"".join(takewhile(lambda line: line != b"}\n", self.process.stdout))
        self.url = json.loads(output + b"}")["url"]

    def sign_token(self, caller):
        harness = GateHarness(self.ops)
        with harness.service:
            return harness.sign_token(getattr(self.ops, caller))

    def connect_http(self, caller="bot", **capabilities):
        client = HttpRpcClient(self.url, self.sign_token(caller))
        self._cleanup.callback(client.close)
        client.initialize_session(**capabilities)
        client.open_stream()
        return client

    def read_lines(self, file_name):
        path = self.directory / file_name
        return path.read_text().splitlines() if path.exists() else []

    def list_received(self, method):
        """Return the parameters of each message with `method` that the server has read."""
        messages = map(json.loads, self.read_lines("received"))
        return [message.get("params") for message in messages if message.get("method") == method]

    def create_file(self, file_name):
        (self.directory / file_name).touch()

    def wait_for_log(self, text):
        wait_until(lambda: text in self.log_path.read_text())

    def wait_for_proposal(self):
        [decision] = self.ops.ana.proposals(wait=60)
        return decision.proposal.digest

    def approve_next_proposal(self):
        proposal = self.wait_for_proposal()
        self.ops.approve_proposal(proposal)
        return proposal

    def list_outcomes(self, proposal):
        harness = GateHarness(self.ops)
        with harness.service:
            return harness.list_outcomes(proposal)

    def _replace_file(self, file_name, text):
        temporary_path = self.directory / f"{file_name}.new"
        temporary_path.write_text(text)
        temporary_path.replace(self.directory / file_name)
