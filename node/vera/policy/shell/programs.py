"""What vera knows about the arguments of programs. The built-in data is in `programs.toml`."""

import pkgutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cache

from vera.wire.config_reader import ConfigValue


class Role(StrEnum):
    """What an argument is."""

    READ = "read"
    WRITE = "write"
    DELETE = "delete"
    REFERENCE = "reference"  # Possibly a path.
    DIRECTORY = "directory"  # The directory in which the program works.
    TEXT = "text"  # Data, which is never a path or a command.
    PATTERN = "pattern"  # Text that takes the place of the first operand.
    DATA = "data"  # Text, or a file to read after `@`.
    SCRIPT = "script"  # A shell line.
    CODE = "code"  # A program in another language.
    SQL = "sql"
    SQL_FILE = "sql_file"


class Runs(StrEnum):
    """How a program runs the words after its own arguments."""

    COMMAND = "command"  # As an argument vector.
    SCRIPT = "script"  # Joined with spaces, as a shell line.
    SHELL_FILE = "shell_file"  # As a shell does: a file, the text after `-c`, or standard input.
    CODE_FILE = "code_file"  # As an interpreter does.
    EACH_INPUT = "each_input"  # As `xargs` does.
    EACH_LINE = "each_line"  # Without operands, it takes them from each line of its input.
    IMAGE = "image"  # As a container image and its command.


class RunsOn(StrEnum):
    LOCAL = "local"
    REMOTE = "remote"
    CONTAINER = "container"


class Output(StrEnum):
    UNKNOWN = "unknown"
    INPUT = "input"  # Lines of its input.
    NAME = "name"  # A short value that is not an absolute path.
    DOWNLOAD = "download"


@dataclass(frozen=True, slots=True)
class Program:
    # An option that takes a value has a role. An option that takes none is a flag.
    option_roles: Mapping[str, Role] = field(default_factory=dict)
    flags: frozenset[str] = frozenset()
    attached_options: frozenset[str] = frozenset()  # Their value is only ever in the same word.
    synonyms: Mapping[str, list[str]] = field(default_factory=dict)
    operands: Role = Role.REFERENCE
    first_operand: Role | None = None
    last_operand: Role | None = None
    in_place: frozenset[str] = frozenset()  # With one of these, it writes the files that it reads.
    runs: Runs | None = None
    binaries: frozenset[str] = frozenset()  # The programs that it runs as its first operand.
    runs_after: int = 0  # The number of its own operands before what it runs.
    runs_on: RunsOn = RunsOn.LOCAL
    sql_dialect: str | None = None  # If set, its standard input is SQL.
    applies_patch: bool = False  # It changes the files that its input names.
    output: Output = Output.UNKNOWN


_ENUM_FIELDS: dict[str, type[StrEnum]] = {
    "operands": Role,
    "first_operand": Role,
    "last_operand": Role,
    "runs": Runs,
    "runs_on": RunsOn,
    "output": Output,
}
_OPTIONAL_KEYS = (
    *_ENUM_FIELDS,
    *("same_as", "value_options", "options", "flags", "synonyms", "in_place"),
    *("runs_after", "binaries", "sql_dialect", "attached_options", "applies_patch"),
)
_SQL_DIALECTS = (
    *("bigquery", "clickhouse", "duckdb", "hive", "mysql", "oracle", "postgres"),
    *("snowflake", "sqlite", "trino", "tsql"),
)


class ProgramTable:
    """Maps a program's name, or its name and subcommands joined with spaces, to a `Program`."""

    def __init__(self, programs: Mapping[str, Program], aliases: Mapping[str, str]) -> None:
        self.programs = programs
        self.aliases = aliases
        self.prefixes = {
            " ".join(name.split()[:length])
            for name in programs
            for length in range(1, name.count(" ") + 2)
        }

    def extend_table(self, entries: Iterable[ConfigValue]) -> ProgramTable:
        """Return a table in which each of `entries` adds to what is known about its programs."""
        programs = dict(self.programs)
        aliases = dict(self.aliases)
        for entry in entries:
            fields = entry.read_table("names", **dict.fromkeys(_OPTIONAL_KEYS))
            provided_fields = {key: item for key, item in fields.items() if item.value is not None}
            for name in map(str.lower, fields["names"].read_texts()):
                if "same_as" in provided_fields:
                    aliases[name] = provided_fields["same_as"].read_text()
                else:
                    programs[name] = _extend_program(_find_base(programs, name), provided_fields)
        return ProgramTable(programs, aliases)


@cache
def get_builtin_programs() -> ProgramTable:
    content = pkgutil.get_data(__name__, "programs.toml") or b""
    root = ConfigValue.from_toml(content.decode(), "the built-in programs")
    return ProgramTable({}, {}).extend_table(root.read_table("programs")["programs"].read_items())


def _find_base(programs: Mapping[str, Program], name: str) -> Program:
    """Return the existing entry for `name`, or one with the options of its parent command."""
    if name in programs:
        return programs[name]
    if " " not in name:
        return Program()
    parent = _find_base(programs, name.rpartition(" ")[0])
    return Program(option_roles=parent.option_roles, flags=parent.flags, synonyms=parent.synonyms)


def _extend_program(program: Program, fields: Mapping[str, ConfigValue]) -> Program:
    def read_words(key: str) -> list[str]:
        return fields[key].read_text().split() if key in fields else []

    flags = read_words("flags")
    option_roles = {name: role for name, role in program.option_roles.items() if name not in flags}
    option_roles |= dict.fromkeys(read_words("value_options"), Role.REFERENCE)
    if "options" in fields:
        for role_name, options in fields["options"].read_entries().items():
            role = Role(options.make_child("role", role_name).read_choice(list(Role)))
            option_roles |= dict.fromkeys(options.read_text().split(), role)
    synonyms = dict(program.synonyms)
    for group in fields["synonyms"].read_texts() if "synonyms" in fields else ():
        synonyms |= dict.fromkeys(group.split(), group.split())
    changes: dict[str, object] = {
        "option_roles": option_roles,
        "flags": program.flags.union(flags),
        "synonyms": synonyms,
        "binaries": program.binaries.union(read_words("binaries")),
        "attached_options": program.attached_options.union(read_words("attached_options")),
        "in_place": program.in_place.union(read_words("in_place")),
    }
    for key, enum_class in _ENUM_FIELDS.items():
        if key in fields:
            changes[key] = enum_class(fields[key].read_choice(list(enum_class)))
    if "applies_patch" in fields:
        changes["applies_patch"] = fields["applies_patch"].read_boolean()
    if "runs_after" in fields:
        changes["runs_after"] = fields["runs_after"].read_integer(minimum=0)
    if "sql_dialect" in fields:
        changes["sql_dialect"] = fields["sql_dialect"].read_choice(_SQL_DIALECTS)
    return replace(program, **changes)  # type: ignore[arg-type]
