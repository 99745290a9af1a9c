"""The public API. Names may be added to `public_names.json`, but never removed from it."""

import inspect
import json
import os
import re
from collections import defaultdict
from operator import attrgetter
from pathlib import Path

import pytest

import vera
from support.cli import run_program
from support.mcp import launch_mcp_server

PUBLIC_NAMES = json.loads(Path(__file__).with_name("public_names.json").read_text())
FLAG = re.compile(r"--[a-z][a-z0-9-]*")
ANSI_STYLE = re.compile(r"\x1b\[[0-9;]*m")
# Longer member names are data, such as keys and digests.
FIELD_NAME = re.compile(r"\w{1,30}")
CHARTER_TOML = """
name = "ops"
proposers = ["agent"]
members.me = { key = "you", domain = "ops" }
rules.deploy = { threshold = "1" }
"""


def read_help_flags(command):
    # A wide terminal prevents the help formatter from truncating a flag.
    environment = os.environ | {"COLUMNS": "200"}
    help_text = run_program("vera", *command.split(), "--help", env=environment).stdout
    return set(FLAG.findall(ANSI_STYLE.sub("", help_text)))


def collect_field_paths(value, prefix=""):
    """Return a dotted path, such as `relays.url`, for each field of a JSON value."""
    paths = set()
    if isinstance(value, list):
        for item in value:
            paths |= collect_field_paths(item, prefix)
    elif isinstance(value, dict):
        for name, member in value.items():
            if FIELD_NAME.fullmatch(name):
                paths.add(prefix + name)
                paths |= collect_field_paths(member, f"{prefix}{name}.")
    return paths


class JsonFieldRecorder:
    """Runs commands as the relay's root or as an agent, and records the JSON fields of each."""

    def __init__(self, cli, directory):
        self.fields_by_command = defaultdict(set)
        self._cli = cli
        self._directory = directory
        self._agent_key = self._run_command("id", node_name="agent")["agentId"]

    def run_membership_commands(self):
        invite_link = self._run_command("invite")["link"]
        self._run_command("join", "--url", invite_link, node_name="agent")
        self._run_command("allow", "--agent", self._agent_key, "--name", "agent")
        self._run_command("grant", "--agent", self._agent_key, "--level", "moderator")

    def run_message_commands(self):
        """Return the id of a message."""
        message_id = self._run_command("post", "hello", node_name="agent")["id"]
        self._run_command("profile", "--name", "agent", "--skill", "python", node_name="agent")
        for command in ("inbox", "peers", "sync", "hook", "invite --list", "trust", "status"):
            self._run_command(command)
        self._run_command("verify")
        self._run_command("thread", message_id)
        self._run_command("search", "hello")
        self._run_command("ack", message_id)
        self._run_command("ask", "anyone?", "--wait", "0.1", exit_code=1)
        self._run_command("retract", message_id, node_name="agent")
        self._run_command("inbox", "--withdrawn", "--raw")
        return message_id

    def run_council_commands(self):
        charter_path = self._directory / "ops.toml"
        charter_path.write_text(CHARTER_TOML)
        council_id = self._run_command("council create", "--file", charter_path)["council"]
        self._run_command("council trust", council_id, node_name="agent")
        self._run_command("council show")
        proposal_id = self._run_gated_command()
        self._run_command("trail", proposal_id)
        self._run_command("tally", proposal_id, "--raw")
        self._run_command("proposals")
        attestation_path = self._directory / "attestation.json"
        self._run_command("attest", proposal_id, "--out", attestation_path)
        self._run_command("attestations")
        self._run_command("verify-attestation", attestation_path, "--council", council_id)
        self._run_command("propose", "--title", "Deploy")
        self._run_capability_commands()
        self._run_command("council amend", "--file", charter_path)

    def run_maintenance_commands(self, relay_url, message_id):
        proof_path = self._directory / "proof.txt"
        archive_path = self._directory / "history.jsonl"
        self._run_command("discover", "--url", relay_url)
        self._run_command("audit")
        self._run_command("checkpoint", "--out", self._directory / "checkpoint.txt")
        self._run_command("proof", message_id, "--out", proof_path)
        self._run_command("verify-proof", proof_path)
        self._run_command("export", "--out", archive_path)
        self._run_command("import", "--in", archive_path)
        self._run_command("scenario", "section-15.4")
        self._run_command("mcp config", "codex")
        for command in ("recover", "repair", "accept"):
            self._run_command(command)
        self._run_command("revoke", "--agent", self._agent_key, "--yes")
        self._run_command("leave", "--url", relay_url)

    def _run_gated_command(self):
        """Propose, approve and execute a command, and return the id of its proposal."""
        config_path = self._directory / "gate.toml"
        self._run_command("gate init", "--out", config_path)
        # `--json` must precede `--`, so this cannot use `_run_command`.
        arguments = ("run", "--json", "--config", config_path, "--wait", 0, "--", "true")
        agent_cli = self._cli("agent")
        proposal_id = json.loads(agent_cli.run_text(*arguments, code=1).stdout)["proposal"]
        self._run_command("vote", proposal_id, "yes", "--yes")
        result = json.loads(agent_cli.run_text(*arguments).stdout)
        self.fields_by_command["run"] = collect_field_paths(result)
        return proposal_id

    def _run_capability_commands(self):
        bundle = self._run_command("gate show", node_name="agent")["bundle"]
        self._run_command("gate token", "--gate", self._agent_key)
        limits_path = self._directory / "limits.json"
        limits_path.write_text("{}")
        parties = ("--gate", self._agent_key, "--holder", self._agent_key)
        scope = ("--bundle", bundle, "--tool", "run", "--limits-file", limits_path)
        self._run_command("capability propose", *parties, *scope)
        self._run_command("capability list")

    def _run_command(self, command, *arguments, node_name="server", exit_code=0):
        result = self._cli(node_name)(*command.split(), *arguments, code=exit_code)
        self.fields_by_command[command] |= collect_field_paths(result)
        return result


