"""The syntax tree of a shell line, reduced to what decides which commands run."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto


class UnreadableScript(Exception):
    """The script cannot be analyzed. The message says why, as the end of "the script …"."""


@dataclass(slots=True)
class Text:
    text: str
    is_quoted: bool


@dataclass(slots=True)
class Variable:
    """`$name`, or `${name OPERATOR operand}`. Arithmetic has the name `ARITHMETIC`."""

    name: str
    is_quoted: bool
    operator: str = ""
    operand: Sequence[WordPart] = ()


@dataclass(slots=True)
class Substitution:
    """`$(body)`, or `<(body)` if `is_file`."""

    body: Statement
    is_quoted: bool
    is_file: bool = False


ARITHMETIC = "(("
# Separates the elements of an array, or of `$@`, inside one value.
ELEMENT_SEPARATOR = "\uf8f3"

type WordPart = Text | Variable | Substitution
# A string is a word that needs no expansion.
type Word = str | Sequence[WordPart]


class RedirectKind(Enum):
    READ_FILE = auto()
    WRITE_FILE = auto()
    INPUT_TEXT = auto()  # A here-document or a here-string.
    DUPLICATE = auto()  # `>&target`, where `target` is a descriptor or a file.


@dataclass(slots=True)
class Redirect:
    kind: RedirectKind
    target: Word


@dataclass(slots=True)
class SimpleCommand:
    """`words` starts with the command's variable assignments, if it has any."""

    words: list[Word] = field(default_factory=list)
    redirects: list[Redirect] = field(default_factory=list)


@dataclass(slots=True)
class Test:
    """An expression such as `[[ … ]]`, which runs only the substitutions in `word`."""

    word: Word


@dataclass(slots=True)
class Block:
    statements: list[Statement]


@dataclass(slots=True)
class Pipeline:
    stages: list[Statement]


@dataclass(slots=True)
class AndOrList:
    """`first`, then each statement of `rest` after its operator, `&&` or `||`."""

    first: Statement
    rest: list[tuple[str, Statement]]


@dataclass(slots=True)
class Negated:
    body: Statement


@dataclass(slots=True)
class Subshell:
    body: Statement


@dataclass(slots=True)
class Branches:
    """An `if` or a `case`: each of `branches` may run or not."""

    branches: list[Statement]
    is_exhaustive: bool = False  # Exactly one of them runs.


@dataclass(slots=True)
class Loop:
    """A `for` loop over `values` if there is a `variable`, and otherwise a `while` loop."""

    body: Statement
    variable: str | None = None
    values: Sequence[Word] = ()


@dataclass(slots=True)
class FunctionDefinition:
    name: str
    body: Statement


@dataclass(slots=True)
class Redirected:
    body: Statement
    redirects: list[Redirect]


type Statement = (
    SimpleCommand
    | Test
    | Block
    | Pipeline
    | AndOrList
    | Negated
    | Subshell
    | Branches
    | Loop
    | FunctionDefinition
    | Redirected
)
