"""Typed access to TOML and JSON configuration. Each error names the path of the invalid value."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from decimal import Decimal
from itertools import islice
from typing import NoReturn
lazy import tomllib

from vera import limits
from vera.errors import InputError
from vera.text.escaping import quote_untrusted
from vera.wire.canonical import MAX_SAFE_INTEGER, Json
from vera.wire.strict_json import raise_at_path

_KEY_PART_REGEX = r"""[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+'"""
# tomllib's time and memory are quadratic in the length of a dotted key.
_DEEP_KEY_REGEX = rf"(?:\.[ \t]*+(?:{_KEY_PART_REGEX})[ \t]*+){{{limits.MAX_NESTING_DEPTH}}}"
_MAX_INTEGER_BITS = 64
_MAX_PARSER_MESSAGE_CHARS = 200
_MAX_LISTED_CHOICES = 20


@dataclass(frozen=True)
class ConfigValue:
    """A parsed value with its location. Each `read_` method raises `InputError` on a mismatch."""

    value: Json
    source: str  # The name of the file, for error messages.
    path: tuple[str | int, ...] = ()

    @classmethod
    def from_toml(cls, text: str, source: str) -> ConfigValue:
        if len(text) > limits.MAX_TOML_CHARS:
            raise InputError(
                f"{source} has {len(text):,} characters, and the limit is {limits.MAX_TOML_CHARS:,}"
            )
        if re.search(_DEEP_KEY_REGEX, text):
            raise InputError(f"{source} is nested more than {limits.MAX_NESTING_DEPTH} deep")
        try:
            root = cls(tomllib.loads(text, parse_float=Decimal), source)
        except ValueError as error:
            parser_message = str(error)[:_MAX_PARSER_MESSAGE_CHARS]
            hint = 'look for a code fence, a no-break space, or text without straight "quotes"'
            raise InputError(f"{source} is not TOML: {parser_message}", hint) from None
        except RecursionError, ArithmeticError:
            raise InputError(f"{source} is nested too deep, or has too large a number") from None
        root._check_values()
        return root

    def _check_values(self) -> None:
        """Reject values that Python can neither print nor convert, and undecodable text."""
        if len(self.path) > limits.MAX_NESTING_DEPTH:
            raise InputError(f"{self.source} is nested more than {limits.MAX_NESTING_DEPTH} deep")
        # A rule with a misread path or name would match nothing. A comment's encoding is harmless.
        for text in (self.value, *self.path[-1:]):
            if isinstance(text, str) and "\N{REPLACEMENT CHARACTER}" in text:
                self.raise_invalid("the text is not valid UTF-8", "save the file as UTF-8")
        if isinstance(self.value, dict):
            for entry in self.read_entries().values():
                entry._check_values()
        elif isinstance(self.value, list):
            for item in self.read_items():
                item._check_values()
        elif isinstance(self.value, int) and self.value.bit_length() > _MAX_INTEGER_BITS:
            self.raise_invalid(f"the number is out of range: it exceeds {_MAX_INTEGER_BITS} bits")

    def raise_invalid(self, problem: str, hint: str | None = None) -> NoReturn:
        raise_at_path(self.source, self.path, problem, hint)

    def make_child(self, key: str | int, value: Json) -> ConfigValue:
        return ConfigValue(value, self.source, (*self.path, key))

    def read_entries(self) -> dict[str, ConfigValue]:
        """Read a table with arbitrary keys."""
        if not isinstance(self.value, dict):
            self.raise_invalid("the value must be a table of names and values")
        return {name: self.make_child(name, value) for name, value in self.value.items()}

    def read_table(self, *required_names: str, **defaults: Json) -> dict[str, ConfigValue]:
        """Read a table that has all `required_names`, and optionally the keys of `defaults`.

        Any other key is an error, so that a misspelled key is not treated as an absent one.
        """
        entries = self.read_entries()
        allowed_names = [*required_names, *defaults]
        for name in entries:
            if name not in allowed_names:
                self.raise_invalid(
                    f"{quote_untrusted(name)} is unknown here",
                    f"the allowed keys are {', '.join(allowed_names)}",
                )
        for name in required_names:
            if name not in entries:
                self.raise_invalid(f"`{name}` is missing")
        default_entries = {name: self.make_child(name, value) for name, value in defaults.items()}
        return default_entries | entries

    def read_items(self, max_count: int | None = None, noun: str = "items") -> list[ConfigValue]:
        """`noun` names the items in the error for a list that is longer than `max_count`."""
        if not isinstance(self.value, list):
            self.raise_invalid("the value must be a list, in square brackets")
        if max_count is not None and len(self.value) > max_count:
            self.raise_invalid(
                f"it lists {len(self.value):,} {noun}, and the limit is {max_count:,}"
            )
        return [self.make_child(index, value) for index, value in enumerate(self.value)]

    def read_text(self) -> str:
        if not isinstance(self.value, str) or not self.value:
            self.raise_invalid("the value must be a non-empty string, in quotes")
        if "\ufffd" in self.value:
            self.raise_invalid("the text is not UTF-8 or UTF-16", "save the file as UTF-8")
        return self.value

    def read_optional_text(self, default: str) -> str:
        return default if self.value is None else self.read_text()

    def read_texts(self) -> list[str]:
        return [item.read_text() for item in self.read_items()]

    def read_choice(self, choices: Collection[str]) -> str:
        choice = self.read_text()
        if choice not in choices:
            quoted_choices = map(quote_untrusted, islice(choices, _MAX_LISTED_CHOICES))
            choice_list = ", ".join(quoted_choices) or "none"
            self.raise_invalid(
                f"{quote_untrusted(choice)} is not a valid choice",
                f"the choices are: {choice_list}",
            )
        return choice

    def read_boolean(self) -> bool:
        if not isinstance(self.value, bool):
            self.raise_invalid("the value must be true or false, without quotes")
        return self.value

    def read_number(self) -> float:
        # `math.isnan` would raise OverflowError for a very large integer.
        is_nan = self.value != self.value
        if type(self.value) not in (int, float, Decimal) or is_nan:
            self.raise_invalid("the value must be a number, without quotes")
        return float(self.value)

    def read_integer(
        self, minimum: int = -MAX_SAFE_INTEGER, maximum: int = MAX_SAFE_INTEGER
    ) -> int:
        if type(self.value) is not int:
            self.raise_invalid("the value must be an integer, without quotes")
        if not minimum <= self.value <= maximum:
            self.raise_invalid(
                f"the value must be from {minimum:,} to {maximum:,}, not {self.value:,}"
            )
        return self.value
