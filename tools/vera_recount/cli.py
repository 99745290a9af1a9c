"""The `vera-recount` command. No other module of this package opens a file or reads the clock."""

import argparse
import json
import re
import sys
import time
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta
from fractions import Fraction
from typing import NamedTuple, NoReturn

from vera_recount.errors import OptionError, Reason
from vera_recount.rendering import (
    UNIX_EPOCH,
    escape_untrusted,
    format_report,
    is_valid_trail_report,
)
from vera_recount.shapes import JsonObject
from vera_recount.strict_json import MAX_FILE_BYTES
from vera_recount.verify import DEFAULT_MAX_AGE_MS, build_failure_report, recount

EXIT_SUCCESS = 0
EXIT_FAILURE = 1
EXIT_USAGE = 2

_STDIN_DESCRIPTOR = 0
_MILLISECONDS_PER_UNIT = {"s": 1000, "m": 60_000, "h": 3_600_000, "d": 86_400_000, "w": 604_800_000}
_DURATION = re.compile(r"(?P<number>[0-9]{1,16}(?:\.[0-9]{1,16})?)(?P<unit>[smhdw])")


def _parse_integer(text: str) -> int:
    if not re.fullmatch("[0-9]{1,16}", text):
        raise argparse.ArgumentTypeError(f"expected 1 to 16 decimal digits, got {text!r}")
    return int(text)


def _parse_time_ms(text: str) -> int:
    if text.isdigit():
        return _parse_integer(text)
    try:
        # The subtraction raises TypeError if `text` has no time zone.
        return (datetime.fromisoformat(text) - UNIX_EPOCH) // timedelta(milliseconds=1)
    except TypeError, ValueError:
        message = f"expected ISO 8601 with a time zone, or milliseconds, got {text!r}"
        raise argparse.ArgumentTypeError(message) from None


def _parse_duration_ms(text: str) -> int:
    match = _DURATION.fullmatch(text)
    if match is None:
        raise argparse.ArgumentTypeError(f"expected a number and s, m, h, d or w, got {text!r}")
    return int(Fraction(match["number"]) * _MILLISECONDS_PER_UNIT[match["unit"]])


class _ValueOption(NamedTuple):
    metavar: str
    help: str
    parse_value: Callable[[str], object] = str
    default: int | None = None


_VALUE_OPTIONS = {
    "--council": _ValueOption("ID", "the id of the council you trust"),
    "--rule": _ValueOption("R", "the expected rule; required if the charter has several"),
    "--action-file": _ValueOption("F", "a JSON file with the action's expected value"),
    "--min-epoch": _ValueOption("N", "the lowest epoch to accept", _parse_integer, default=0),
    "--at": _ValueOption(
        "TIME", "ISO 8601 with a time zone, or milliseconds (default: now)", _parse_time_ms
    ),
    "--max-age": _ValueOption(
        "AGE", "a number and s, m, h, d or w (default: 24h)", _parse_duration_ms, DEFAULT_MAX_AGE_MS
    ),
    "--relay": _ValueOption("KEY", "require inclusion in this relay's log"),
    "--witness": _ValueOption("VKEY", "a witness's verifier key; repeatable"),
    "--quorum": _ValueOption(
        "K", "the number of witnesses that must cosign (default: a majority)", _parse_integer
    ),
    "--gate": _ValueOption("KEY", "verify a trail of this gate, not an attestation"),
}


class _RaisingArgumentParser(argparse.ArgumentParser):
    """A parser that raises OptionError instead of exiting, so that `--json` can report it."""

    def error(self, message: str) -> NoReturn:
        raise OptionError(f"{message}; see --help")


def _parse_options(arguments: Sequence[str]) -> argparse.Namespace:
    parser = _RaisingArgumentParser(
        prog="vera-recount",
        description="Verify a council's attestation or a gate's trail offline.",
        epilog="Exit code: 0 for a valid, fresh approval, or with --gate for any valid trail, "
        "approved or not; 2 for bad usage; otherwise 1.",
        allow_abbrev=False,
    )
    parser.add_argument("file", metavar="FILE", help="an attestation or trail; - is standard input")
    for flag, option in _VALUE_OPTIONS.items():
        parser.add_argument(
            flag,
            action="append" if flag == "--witness" else "store",
            required=flag == "--council",
            metavar=option.metavar,
            help=option.help,
            type=option.parse_value,
            default=option.default,
        )
    parser.add_argument("--json", action="store_true", help="print the report as one JSON object")
    return parser.parse_args(_join_option_values(arguments))


def _join_option_values(arguments: Sequence[str]) -> list[str]:
    """Rewrite `--relay KEY` as `--relay=KEY`. Otherwise argparse reads a key `-x...` as a flag."""
    joined_arguments = []
    remaining_arguments = iter(arguments)
    for argument in remaining_arguments:
        if argument in _VALUE_OPTIONS:
            next_argument = next(remaining_arguments, None)
            if next_argument is not None:
                argument = f"{argument}={next_argument}"
        flag, _, value = argument.partition("=")
        # argparse would convert the value `--` to an empty list.
        if flag in _VALUE_OPTIONS and value == "--":
            raise OptionError(f"argument {flag}: expected one argument")
        joined_arguments.append(argument)
    return joined_arguments


def _read_input(source: str | int) -> bytes:
    """Read a path or standard input, up to one byte more than `parse_json` accepts."""
    is_stdin = source == _STDIN_DESCRIPTOR
    try:
        with open(source, "rb", closefd=not is_stdin) as file:
            return file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        name = "standard input" if is_stdin else source
        raise OptionError(f"cannot read {name}: {error.strerror}") from None


def _verify_file(options: argparse.Namespace) -> JsonObject:
    time_ms = time.time_ns() // 1_000_000 if options.at is None else options.at
    action_json = None if options.action_file is None else _read_input(options.action_file)
    content = _read_input(_STDIN_DESCRIPTOR if options.file == "-" else options.file)
    return recount(
        content,
        options.council,
        at=time_ms,
        rule=options.rule,
        action=action_json,
        min_epoch=options.min_epoch,
        max_age=options.max_age,
        relay=options.relay,
        witnesses=options.witness or (),
        quorum=options.quorum,
        gate=options.gate,
    )


def _get_exit_code(report: JsonObject) -> int:
    if report["reason"] in (Reason.BAD_USAGE, Reason.RULE_REQUIRED):
        return EXIT_USAGE
    if not report["valid"]:
        return EXIT_FAILURE
    if is_valid_trail_report(report):
        return EXIT_SUCCESS
    return EXIT_SUCCESS if report["approved"] and not report["expired"] else EXIT_FAILURE


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit code."""
    if arguments is None:
        arguments = sys.argv[1:]
    try:
        report = _verify_file(_parse_options(arguments))
    except OptionError as error:
        report = build_failure_report(Reason.BAD_USAGE, str(error))
    # Parsing can fail before it reaches `--json`, so the raw arguments are searched.
    if "--json" in arguments:
        print(json.dumps(report))
    elif report["reason"] == Reason.BAD_USAGE:
        print(f"vera-recount: {escape_untrusted(report['detail'])}", file=sys.stderr)
    else:
        print(format_report(report))
    return _get_exit_code(report)
