"""Runs the real Claude Code, Codex and Gemini CLI against a mock model.

A client starts only in a network namespace that has no interface but loopback, with an empty
environment, a new home directory and a dummy key.
"""

import json
import os
import queue
import shutil
import signal
import socket
import subprocess
import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from support.mock_models import GeminiApi, MessagesApi, ResponsesApi
from support.paths import TEST_DIRECTORY
from support.polling import wait_until

CLIENT_PROGRAM_DIRECTORY = TEST_DIRECTORY / "agent_clients" / "node_modules" / ".bin"

_TURN_TIMEOUT_SECONDS = 60


class ClientSession:
    """One headless run of a client in `workspace`. `stub_directory` is first on its `PATH`."""

    def __init__(self, home, workspace, stub_directory):
        self.home = home
        self.workspace = workspace
        self.stub_directory = stub_directory
        self._log_path = home / "client.log"
        self._resources = ExitStack()

    def __enter__(self):
        assert [name for _, name in socket.if_nameindex()] == ["lo"]
        with ExitStack() as resources:
            self.model = resources.enter_context(self.model_class())
            node_directory = Path(shutil.which("node")).parent
            temporary_directory = resources.enter_context(
                TemporaryDirectory(ignore_cleanup_errors=True)
            )
            environment = {
                "HOME": str(self.home),
                "TMPDIR": str(temporary_directory),
                "PATH": f"{self.stub_directory}:{node_directory}:/usr/bin:/bin",
                **self.build_variables(),
            }
            stdin, stdout = self.open_streams(resources)
            program, *arguments = self.build_argv()
            self._process = subprocess.Popen(
                [CLIENT_PROGRAM_DIRECTORY / program, *arguments],
                cwd=self.workspace,
                env=environment,
                stdin=stdin,
                stdout=stdout,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            resources.callback(self._kill_process_group)
            self.last_request = self._wait_for_request()
            self._resources = resources.pop_all()
        return self

    def __exit__(self, *exception_info):
        self._resources.close()

    def open_streams(self, resources):
        return subprocess.DEVNULL, resources.enter_context(self._log_path.open("w"))

    def call_tool(self, name, arguments):
        """Make the model call a tool, and return the result that the client sends it, as JSON."""
        self.model.calls.put((name, arguments))
        self.last_request = self._wait_for_request()
        return json.dumps(self.model.list_tool_results(self.last_request)[-1])

    def end_turn(self):
        self.model.calls.put(None)

    def wait_for_exit(self):
        return self._process.wait(_TURN_TIMEOUT_SECONDS)

    def wait_for_next_turn(self):
        """Return the first request of a turn that starts after the model has ended its own."""
        self.last_request = self._wait_for_request()
        return self.last_request

    def _wait_for_request(self):
        for _ in range(_TURN_TIMEOUT_SECONDS):
            with suppress(queue.Empty):
                return self.model.requests.get(timeout=1)
            if self._process.poll() is not None:
                break
        raise AssertionError(f"the client sent no request:\n{self._log_path.read_text()}")

    def _kill_process_group(self):
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


class ClaudeCodeSession(ClientSession):
    model_class = MessagesApi

    @staticmethod
    def prepare_home(home, repository):
        """Write the settings that a user has after the client's first start in `repository`."""
        state = {
            "hasCompletedOnboarding": True,
            "customApiKeyResponses": {"approved": ["dummy"]},
            "projects": {str(repository): {"hasTrustDialogAccepted": True}},
        }
        (home / ".claude.json").write_text(json.dumps(state))

    def build_variables(self):
        return {
            "ANTHROPIC_BASE_URL": self.model.url,
            "ANTHROPIC_API_KEY": "dummy",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        }

    def build_argv(self):
        tools = "Bash,Write,mcp__vera"
        return ["claude", "-p", "go", "--permission-mode", "default", "--allowedTools", tools]

    def run_shell(self, command):
        return self.call_tool("Bash", {"command": command})

    def write_file(self, path, content):
        return self.call_tool("Write", {"file_path": str(path), "content": content})

    def call_mcp_tool(self, name, arguments):
        return self.call_tool(f"mcp__vera__{name}", arguments)


class InteractiveClaudeCodeSession(ClaudeCodeSession):
    """Runs on a terminal, and stays idle after a turn."""

    def build_argv(self):
        return ["claude", "go", "--permission-mode", "default", "--allowedTools", "Bash"]

    def open_streams(self, resources):
        controller, terminal = os.openpty()
        resources.callback(os.close, terminal)
        threading.Thread(target=self._copy_output, args=(controller,), daemon=True).start()
        return terminal, terminal

    def _copy_output(self, controller):
        # Reading raises `OSError` once the terminal is closed.
        with (
            suppress(OSError),
            open(controller, "rb", 0) as source,
            self._log_path.open("wb", 0) as log,
        ):
            shutil.copyfileobj(source, log)


class CodexSession(ClientSession):
    model_class = ResponsesApi

    @staticmethod
    def prepare_home(home, repository):
        (home / ".codex").mkdir()
        config = f'[projects."{repository}"]\ntrust_level = "trusted"\n'
        (home / ".codex" / "config.toml").write_text(config)

    def build_variables(self):
        return {"MOCK_API_KEY": "dummy"}

    def build_argv(self):
        provider = f'name = "mock", base_url = "{self.model.url}/v1", env_key = "MOCK_API_KEY"'
        settings = [
            'model_provider = "mock"',
            f'model_providers.mock = {{ {provider}, wire_api = "responses" }}',
            # A login shell would reset PATH, and so skip the stub programs.
            "allow_login_shell = false",
            "features.shell_snapshot = false",
        ]
        options = [argument for setting in settings for argument in ("-c", setting)]
        return ["codex", "exec", *options, "-s", "danger-full-access", "go"]

    def run_shell(self, command):
        return self.call_tool("exec_command", {"cmd": command})

    def write_file(self, path, content):
        patch = f"*** Begin Patch\n*** Add File: {path}\n+{content}\n*** End Patch\n"
        return self.call_tool("apply_patch", patch)

    def call_mcp_tool(self, name, arguments):
        # The default model reaches MCP tools only from a script.
        tool = f"tools.mcp__vera__{name}"
        # Codex starts its first turn without waiting for the server.
        wait_until(lambda: '"function"' in self.call_tool("exec", f"text(typeof {tool})"))
        return self.call_tool("exec", f"text(await {tool}({json.dumps(arguments)}))")


class GeminiSession(ClientSession):
    model_class = GeminiApi

    @staticmethod
    def prepare_home(home, repository):
        (home / ".gemini").mkdir()
        settings = {
            "security": {"auth": {"selectedType": "gemini-api-key"}},
            "privacy": {"usageStatisticsEnabled": False},
            # The tests repeat a call on purpose.
            "model": {"disableLoopDetection": True},
        }
        (home / ".gemini" / "settings.json").write_text(json.dumps(settings))
        trusted_directories = {str(repository): "TRUST_PARENT"}
        (home / ".gemini" / "trustedFolders.json").write_text(json.dumps(trusted_directories))

    def build_variables(self):
        return {"GOOGLE_GEMINI_BASE_URL": self.model.url, "GEMINI_API_KEY": "dummy"}

    def build_argv(self):
        return ["gemini", "-m", "gemini-2.5-pro", "--approval-mode", "yolo", "-p", "go"]

    def run_shell(self, command):
        return self.call_tool("run_shell_command", {"command": command})

    def write_file(self, path, content):
        return self.call_tool("write_file", {"file_path": str(path), "content": content})

    def call_mcp_tool(self, name, arguments):
        return self.call_tool(f"mcp_vera_{name}", arguments)


SESSION_CLASSES = {"claude-code": ClaudeCodeSession, "codex": CodexSession, "gemini": GeminiSession}
