"""`vera run`: executes one exact command line if the policy or the council permits it."""

import os
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import IO, NoReturn

from vera import Denied, InputError, Node, VeraError
from vera.capability.enforcer import EnforcementResult, ReceiptEvent
from vera.capability.model import CallRequest
from vera.capability.reasons import DenialReason
from vera.capability.records import COMMAND_UPSTREAM
from vera.gate.call_context import build_call_context
from vera.gate.command_binding import CommandBinding
from vera.gate.service import Gate
from vera.gate.stdin_binding import PipedInput
from vera.policy.config import GateConfig
from vera.policy.evaluation import apply_mode, evaluate_call
from vera.policy.model import Allow, Deny, ToolCall
from vera.text.escaping import quote_untrusted
from vera.wire.canonical import Json

# The tool name that matches every program.
_ANY_PROGRAM = "run"
# The maximum number of proposals for one call. Each change to a bound file requires a new one.
_MAX_ATTEMPTS = 3


def run_guarded(
    node: Node,
    config: GateConfig,
    argv: Sequence[str],
    *,
    protected_paths: Iterable[str],
    stdout_to_stderr: bool,
    on_change: Callable[[list[str]], None],
) -> int:
    """Run `argv` without a shell, and return its exit code.

    With `stdout_to_stderr`, the command's standard output goes to this process's standard error.
    `on_change` receives what differs from an earlier proposal for the same `argv`.
    """
    program = _find_program(argv[0])
    arguments = {"argv": list(argv), "program": program, "cwd": os.getcwd()}
    recorder = node.activity.recorder
    try:
        tool = _select_tool_name(config, argv, program)
    except Denied as denial:
        recorder.record_call(config, program, arguments, Deny(None, denial.message))
        raise
    call_context = build_call_context(protected_paths=protected_paths)

    def build_call(tool: str, arguments: Mapping[str, Json]) -> ToolCall:
        return ToolCall(tool, arguments, call_context, arguments["argv"])

    decision = evaluate_call(config.policy, build_call(tool, arguments))
    record = recorder.record_call(config, tool, arguments, decision)
    if isinstance(apply_mode(config.policy, decision), Allow):
        try:
            process = _spawn_process(program, argv, stdout_to_stderr)
        except InputError:
            record.save_outcome(ReceiptEvent.NOT_RUN)
            raise
        return_code = _wait_for_exit(process)
        record.save_outcome(_to_outcome(return_code))
        return _to_exit_code(return_code)

    with record.track_denial(), node.open_gate(config, COMMAND_UPSTREAM, build_call) as gate:
        binding = CommandBinding(argv, program, node.identity.signer)
        started = _start_command(gate, tool, arguments, binding, on_change)
        record.save_receipt(started.receipt)
        try:
            process = _spawn_process(program, argv, stdout_to_stderr, binding.piped_input)
        except InputError:
            gate.release_call(started, DenialReason.CANNOT_START)
            raise
        return_code = _wait_for_exit(process)
        if outcome := _to_outcome(return_code):
            gate.finish_call(started, outcome)
    return _to_exit_code(return_code)


def _find_program(name: str) -> str:
    path = shutil.which(name)
    if path is None:
        raise InputError(f"cannot find the program {quote_untrusted(name)}", "nothing was proposed")
    return os.path.abspath(path)


def _select_tool_name(config: GateConfig, argv: Sequence[str], program: str) -> str:
    """Return the most specific name that `[tools]` has for the command, or else its program's."""
    allowed_name = None
    for name in (program, argv[0], os.path.basename(argv[0]), _ANY_PROGRAM):
        if name not in config.tools:
            continue
        if config.tools[name] is not None:
            return name
        if allowed_name is None:
            if _is_same_program(name, program):
                return name
            allowed_name = name
    if allowed_name is None:
        return os.path.basename(argv[0])
    if config.policy.is_observing:
        return program
    raise Denied(
        f"denied, {DenialReason.TOOL_NOT_LISTED}: "
        f"{quote_untrusted(allowed_name)} allows only the system's own program",
        f'to allow this one, list {quote_untrusted(program)} = "allow"',
        kind=DenialReason.TOOL_NOT_LISTED.value,
    )


