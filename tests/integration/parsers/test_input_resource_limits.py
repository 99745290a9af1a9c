"""Commands reject oversized or deeply nested files within fixed memory and CPU limits."""

import json
import re
import resource
import sys
from typing import NamedTuple

import pytest

from support.cli import run_program
from vera import limits

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")

MAX_MEMORY_BYTES = 512 * limits.MIB
MAX_CPU_SECONDS = 20
COUNCIL_ID = "0" * 64


class CommandCase(NamedTuple):
    command: str  # `FILE` is a placeholder for the path of the input.
    size_exit_code: int
    nesting_exit_code: int
    input_prefix: bytes = b""  # Makes a JSON array valid in the command's file format.


BODY_CASE = CommandCase("vera post --json --body-file FILE", 2, 2)
CHARTER_CASE = CommandCase("vera council create --json --file FILE", 2, 2, b"a = ")
SLOW_CASES = {
    "archive": CommandCase("vera import --json --in FILE", 2, 1),
    "proof": CommandCase("vera verify-proof --json FILE", 2, 1),
    "charter": CHARTER_CASE,
    "gate config": CommandCase("vera run --json --config FILE -- true", 2, 2, b"a = "),
    "attestation": CommandCase(f"vera verify-attestation --json --council {COUNCIL_ID} FILE", 1, 1),
    "recount": CommandCase(f"vera-recount --json --council {COUNCIL_ID} FILE", 1, 1),
}
ALL_CASES = [
    pytest.param(BODY_CASE, id="body"),
    *(pytest.param(case, id=name, marks=pytest.mark.slow) for name, case in SLOW_CASES.items()),
]


def set_resource_limits():
    resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CPU, (MAX_CPU_SECONDS, MAX_CPU_SECONDS))


def run_failing_command(command, input_path, exit_code):
    """Run `command` with resource limits, and return its error message."""
    arguments = [input_path if argument == "FILE" else argument for argument in command.split()]
    process = run_program(*arguments, code=exit_code, preexec_fn=set_resource_limits)
    output = json.loads(process.stdout)
    return output.get("detail") or output["error"]["message"]


@pytest.mark.parametrize("case", ALL_CASES)
def test_oversized_input_is_rejected_within_resource_limits(tmp_path, case):
    input_path = tmp_path / "input"
    with input_path.open("wb") as file:
        file.write(case.input_prefix + b'["')
        file.truncate(2 * MAX_MEMORY_BYTES)
    message = run_failing_command(case.command, input_path, case.size_exit_code)
    assert re.search("larger than|bytes are not envelopes", message)


@pytest.mark.parametrize("case", ALL_CASES)
def test_deeply_nested_input_is_rejected_within_resource_limits(tmp_path, case):
    input_path = tmp_path / "input"
    input_path.write_bytes(case.input_prefix + b"[" * 200_000 + b"]" * 200_000)
    message = run_failing_command(case.command, input_path, case.nesting_exit_code)
    assert re.search("nested (more than|too deep)|depth limit|1 bad_json", message)


@pytest.mark.slow
@pytest.mark.parametrize(("template", "key"), [("{} = 1", "a"), ("[{}]", """ "\\"" . 'b' """)])
def test_long_dotted_toml_key_is_rejected_within_resource_limits(tmp_path, template, key):
    input_path = tmp_path / "input"
    # The longest key that is within the file size limit, which is checked first.
    repeat_count = limits.MAX_TOML_CHARS // len(f"{key}.") - len(template)
    input_path.write_text(template.format(".".join([key] * repeat_count)))
    assert "nested more than" in run_failing_command(CHARTER_CASE.command, input_path, 2)
