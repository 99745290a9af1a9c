"""The whole-process time of a coding agent's hook, beside cc-safety-net if that is in `PATH`."""

import json
import os
import resource
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

from bench.harness import VERA_EXECUTABLE, BenchmarkContext, print_row, require_true
from vera import Node
from vera_tools.hooks.command import (
    Client,
    HookEvent,
    build_hook_command,
    build_shell_event,
    stop_daemon,
)
from vera_tools.hooks.settings import HookSettings, write_hook_settings
from vera_tools.local_relay import LocalRelay

CALL_COUNT = 100
PEER_PROGRAM = "cc-safety-net"
_ALLOWED_COMMAND = "git status --short && npm test -- --watch=false | tail -20"
_HOOK_LABEL = "Hook, allowed call"


class _Timing(NamedTuple):
    elapsed_ms: float
    cpu_ms: float  # It excludes the daemon.


def benchmark_hook(context: BenchmarkContext) -> None:
    home = context.work_directory / "hook"
    workspace, agent_directory = home / "workspace", home / "agent"
    workspace.mkdir(parents=True)
    policy_file = home / "policy.toml"
    policy_file.write_text(f'council = "{"0" * 64}"\n')
    client = Client.CLAUDE_CODE
    shell_lines = {
        _HOOK_LABEL: build_hook_command(agent_directory, client, HookEvent.PRE_TOOL),
        "Hook, mail counts": build_hook_command(agent_directory, client, HookEvent.MAIL),
        "`vera hook`": shlex.join([VERA_EXECUTABLE, "hook", "--dir", str(agent_directory)]),
        "`python -IS -c pass`": shlex.join([sys.executable, "-IS", "-c", "pass"]),
    }
    if peer_path := shutil.which(PEER_PROGRAM):
        shell_lines[PEER_PROGRAM] = shlex.join([peer_path, "hook", "--claude-code"])
    event = json.dumps(build_shell_event(client, _ALLOWED_COMMAND, workspace)).encode()

    with LocalRelay(home / "relay", "--open") as relay:
        with Node(agent_directory) as node:
            node.join(relay.url)
        write_hook_settings(agent_directory, HookSettings(client, "agent", policy_file, workspace))
        try:
            # The lines alternate, so that a change in the machine's load affects them all.
            rounds = [
                {label: _time_line(line, event, home) for label, line in shell_lines.items()}
                for _ in range(CALL_COUNT + 1)
            ][1:]
        finally:
            stop_daemon(agent_directory)

    elapsed_ms = {label: median(item[label].elapsed_ms for item in rounds) for label in shell_lines}
    targets = {_HOOK_LABEL: f"0.25 of {PEER_PROGRAM}", "`vera hook`": "25 ms"}
    for label in shell_lines:
        cpu_ms = median(item[label].cpu_ms for item in rounds)
        result = f"{elapsed_ms[label]:.1f} ms, {cpu_ms:.1f} ms of CPU"
        if peer_path and label == _HOOK_LABEL:
            result += f", {elapsed_ms[label] / elapsed_ms[PEER_PROGRAM]:.2f} of {PEER_PROGRAM}"
        print_row(label, result, targets.get(label, ""))


def _time_line(shell_line: str, event: bytes, home: Path) -> _Timing:
    start_cpu_seconds = _get_child_cpu_seconds()
    start_time = time.perf_counter()
    process = subprocess.run(
        ["sh", "-c", shell_line],
        input=event,
        capture_output=True,
        cwd=home / "workspace",
        env={"PATH": os.environ["PATH"], "HOME": str(home)},
    )
    elapsed_seconds = time.perf_counter() - start_time
    is_silent = not (process.returncode or process.stdout or process.stderr)
    require_true(is_silent, f"silent success of {process}")
    return _Timing(1000 * elapsed_seconds, 1000 * (_get_child_cpu_seconds() - start_cpu_seconds))


def _get_child_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
