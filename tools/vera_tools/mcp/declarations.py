"""Declares a method as an MCP tool, so that no wire name depends on a Python name."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from vera.wire.canonical import Json

_DECLARATION_ATTRIBUTE = "tool_declaration"


@dataclass(frozen=True)
class ToolDeclaration:
    name: str
    argument_names: Sequence[str]
    description: str
    is_read_only: bool


def declare_tool[Method: Callable[..., Mapping[str, Json]]](
    name: str, *, arguments: Sequence[str] = (), description: str, read_only: bool = False
) -> Callable[[Method], Method]:
    """Return a decorator that gives a method the `name` and `description` that a client sees.

    `arguments` has the wire name of each of the method's parameters, in the same order. The
    schemas come from the method's annotations and defaults.
    """

    def attach_declaration(method: Method) -> Method:
        declaration = ToolDeclaration(name, arguments, description, read_only)
        setattr(method, _DECLARATION_ATTRIBUTE, declaration)
        return method

    return attach_declaration


def get_declaration(method: Callable[..., object]) -> ToolDeclaration:
    declaration: ToolDeclaration = getattr(method, _DECLARATION_ATTRIBUTE)
    return declaration
