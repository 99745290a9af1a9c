"""Commands that transfer envelopes by file."""

from typing import Annotated, Literal

import typer

from vera.errors import Misconduct
from vera.text.formatting import format_count
from vera_tools.cli.context import STANDARD_STREAM, CommandContext, describe_source
from vera_tools.cli.declaration import create_app, register_command
from vera_tools.cli.options import OutputFileOption
from vera_tools.cli.output_files import open_output
from vera_tools.cli.sync_output import format_receive_counts, format_rejections

app = create_app()


@register_command(app, "export", "vera export --out history.jsonl", "vera export --out bundle.json")
def export_log(
    context: CommandContext,
    *,
    output_file: OutputFileOption,
    file_format: Annotated[
        Literal["ndjson", "bundle"] | None,
        typer.Option(
            "--format", description="Default: bundle if FILE ends in .json, otherwise ndjson."
        ),
    ] = None,
) -> None:
    """Write every stored envelope to a file."""
    if file_format is None:
        file_format = "bundle" if output_file.lower().endswith(".json") else "ndjson"
    with open_output(context, output_file) as file:
        message_count = context.get_node().export_to(file, bundle=file_format == "bundle")
    if output_file != STANDARD_STREAM:
        summary = f"Wrote {format_count(message_count, 'message')} to {output_file}"
        context.print_result({"out": output_file, "messages": message_count}, [summary])


@register_command(app, "import", "vera import --in history.jsonl")
def import_envelopes(
    context: CommandContext,
    *,
    input_file: Annotated[
        str,
        typer.Option(
            "--in", "--input", metavar="FILE", description="The file to read; - for stdin."
        ),
    ],
) -> None:
    """Verify and store the envelopes of an NDJSON file or a bundle."""
    file, source = context.open_input(input_file), describe_source(input_file)
    node = context.get_node()
    counts = node.import_from(file, source)
    error = None
    if counts.rejected:
        hint = f"the others are stored; see {node.quarantine_path}"
        error = Misconduct(format_rejections(counts), hint, kind="rejected")
    if not counts.read:
        context.output.print_warning(
            f"{source} has no messages in it", "check that it was copied whole"
        )
    context.print_result(counts.to_json(), [format_receive_counts(counts)], error)
