"""Cursor, Copilot CLI and OpenCode, simulated from their documentation.

Each simulation reads the files that `vera protect` wrote, and runs the real hook. None runs a tool.
"""

import json
import os
import shutil
import subprocess

import pytest

from support.paths import TEST_DIRECTORY
from support.protection import list_outcomes, vote_on_pending_call
from support.requirements import require_dependency

pytestmark = pytest.mark.slow

GUARDED_COMMAND = "terraform destroy"


class SimulatedClient:
    """`check_call` returns None if the call may run, and otherwise the text for the model."""

    def __init__(self, machine, protection):
        self.cwd = str(machine.repository)
        self.hook_file = protection.files[0]
        self.call_count = 0
        self._environment = {"HOME": str(machine.home), "PATH": os.environ["PATH"]}

    def run_process(self, argv, event):
        options = {"cwd": self.cwd, "env": self._environment, "capture_output": True, "text": True}
        return subprocess.run(argv, input=json.dumps(event), **options)

    def get_handler(self, event_name):
        settings = json.loads(self.hook_file.read_text())
        assert settings["version"] == 1
        [handler] = settings["hooks"][event_name]
        return handler


class Cursor(SimulatedClient):
    client = "cursor"

    def _run_hook(self, event_name, command, **fields):
        fields |= {
            "conversation_id": "conversation",
            "generation_id": "generation",
            "hook_event_name": event_name,
            "workspace_roots": [self.cwd],
            "tool_name": "Shell",
            "tool_input": {"command": command},
            "tool_use_id": f"call-{self.call_count}",
            "cwd": self.cwd,
        }
        return self.run_process(["sh", "-c", self.get_handler(event_name)["command"]], fields)

    def check_call(self, command):
        assert self.get_handler("preToolUse")["failClosed"] is True
        self.call_count += 1
        process = self._run_hook("preToolUse", command)
        reply = json.loads(process.stdout or "{}")
        if process.returncode == 0 and reply.get("permission") == "allow":
            return None
        return reply.get("agent_message", process.stderr)

    def report_success(self, command):
        self._run_hook("postToolUse", command, tool_output='{"exitCode": 0}')


class Copilot(SimulatedClient):
    client = "copilot"

    def _run_hook(self, event_name, command, **fields):
        fields |= {"sessionId": "session", "timestamp": self.call_count, "cwd": self.cwd}
        fields |= {"toolName": "bash", "toolArgs": json.dumps({"command": command})}
        return self.run_process(["bash", "-c", self.get_handler(event_name)["bash"]], fields)

    def check_call(self, command):
        self.call_count += 1
        process = self._run_hook("preToolUse", command)
        reply = json.loads(process.stdout or "{}")
        if process.returncode == 0 and reply.get("permissionDecision") != "deny":
            return None
        return reply.get("permissionDecisionReason", process.stderr)

    def report_success(self, command):
        result = {"resultType": "success", "textResultForLlm": "done"}
        self._run_hook("postToolUse", command, toolResult=result)


class OpenCode(SimulatedClient):
    client = "opencode"
    api_version = 1

    def run_plugin(self, stage, command, **fields):
        require_dependency(shutil.which("node"), "Node.js")
        host_script = TEST_DIRECTORY / "js" / "opencode-host.js"
        argv = ["node", host_script, self.hook_file, str(self.api_version), stage]
        process = self.run_process(
            argv, {"id": f"call-{self.call_count}", "command": command, **fields}
        )
        assert process.returncode == 0, process.stderr
        return json.loads(process.stdout)

    def check_call(self, command):
        self.call_count += 1
        return self.run_plugin("before", command)

    def report_success(self, command):
        assert self.run_plugin("after", command) is None


class OpenCode2(OpenCode):
    api_version = 2


@pytest.fixture
def protect_simulation(machine):
    protections = []

    def create_simulation(simulation_class):
        protections.append(machine.protect_client(simulation_class.client, wait_seconds=0))
        return simulation_class(machine, protections[-1])

    yield create_simulation
    for protection in protections:
        machine.remove_protection(protection.client)


@pytest.mark.parametrize("simulation_class", [Cursor, Copilot, OpenCode, OpenCode2])
def test_documented_client_is_guarded(machine, protect_simulation, simulation_class):
    client = protect_simulation(simulation_class)
    assert client.check_call("git status") is None
    assert "denied by the policy" in client.check_call(f"rm {client.hook_file}")
    assert "pending" in client.check_call(GUARDED_COMMAND)
    proposal = vote_on_pending_call(machine.admin, "yes")
    assert client.check_call(GUARDED_COMMAND) is None
    client.report_success(GUARDED_COMMAND)
    assert list_outcomes(machine.admin, proposal) == ["succeeded"]
    assert "pending" in client.check_call(GUARDED_COMMAND)
    vote_on_pending_call(machine.admin, "no", "no backup")
    assert "no backup" in client.check_call(GUARDED_COMMAND)


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        ("/missing/python", "not found"),
        ("kill -KILL $$", "ended with SIGKILL"),
        ("exit 1", "ended with 1"),
        ("exec tail -f /dev/null", "did not exit within"),
    ],
)
def test_opencode_plugin_fails_closed(protect_simulation, command, expected_message):
    client = protect_simulation(OpenCode2)
    timeout_seconds = 0.1 if "tail" in command else 60
    hook = {"command": command, "timeoutSeconds": timeout_seconds}
    with client.hook_file.open("a") as plugin_file:
        plugin_file.write(f"HOOKS[BEFORE] = HOOKS[AFTER] = {json.dumps(hook)};\n")
    assert expected_message in client.check_call("git status")
    client.report_success("git status")


@pytest.mark.parametrize(
    ("fields", "expected_outcome"),
    [({"status": "error"}, "failed"), ({"background": True}, "unknown")],
)
def test_opencode_call_without_result_is_not_a_success(
    machine, protect_simulation, fields, expected_outcome
):
    client = protect_simulation(OpenCode2)
    command = f"{GUARDED_COMMAND} -target={expected_outcome}"
    assert "pending" in client.check_call(command)
    proposal = vote_on_pending_call(machine.admin, "yes")
    assert client.run_plugin("before", command, **fields) is None
    client.run_plugin("after", command, **fields)
    assert list_outcomes(machine.admin, proposal) == [expected_outcome]
