"""Skips typer's conversion of values that need none.

typer passes every value through pydantic, even a default or a plain string, and has no setting to
turn that off. Importing pydantic costs about 90 ms of CPU time for each command. It also rejects a
string that is not valid Unicode, although a file name or an argument of `vera run` may be one.

This is the only module that depends on undocumented parts of typer.
"""

from typing import TYPE_CHECKING, Any, Literal, get_origin

from typer.core import TyperGroup

if TYPE_CHECKING:
    from typer._click import Command


def defer_conversion(command: Command) -> None:
    """Make `command` and its subcommands build a converter only for a value that needs one."""
    for parameter in command.params:
        _DeferredConverter(parameter).install()
    if isinstance(command, TyperGroup):
        for subcommand in command.commands.values():
            defer_conversion(subcommand)


class _DeferredConverter:
    def __init__(self, parameter: Any) -> None:
        self._parameter = parameter
        self._build_converter = parameter.get_runtime_param

    def install(self) -> None:
        self._parameter.get_runtime_param = lambda: self

    def coerce(self, value: Any, **keywords: Any) -> Any:
        if value is None or value is self._parameter.default:
            return value
        descriptor = self._parameter.type_descriptor
        if descriptor.item_type is str and descriptor.parameter_info.parser is None:
            return tuple(value) if descriptor.is_variadic else value
        if get_origin(descriptor.annotation) is Literal and value in descriptor.choices:
            return value
        return self._build_converter().coerce(value, **keywords)
