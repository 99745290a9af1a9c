"""The command that fetches an attachment."""

from pathlib import Path
from typing import Annotated
lazy import shutil

from vera.errors import InputError
from vera_tools.cli.context import STANDARD_STREAM, CommandContext
from vera_tools.cli.declaration import add_group, create_app, register_command
from vera_tools.cli.options import OutputFileOption, make_argument, make_option
from vera_tools.cli.output_files import open_output

app = create_app()
attachment_app = add_group(
    app,
    "attachment",
    "Fetch a file that is attached to a message.",
    "vera attachment get DIGEST --out build.log",
)


@register_command(
    attachment_app,
    "get",
    "vera attachment get DIGEST --out build.log",
    "vera attachment get DIGEST --out - | git apply",
)
def get_attachment(
    context: CommandContext,
    *,
    digest: Annotated[str, make_argument("DIGEST", "As `vera inbox` shows it.")],
    output_file: OutputFileOption,
    message_id: Annotated[
        str | None, make_option("--message", "ID", "Its message. Default: the newest that has it.")
    ] = None,
) -> None:
    """Fetch an attachment, verify it against its digest, and only then write it."""
    attachments = context.get_node().attachments
    path = Path(output_file)
    if output_file == STANDARD_STREAM or (path.exists() and not path.is_file()):
        # A stream cannot be taken back, so the content is verified in a temporary file first.
        with open_output(context, output_file) as output:
            _, attachment, file = attachments.open_file(digest, message_id=message_id)
            with file:
                if output.isatty():
                    hint = "give --out a file, or use a pipe"
                    raise InputError("an attachment is not written to a terminal", hint)
                shutil.copyfileobj(file, output)
        if output_file == STANDARD_STREAM:
            return
    else:
        attachment = attachments.save_file(digest, path, message_id=message_id)
    summary = f"Wrote {attachment.size:,} bytes to {output_file}; they match the digest."
    context.print_result(attachment.to_json() | {"file": output_file}, [summary])