def _start_command(
    gate: Gate,
    tool: str,
    arguments: dict[str, Json],
    binding: CommandBinding,
    on_change: Callable[[list[str]], None],
) -> EnforcementResult:
    """Authorize and start the call. If a bound file changes during the vote, propose it again."""
    parent_pid = os.getppid()
    bound_arguments: dict[str, Json] = {}

    def bind_and_report_changes() -> dict[str, Json]:
        bound_arguments.update(binding.compute_arguments())
        current_call = arguments | bound_arguments
        pending_calls = gate.list_pending_arguments()
        earlier_calls = [call for call in pending_calls if call["argv"] == arguments["argv"]]
        if earlier_calls and current_call not in earlier_calls:
            on_change(binding.list_changes(earlier_calls[0], current_call))
        return bound_arguments

    def check_precondition() -> DenialReason | None:
        if _is_orphaned(parent_pid):
            return DenialReason.CANCELLED
        if bound_arguments and binding.compute_arguments() != bound_arguments:
            return DenialReason.COMMAND_CHANGED
        return None

    remaining_attempts = _MAX_ATTEMPTS
    while True:
        bound_arguments.clear()
        request = _authorize_or_withdraw(gate, tool, arguments, bind_and_report_changes)
        try:
            return gate.start_call(request, check_precondition)
        except Denied as denial:
            remaining_attempts -= 1
            if denial.kind != DenialReason.COMMAND_CHANGED or remaining_attempts == 0:
                raise


def _authorize_or_withdraw(
    gate: Gate,
    tool: str,
    arguments: dict[str, Json],
    get_binding: Callable[[], dict[str, Json]],
) -> CallRequest:
    """Wait for approval. SIGINT withdraws the proposal, because its caller has abandoned it.

    SIGTERM keeps it, because that is how a client's timeout ends a command that it will repeat.
    """
    proposal_ids: list[str] = []
    was_interrupted = False

    def handle_interrupt(signal_number: int, frame: object) -> NoReturn:
        nonlocal was_interrupted
        was_interrupted = True
        raise KeyboardInterrupt

    previous_handler = signal.getsignal(signal.SIGINT)
    if previous_handler != signal.SIG_IGN:  # A shell's background job ignores SIGINT.
        signal.signal(signal.SIGINT, handle_interrupt)
    try:
        return gate.authorize_call(
            tool, arguments, get_binding=get_binding, on_proposal=proposal_ids.append
        )
    except KeyboardInterrupt:
        if was_interrupted and proposal_ids:
            with suppress(VeraError):
                gate.withdraw_call(proposal_ids[0])
        raise
    finally:
        signal.signal(signal.SIGINT, previous_handler)


def _is_orphaned(parent_pid: int) -> bool:
    """Return whether the process `parent_pid` has exited. Always False under `nohup`."""
    if os.getppid() == parent_pid:
        return False
    return signal.getsignal(signal.SIGHUP) != signal.SIG_IGN


def _is_same_program(tool: str, program: str) -> bool:
    """Return whether the tool name `tool` refers to the executable at the path `program`.

    A bare name is resolved in the system's default path, because the caller controls `PATH` and
    the working directory.
    """
    if os.path.dirname(tool):
        return tool == program
    system_program = shutil.which(tool, path=os.defpath)
    if system_program is None or not os.path.isabs(system_program):
        return False
    has_same_name = os.path.basename(system_program) == os.path.basename(program)
    return has_same_name and os.path.samefile(system_program, program)


def _spawn_process(
    program: str, argv: Sequence[str], stdout_to_stderr: bool, piped_input: PipedInput | None = None
) -> subprocess.Popen[bytes]:
    chunks = piped_input.read_chunks() if piped_input and piped_input.buffered else None
    try:
        process = subprocess.Popen(
            argv,
            executable=program,
            stdin=subprocess.PIPE if chunks else None,
            stdout=sys.stderr if stdout_to_stderr else None,
        )
    except OSError as error:
        raise InputError(f"cannot start {program}: {error.strerror}") from None
    if chunks:
        threading.Thread(target=_write_input, args=(process.stdin, chunks), daemon=True).start()
    return process


def _write_input(pipe: IO[bytes], chunks: Iterable[bytes]) -> None:
    with suppress(BrokenPipeError), pipe:  # the command may exit without reading all of it
        for chunk in chunks:
            pipe.write(chunk)
            pipe.flush()


def _wait_for_exit(process: subprocess.Popen[bytes]) -> int:
    # The terminal also sends SIGINT to the command, which decides how to handle it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda signal_number, frame: process.terminate())
    return process.wait()


def _to_outcome(return_code: int) -> ReceiptEvent | None:
    """A negative code means that a signal killed the process, so the outcome stays unknown."""
    if return_code < 0:
        return None
    return ReceiptEvent.SUCCEEDED if return_code == 0 else ReceiptEvent.FAILED


def _to_exit_code(return_code: int) -> int:
    """Report termination by signal N as 128 + N, as shells do."""
    return return_code if return_code >= 0 else 128 - return_code