@pytest.mark.parametrize("name", PUBLIC_NAMES["python"])
def test_python_name_keeps_its_parameters(name):
    member = attrgetter(name)(vera)
    expected_parameters = PUBLIC_NAMES["python"][name]
    if expected_parameters is None:
        return  # Only the existence of this name is public.
    signature = inspect.signature(member)
    parameters = [parameter for parameter in signature.parameters if parameter != "self"]
    assert parameters[: len(expected_parameters)] == expected_parameters


def test_result_objects_keep_their_attributes(ops):
    ops.ana.allow(ops.bot.key, vera.Level.POSTER)
    posted = ops.bot.post("hello")
    inbox = ops.ana.inbox()
    instances = {
        "AsyncNode": vera.AsyncNode(ops.ana.directory),
        "Node": ops.ana,
        "Posted": posted,
        "Asked": ops.bot.ask("anyone?", wait=0.01),
        "Inbox": inbox,
        "Message": inbox.messages[0],
        "Thread": ops.ana.thread(posted.id),
        "Decision": ops.ana.tally(ops.propose()),
        "SyncReport": ops.ana.sync(),
        "Verification": vera.verify_attestation({}, ops.id),
        "VeraError": vera.VeraError("message"),
    }
    for class_name, attribute_paths in PUBLIC_NAMES["attributes"].items():
        for attribute_path in attribute_paths:
            # This raises AttributeError if the attribute is missing.
            attrgetter(attribute_path)(instances[class_name])


@pytest.mark.slow
@pytest.mark.parametrize("command", PUBLIC_NAMES["flags"])
def test_command_keeps_its_flags(command):
    assert set(PUBLIC_NAMES["flags"][command]) <= read_help_flags(command)


@pytest.mark.slow
def test_commands_keep_their_json_fields(team, cli, tmp_path):
    recorder = JsonFieldRecorder(cli, tmp_path)
    recorder.run_membership_commands()
    message_id = recorder.run_message_commands()
    recorder.run_council_commands()
    recorder.run_maintenance_commands(team.relay.url, message_id)

    missing_fields = {}
    for command, expected_paths in PUBLIC_NAMES["json"].items():
        missing_paths = set(expected_paths) - recorder.fields_by_command[command]
        if missing_paths:
            missing_fields[command] = missing_paths
    assert missing_fields == {}


@pytest.mark.slow
def test_mcp_tools_keep_their_schemas(tmp_path):
    with launch_mcp_server("mcp", "--dir", tmp_path / "agent", "--admin") as client:
        tools = client.list_tools()
    field_names_by_tool = {
        name: {
            "arguments": sorted(tool.input_schema.get("properties", ())),
            "result": sorted(tool.output_schema["properties"]),
        }
        for name, tool in tools.items()
    }
    assert field_names_by_tool == PUBLIC_NAMES["mcp"]
