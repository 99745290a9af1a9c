"""Reads the conditions of a rule from its TOML table."""

import posixpath
from collections.abc import Callable, Mapping
from decimal import Decimal
from math import inf

from vera.policy import conditions
from vera.policy.conditions import Condition
from vera.policy.model import ToolCall
from vera.policy.operation import Access, Location
from vera.policy.patterns import PathPattern, UrlPattern, WordPattern
from vera.policy.sql import SqlKind
from vera.policy.tool_calls import describe_argument
from vera.text.escaping import quote_untrusted
from vera.wire.canonical import Json
from vera.wire.config_reader import ConfigValue

type Fields = Mapping[str, ConfigValue]
type ArgumentTest = Callable[[Json, ToolCall, bool], bool]

_PATH_KEYS = ("path", "except_path", "location", "access")
_VALUE_KEYS = (*_PATH_KEYS, "match_unknown", "url", "sql_kind")
CONDITION_KEYS = (
    *("tool", "arguments", "command", "options", "operands", "contains", "variables", "via"),
    *_VALUE_KEYS,
    *("unresolved", "declared"),
)
_ACCESSES = {
    "read": {Access.READ},
    "write": {Access.WRITE, Access.DELETE},
    "delete": {Access.DELETE},
    "any": set(Access),
}
_LOCATIONS = [location for location in Location if location is not Location.UNKNOWN]
_SQL_KINDS = {kind.value: {kind} for kind in SqlKind} | {"write": set(SqlKind) - {SqlKind.READ}}


def read_present_fields(table: ConfigValue, keys: tuple[str, ...]) -> dict[str, ConfigValue]:
    """Return the entries of `table`, each of which must have one of `keys`."""
    entries = table.read_entries()
    if not entries.keys() <= set(keys):
        table.read_table(**dict.fromkeys(keys))  # This raises, and names the unknown key.
    return entries


def list_values(entry: ConfigValue) -> list[ConfigValue]:
    """Read a value or a list of values."""
    items = entry.read_items() if isinstance(entry.value, list) else [entry]
    if not items:
        entry.raise_invalid("the list is empty, so nothing could match")
    return items


def read_strings(entry: ConfigValue) -> list[str]:
    return [item.read_text() for item in list_values(entry)]


def read_alternatives(entry: ConfigValue) -> list[str]:
    """Read a string or a list of strings, in each of which `|` separates alternatives."""
    return [word.strip() for text in read_strings(entry) for word in text.split("|")]


def read_word_pattern(entry: ConfigValue, matches_unknown: bool = True) -> WordPattern:
    return WordPattern(read_alternatives(entry), matches_unknown)


def _read_match_unknown(fields: Fields) -> bool:
    return "match_unknown" not in fields or fields["match_unknown"].read_boolean()


def _count_named_operands(fields: Fields) -> int:
    """Return how many operands `command` names. The key `operands` is about those after them."""
    if "command" not in fields:
        return 0
    return sum(item.value != "**" for item in list_values(fields["command"])[1:])


def read_conditions(fields: Fields, named_operand_count: int = 0) -> list[Condition]:
    """Return the conditions in `fields` other than `tool`, the cheapest first."""
    result: list[Condition] = []
    if "declared" in fields:
        result.append(conditions.DeclarationCondition(fields["declared"].read_boolean()))
    if "command" in fields:
        result.append(_read_command(fields["command"], _read_match_unknown(fields)))
        named_operand_count = _count_named_operands(fields)
    if "options" in fields:
        result += [
            _read_option(key, entry, _read_match_unknown(fields))
            for key, entry in _read_entries(fields["options"]).items()
        ]
    if "operands" in fields:
        pattern = read_word_pattern(fields["operands"], _read_match_unknown(fields))
        result.append(conditions.OperandCondition(pattern, named_operand_count))
    if "contains" in fields:
        items = list_values(fields["contains"])
        # In a list of lists, one text of each inner list must occur.
        groups = items if isinstance(items[0].value, list) else [fields["contains"]]
        for group in groups:
            result.append(conditions.TextCondition([text.lower() for text in read_strings(group)]))
    if "via" in fields:
        result.append(conditions.WrapperCondition(read_word_pattern(fields["via"])))
    if "variables" in fields:
        for name, entry in _read_entries(fields["variables"]).items():
            result.append(conditions.VariableCondition(name, read_word_pattern(entry)))
    if "unresolved" in fields:
        problem = conditions.ProblemCondition()
        result.append(
            problem if fields["unresolved"].read_boolean() else conditions.Negation(problem)
        )
    if "arguments" in fields:
        for name, entry in _read_entries(fields["arguments"]).items():
            result.append(conditions.ArgumentCondition(name, _read_argument_test(entry)))
    return result + _read_value_conditions(fields)


def read_exceptions(entry: ConfigValue, rule_fields: Fields) -> list[Condition]:
    """Read `unless`: a table of conditions, or a list of them of which none may hold."""
    exceptions: list[Condition] = []
    for table in list_values(entry):
        fields = read_present_fields(table, CONDITION_KEYS)
        if not fields:
            table.raise_invalid("the table is empty, so the rule could never apply")
        if "match_unknown" in rule_fields:
            fields.setdefault("match_unknown", rule_fields["match_unknown"])
        members = read_conditions(fields, _count_named_operands(rule_fields))
        if "tool" in fields:
            members.append(conditions.ToolCondition(read_word_pattern(fields["tool"])))
        exceptions.append(conditions.Negation(conditions.Conjunction(members)))
    return exceptions


def _read_entries(table: ConfigValue) -> dict[str, ConfigValue]:
    entries = table.read_entries()
    if not entries:
        table.raise_invalid("the table is empty", "add an entry, or remove the key")
    return entries


