"""The result of one condition or step, and its comparison with the scenario's expectations."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fractions import Fraction

from vera.text.escaping import escape_untrusted
from vera.wire.canonical import Json, encode_canonical
from vera.wire.config_reader import ConfigValue


@dataclass(frozen=True)
class Outcome:
    actual: dict[str, Json]  # The actual result, as it is reported in JSON.
    expected: dict[str, Json]
    # For a condition: maps the per-member approval probability to the pass probability.
    compute_pass_probability: Callable[[Fraction], Fraction] | None = None

    @property
    def name(self) -> str:
        return str(self.actual["name"])

    def list_failures(self) -> list[str]:
        failures = []
        if self.actual.get("verified") is False:
            failures.append(f"{self.name}: its record does not verify")
        for key, expected_value in self.expected.items():
            actual_json = encode_canonical(self.actual[key]).decode()
            expected_json = encode_canonical(expected_value).decode()
            if actual_json != expected_json:
                failures.append(f"{self.name}: {key} is {actual_json}, not {expected_json}")
        return [escape_untrusted(failure) for failure in failures]


def read_expectations(table: ConfigValue, allowed_keys: Iterable[str]) -> dict[str, Json]:
    """Return an `expect` table. Raises `InputError` for a key that is not in `allowed_keys`."""
    table.read_table(**dict.fromkeys(allowed_keys))
    return dict(table.value)
