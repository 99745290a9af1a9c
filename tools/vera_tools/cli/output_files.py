"""Writes the files that --out and similar options name."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from vera.directory.paths import check_output_path
from vera.errors import InputError
from vera.system import files
from vera.wire.canonical import Json, encode_indented
from vera_tools.cli.context import STANDARD_STREAM, CommandContext


@contextmanager
def open_output(context: CommandContext, file_name: str) -> Iterator[BinaryIO]:
    """Open `file_name` for an atomic write, or standard output for `-`."""
    if file_name == STANDARD_STREAM:
        if context.output.as_json:
            raise InputError("--json and `--out -` both write to standard output", "name a file")
        yield sys.stdout.buffer
        return
    check_output_path(Path(file_name))
    path = Path(file_name).resolve()
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(
            f"cannot write {file_name}: it is a directory, or its directory does not exist"
        )
    if path.exists() and not path.is_file():
        # A pipe or a device must not be replaced.
        with open(path, "wb") as file:
            yield file
        return
    with files.open_atomic_writer(path) as file:
        yield file
        # The command may have created its node in that directory since the first check.
        check_output_path(Path(file_name))


def write_text(context: CommandContext, file_name: str, text: str) -> None:
    with open_output(context, file_name) as file:
        file.write(text.encode())


def write_json(context: CommandContext, file_name: str, document: Json) -> None:
    with open_output(context, file_name) as file:
        file.write(encode_indented(document))


def create_output_directory(directory: Path) -> None:
    check_output_path(directory)
    files.make_directory(directory)