def _read_command(entry: ConfigValue, matches_unknown: bool) -> conditions.CommandCondition:
    positions = []
    for index, item in enumerate(list_values(entry)):
        words = read_alternatives(item)
        for word in words:
            if word.startswith("-") and index > 0:
                hint = f'write options = {{ "{word}" = true }}' if word.isprintable() else None
                item.raise_invalid(f"{quote_untrusted(word)} is an option, not an operand", hint)
            if len(word.split()) != 1:
                hint = 'give each word a string of its own, as in ["git", "push"]'
                item.raise_invalid(f"{quote_untrusted(word)} is not one word", hint)
        positions.append(words)
    programs, *operands = positions
    names = [posixpath.basename(program).lower() for program in programs]
    # A rule about `python3` is about `python` and `python3.15` too.
    names += [name[:-1] for name in names if name in ("python3", "pip3")]
    return conditions.CommandCondition(
        program=WordPattern(names),
        program_paths=[program for program in programs if "/" in program],
        words=[
            None if words == ["**"] else WordPattern(words, matches_unknown) for words in operands
        ],
    )


def _read_option(key: str, entry: ConfigValue, matches_unknown: bool) -> Condition:
    names = [name.strip() for name in key.split("|")]
    if not all(
        name.startswith("-") and len(name.split()) == 1 and "=" not in name for name in names
    ):
        entry.raise_invalid("an option's name is one word that starts with -, without a value")
    if not isinstance(entry.value, bool):
        return conditions.OptionCondition(
            names, read_word_pattern(entry, matches_unknown), matches_unknown
        )
    is_present = conditions.OptionCondition(names, None, matches_unknown)
    return is_present if entry.value else conditions.Negation(is_present)


def _read_value_conditions(fields: Fields) -> list[Condition]:
    result: list[Condition] = []
    if any(key in fields for key in _PATH_KEYS):
        result.append(_read_path_condition(fields))
    if "url" in fields:
        pattern = UrlPattern(_read_url_globs(fields["url"]), _read_match_unknown(fields))
        result.append(conditions.UrlCondition(pattern))
    if "sql_kind" in fields:
        names = [item.read_choice(_SQL_KINDS) for item in list_values(fields["sql_kind"])]
        kinds = frozenset(kind for name in names for kind in _SQL_KINDS[name])
        result.append(conditions.SqlCondition(kinds))
    return result


def _read_url_globs(entry: ConfigValue) -> list[str]:
    globs = read_alternatives(entry)
    if any("=" in text and "?" in text for text in globs):
        entry.raise_invalid("a URL's query is not compared", "remove it, or use `contains`")
    return globs


def _read_path_globs(entry: ConfigValue) -> list[str]:
    globs = read_alternatives(entry)
    for text in globs:
        if not text or "$" in text or "{" in text or "\\" in text or ".." in text.split("/"):
            entry.raise_invalid(
                f"{quote_untrusted(text)} is empty or has $, braces, a backslash or `..`",
                "write ~ for the home directory, / between names, and a list for alternatives",
            )
    return globs


def _read_path_condition(fields: Fields) -> conditions.PathCondition:
    accesses = _ACCESSES["read"] | _ACCESSES["write"]
    if "access" in fields:
        names = [item.read_choice(_ACCESSES) for item in list_values(fields["access"])]
        accesses = {access for name in names for access in _ACCESSES[name]}
    locations = None
    if "location" in fields:
        items = list_values(fields["location"])
        locations = frozenset(Location(item.read_choice(_LOCATIONS)) for item in items)
    matches_unknown = _read_match_unknown(fields)

    def read_pattern(key: str) -> PathPattern | None:
        if key not in fields:
            return None
        globs = _read_path_globs(fields[key])
        return PathPattern(globs, matches_unknown=matches_unknown, is_exception=key != "path")

    return conditions.PathCondition(
        frozenset(accesses), locations, read_pattern("path"), read_pattern("except_path")
    )


def _read_argument_test(entry: ConfigValue) -> ArgumentTest:
    """Return a test of one value. A value of another type can match, but is never certain to."""
    if isinstance(entry.value, dict):
        if entry.value.keys() & {"min", "max"}:
            bounds = entry.read_table(min=-inf, max=inf)
            minimum, maximum = bounds["min"].read_number(), bounds["max"].read_number()
            if minimum > maximum:
                entry.raise_invalid("`min` is above `max`, so nothing could match")
            return _create_range_test(minimum, maximum)
        return _read_text_test(entry)
    if isinstance(entry.value, bool):
        return lambda value, call, is_certain: (
            value is entry.value if isinstance(value, bool) else not is_certain
        )
    if isinstance(entry.value, int | Decimal):
        return _create_range_test(entry.read_number(), entry.read_number())
    pattern = read_word_pattern(entry)
    return lambda value, call, is_certain: (
        pattern.matches_word(value, is_certain) if isinstance(value, str) else not is_certain
    )


def _create_range_test(minimum: float, maximum: float) -> ArgumentTest:
    return lambda value, call, is_certain: (
        minimum <= value <= maximum if type(value) in (int, float) else not is_certain
    )


def _read_text_test(entry: ConfigValue) -> ArgumentTest:
    fields = read_present_fields(entry, (*_VALUE_KEYS, "min", "max"))
    condition = conditions.Conjunction(_read_value_conditions(fields))
    if not condition.conditions:
        entry.raise_invalid("the table has no condition", "add path, location, url or sql_kind")
    is_path = any(key in fields for key in _PATH_KEYS)

    def test_text(value: Json, call: ToolCall, is_certain: bool) -> bool:
        if not isinstance(value, str):
            return not is_certain
        return condition.is_met(describe_argument(value, call, is_path), call, is_certain)

    return test_text
