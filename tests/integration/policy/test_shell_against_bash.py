"""Compares the commands that vera finds with those that bash runs. Every program is a stub."""

import random
import shutil
import subprocess

import pytest

from support.policies import list_line_operations
from support.requirements import require_dependency

STUB = '#!/bin/sh\nprintf "%s\\0" "$(printf "%s\\037" "$@")" >> "$CALLS"\n'
WORDS = [
    "a", "'b c'", '"d e"', "f\\ g", "h'i'\"j\"", "k#l", "'#'", "\\;", "{m,n}o", "$'p\\tq'",
    "'$(r)'", '"\\$s"', "t\\\nu", "'v\nw'", '"<<x"', "--y=z", "é", '"$v"', "$v", "\\\n", "=", "1",
    "{}", "\\'",
]  # fmt: skip
CONSTRUCTS = [
    "@; @", "@\n@", "@ && @", "! @ || @", "@ | @", "@ | @ | @\n@", "@ &&\n@", "@ |\n@",
    "@ # ' \\\n@", "( @\n)", "{ @\n}", ': "$( @\n)"', "x=$( @\n)", ": ${u:-$( @\n)}",
    "if @\nthen @\nfi", "for i in 1\ndo @\ndone", "case a in a) @\n;; esac", "{ @\n} 2> /dev/null",
]  # fmt: skip
SUFFIXES = ["", "", "", " > /dev/null", " 2>&1 a", " <<< a", " < /dev/null b"]
DOCUMENTS = [
    " <<'E'\n$(stub no)\n E\nE'\nE\n:", " <<E a > /dev/null\n $(stub b) `stub c`\nE\n:",
    " <<-E && stub d\n\t\\$(stub no)\n\tE\n:",
]  # fmt: skip


def generate_script(rng, depth):
    if depth == 0 or rng.random() < 0.2:
        words = rng.choices(WORDS, k=rng.randrange(3))
        suffix = rng.choice(DOCUMENTS if rng.random() < 0.1 else SUFFIXES)
        name = rng.choice(["stub", "stub", "\\stub", "'stub'", "A=1 stub"])
        return " ".join([name, str(rng.randrange(1000)), *words, "end"]) + suffix
    first, *rest = rng.choice(CONSTRUCTS).split("@")
    return first + "".join(generate_script(rng, depth - 1) + text for text in rest)


@pytest.mark.parametrize("script_count", [40, pytest.param(1000, marks=pytest.mark.slow)])
def test_every_command_that_bash_runs_is_found(script_count, tmp_path):
    bash = shutil.which("bash")
    require_dependency(bash, "bash")
    (tmp_path / "stub").write_text(STUB)
    (tmp_path / "stub").chmod(0o755)
    calls_path = tmp_path / "calls"
    environment = {"PATH": str(tmp_path), "CALLS": str(calls_path)}
    rng = random.Random(script_count)
    resolved_count = 0
    for _ in range(script_count):
        script = "v='1 2'\n" + generate_script(rng, depth=2)
        operations = list_line_operations(script)
        if any(operation.problem for operation in operations):
            continue
        resolved_count += 1
        calls_path.write_text("")
        command = [bash, "--norc", "-c", script]
        subprocess.run(command, env=environment, cwd=tmp_path, input=b"", capture_output=True)
        executed = {
            tuple(call.split("\x1f")[:-1]) for call in calls_path.read_text().split("\0")[:-1]
        }
        commands = [operation.command for operation in operations if operation.command]
        analyzed = {tuple(command.argv[1:]) for command in commands if command.argv[0] == "stub"}
        assert executed <= analyzed, script
        assert ("no",) not in analyzed, script
    assert resolved_count > 0.8 * script_count
