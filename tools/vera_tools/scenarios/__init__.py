"""Runs scenarios in MCX's format through vera's own tally and enforcer."""

from dataclasses import dataclass
from importlib.resources import files

from vera.wire.canonical import Json
from vera.wire.config_reader import ConfigValue
from vera_tools.scenarios.enforcement import EnforcementRun, compute_bundle_digest
from vera_tools.scenarios.outcome import Outcome
from vera_tools.scenarios.participants import Participants
from vera_tools.scenarios.voting import ConditionRunner

_BUILT_IN_FILES = sorted((files(__name__) / "builtin").iterdir(), key=lambda file: file.name)
BUILT_IN_SCENARIOS = {file.name.removesuffix(".json"): file for file in _BUILT_IN_FILES}


@dataclass(frozen=True)
class ScenarioResult:
    """The results of one scenario."""

    name: str
    source: str
    conditions: list[Outcome]
    enforcement: EnforcementRun | None

    @property
    def failures(self) -> list[str]:
        """A message for each expectation that does not hold."""
        steps = self.enforcement.steps if self.enforcement else []
        failures = []
        for outcome in (*self.conditions, *steps):
            failures += outcome.list_failures()
        return failures

    def to_json(self) -> dict[str, Json]:
        return {
            "scenario": self.name,
            "source": self.source,
            "conditions": [outcome.actual for outcome in self.conditions],
            "enforcement": self.enforcement.to_json() if self.enforcement else None,
            "failures": self.failures,
        }


def run_scenario(scenario: ConfigValue) -> ScenarioResult:
    """Run the conditions and enforcement steps of `scenario`, or raise `InputError`."""
    fields = scenario.read_table(
        "mcx_scenario",
        "name",
        description=None,
        note=None,
        decision_type="D2",
        proposal=None,
        electorates={},
        rules={},
        published_policy=None,
        conditions=[],
        enforcement=None,
    )
    fields["mcx_scenario"].read_integer(1, 1)
    name = fields["name"].read_text()
    participants = Participants(scenario)
    runner = ConditionRunner(fields, participants, compute_bundle_digest(fields["enforcement"]))
    outcomes_by_name: dict[str, Outcome] = {}
    for condition in fields["conditions"].read_items():
        outcome = runner.run_condition(condition)
        if outcome.name in outcomes_by_name:
            condition.raise_invalid("an earlier condition has the same name")
        outcomes_by_name[outcome.name] = outcome
    enforcement = None
    if fields["enforcement"].value is not None:
        enforcement = EnforcementRun(fields["enforcement"], participants)
    return ScenarioResult(name, scenario.source, list(outcomes_by_name.values()), enforcement)
