"""`vera scenario`: run rules and ballots in MCX's scenario format."""

import os
import re
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Annotated

from vera.council.charter_toml import parse_ratio
from vera.errors import InputError, VeraError
from vera.text.escaping import escape_untrusted, quote_untrusted
from vera.text.formatting import format_count
from vera.wire.canonical import Json
from vera.wire.config_reader import ConfigValue
from vera.wire.strict_json import parse_strict_json
from vera_tools.cli.context import STANDARD_STREAM, CommandContext, describe_source
from vera_tools.cli.declaration import create_app, register_command
from vera_tools.cli.options import make_argument, make_flag, make_option, make_output_option
from vera_tools.cli.output_files import create_output_directory, write_json, write_text
from vera_tools.cli.tables import format_columns, format_table
from vera_tools.scenarios import BUILT_IN_SCENARIOS, ScenarioResult, run_scenario

# Keyed by the value of `matches_published_policy`.
_POLICY_LABELS = {None: "-", True: "published", False: "another"}

app = create_app()


@register_command(
    app,
    "scenario",
    "vera scenario section-15.4 --liveness 0.9",
    "vera scenario mine.json --json",
    "vera scenario --list",
)
def run_scenarios(
    context: CommandContext,
    *,
    names: Annotated[
        tuple[str, ...], make_argument("NAME|FILE", "Built-in scenarios, or JSON files.")
    ] = (),
    show_list: Annotated[bool, make_flag("--list", "List the built-in scenarios.")] = False,
    output_directory: Annotated[
        str | None, make_output_option("Write NAME/result.json here.", metavar="DIRECTORY")
    ] = None,
    liveness: Annotated[
        str | None,
        make_option(
            "--liveness", "P", "Show the probability of passing, if each member approves with P."
        ),
    ] = None,
) -> None:
    """Test rules and ballots before you rely on them, in MCX's scenario format."""
    if show_list:
        descriptions = {
            name: _read_scenario(context, name).value["description"] for name in BUILT_IN_SCENARIOS
        }
        context.print_result({"scenarios": descriptions}, format_columns(descriptions.items()))
        return
    if not names:
        raise InputError("name a scenario or a file", "see `vera scenario --list`", kind="usage")
    approval_probability = None if liveness is None else _parse_probability(liveness)
    runs = [run_scenario(_read_scenario(context, name)) for name in names]
    if output_directory:
        for run in runs:
            _save_run(context, run, Path(output_directory))

    error = None
    failure_count = sum(len(run.failures) for run in runs)
    if failure_count:
        message = f"{format_count(failure_count, 'expectation')} did not hold"
        error = VeraError(message, kind="unmet")
    results = [run.to_json() for run in runs]
    result = results[0] if len(results) == 1 else results
    context.print_result(result, _format_runs(runs, approval_probability), error)


def _parse_probability(text: str) -> Fraction:
    probability = parse_ratio(text)
    if probability is None:
        raise InputError(
            f"--liveness takes a decimal or a fraction from 0 to 1, not {quote_untrusted(text)}",
            kind="usage",
        )
    return probability


def _read_scenario(context: CommandContext, name: str) -> ConfigValue:
    if name in BUILT_IN_SCENARIOS:
        return ConfigValue(parse_strict_json(BUILT_IN_SCENARIOS[name].read_bytes(), name), name)
    if name != STANDARD_STREAM and not os.path.exists(name):
        hint = f"the built-in ones are {', '.join(BUILT_IN_SCENARIOS)}"
        raise InputError(f"{quote_untrusted(name)} is neither a file nor a built-in scenario", hint)
    return ConfigValue(context.read_json(name), describe_source(name))


def _save_run(context: CommandContext, run: ScenarioResult, output_directory: Path) -> None:
    if not re.fullmatch(r"\w[\w. -]{0,99}", run.name):
        raise InputError(
            f"{run.source} at $.name: {quote_untrusted(run.name)} cannot name a directory"
        )
    run_directory = output_directory / run.name
    create_output_directory(run_directory)
    write_json(context, str(run_directory / "result.json"), run.to_json())
    if run.enforcement:
        key_path = run_directory / "enforcer_public_key.txt"
        write_text(context, str(key_path), f"{run.enforcement.signer.key}\n")


def _format_runs(
    runs: list[ScenarioResult], approval_probability: Fraction | None
) -> Iterator[str]:
    for run in runs:
        yield f"{escape_untrusted(run.name)}\n"
        yield from _format_conditions(run, approval_probability)
        if run.enforcement:
            rows = [_create_step_row(step.actual) for step in run.enforcement.steps]
            yield ""
            yield from format_table(("STEP", "RESULT", "EFFECTS"), rows)
        yield ""
        for failure in run.failures:
            yield f"FAILED {failure}"
        if not run.failures:
            yield "Every expectation holds."


def _format_conditions(run: ScenarioResult, approval_probability: Fraction | None) -> list[str]:
    header = ["CONDITION", "YES", "RESULT", "POLICY"]
    if approval_probability is not None:
        header.append("LIVENESS")
    rows = []
    for condition in run.conditions:
        row = _create_condition_row(condition.actual)
        if approval_probability is not None and condition.compute_pass_probability:
            row.append(f"{float(condition.compute_pass_probability(approval_probability)):.4f}")
        rows.append(row)
    return format_table(header, rows)


def _create_condition_row(fields: dict[str, Json]) -> list[str]:
    outcome = fields["reason"]
    if fields["missing_domains"]:
        outcome += f", missing {', '.join(fields['missing_domains'])}"
    if fields["voided_voters"]:
        outcome += f", void {', '.join(fields['voided_voters'])}"
    return [
        escape_untrusted(fields["label"]),
        f"{fields['approvals']}/{fields['electorate_size']}",
        escape_untrusted(outcome),
        _POLICY_LABELS[fields["matches_published_policy"]],
    ]


def _create_step_row(fields: dict[str, Json]) -> tuple[str, str, int]:
    label, outcome = escape_untrusted(fields["label"]), escape_untrusted(fields["result"])
    return label, outcome, fields["ledger_length"]
