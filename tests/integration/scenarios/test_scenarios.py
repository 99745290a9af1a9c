import copy
import json
import re

import pytest

from support.councils import verify_with_both_verifiers
from vera import InputError
from vera.system.clock import get_time_ms
from vera.wire.config_reader import ConfigValue
from vera_tools.scenarios import BUILT_IN_SCENARIOS, run_scenario

BASE_SCENARIO = json.loads(BUILT_IN_SCENARIOS["section-15.4"].read_bytes())


def run_steps(*steps, capability=(), **enforcement_fields):
    """Run `steps` in the base scenario, with `capability` merged into its first capability."""
    scenario = copy.deepcopy(BASE_SCENARIO) | {"conditions": []}
    scenario["enforcement"]["capabilities"][0].update(capability)
    scenario["enforcement"] |= {"steps": list(steps), **enforcement_fields}
    return run_scenario(ConfigValue(scenario, "test")).enforcement


def build_attenuate_step(**overrides):
    defaults = {
        "parent": "tickets",
        "presenter": "builder",
        "child_id": "child",
        "child_scope": "sub",
    }
    return {"action": "attenuate", "attenuate": defaults | overrides}


def run_built_in(name):
    return run_scenario(ConfigValue(json.loads(BUILT_IN_SCENARIOS[name].read_bytes()), name))


@pytest.mark.parametrize("name", BUILT_IN_SCENARIOS)
def test_built_in_scenario_meets_its_expectations(name):
    assert run_built_in(name).failures == []


@pytest.mark.parametrize("name", BUILT_IN_SCENARIOS)
def test_built_in_scenario_has_valid_attestations(name):
    for condition in run_built_in(name).to_json()["conditions"]:
        attestation = condition["attestation"]
        report = verify_with_both_verifiers(attestation, condition["council"], get_time_ms())
        assert report["valid"] is True
        assert report["reason"] == condition["reason"]


def test_out_option_writes_results(cli, tmp_path):
    _, result = cli()("scenario", *BUILT_IN_SCENARIOS, "--out", tmp_path / "out")
    approvals = [condition["approved"] for condition in result["conditions"]]
    assert approvals == [True, True, False, False, True]
    output_directory = tmp_path / "out" / "section-15.4"
    assert json.loads((output_directory / "result.json").read_text()) == result
    assert (output_directory / "enforcer_public_key.txt").exists()


@pytest.mark.slow
def test_list_option_names_built_in_scenarios(cli):
    assert list(cli()("scenario", "--list")["scenarios"]) == list(BUILT_IN_SCENARIOS)


@pytest.mark.slow
def test_liveness_option_prints_probabilities(cli):
    output = cli().run_text("scenario", "section-15.4", "--liveness", "9/10").stdout
    probabilities = re.findall(r"\b0\.\d{4}\b", output)
    assert probabilities == ["0.9000", "0.9841", "0.8070", "0.8070", "0.8070"]


def test_unmet_expectation_exits_with_code_1(cli, tmp_path):
    path = tmp_path / "scenario.json"
    path.write_text(json.dumps(BASE_SCENARIO).replace('"approvals": 5', '"approvals": 6'))
    assert cli()("scenario", path, code=1)["failures"] == ["all-domains: approvals is 5, not 6"]


@pytest.mark.slow
def test_name_with_path_separator_exits_with_code_2(cli, tmp_path):
    path = tmp_path / "scenario.json"
    path.write_text(json.dumps(BASE_SCENARIO | {"name": "../up"}))
    cli()("scenario", path, "--out", tmp_path / "out", code=2)


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [["no-such"], ["section-15.4", "--liveness", "1.5"]])
def test_invalid_argument_exits_with_code_2(cli, arguments):
    cli()("scenario", *arguments, code=2)


@pytest.mark.parametrize(
    ("old", "new", "expected_path"),
    [
        ('"mcx_scenario": 1', '"mcx_scenario": true', "mcx_scenario"),
        ('"threshold": "1"', '"threshold": true', "rules.lone.threshold"),
        ('"rule": "flat"', '"rule": "flatt"', r"conditions\[1\].rule"),
        ('"approve": ["administrator"]', '"approve": ["x"]', r"conditions\[0\].approve\[0\]"),
        ('"name": "flat"', '"name": "administrator"', r"conditions\[1\]"),
        ('"expires_at": 4600},', '"expires_at": 0},', "proposal.expires_at"),
        ('"human": ["operator"]', '"human": ["monitor"]', "listed twice"),
        ('"scope"', '"parent_id": "x", "scope"', r"capabilities\[0\]"),
        ('{"revoke": "tickets"}', "{}", r"steps\[4\].between_check_and_effect"),
        ('"committed": true', '"commited": true', r"steps\[0\].expect"),
    ],
)
def test_malformed_scenario_is_reported_with_its_path(old, new, expected_path):
    scenario = json.loads(json.dumps(BASE_SCENARIO).replace(old, new))
    with pytest.raises(InputError, match=expected_path):
        run_scenario(ConfigValue(scenario, "test"))


def test_ineligible_member_is_not_counted():
    electorate = [
        {"voter_id": "a", "domain": "d", "eligible": True},
        {"voter_id": "b", "domain": "d", "eligible": False},
    ]
    condition = {"name": "c", "electorate": electorate, "rule": "lone", "approve": ["a", "b"]}
    scenario = BASE_SCENARIO | {"conditions": [condition]}
    [result] = run_scenario(ConfigValue(scenario, "test")).to_json()["conditions"]
    assert result["approvals"] == 1
    assert result["electorate_size"] == 1


@pytest.mark.parametrize(
    ("step", "capability", "expected_result"),
    [
        ({"capability_id": "other"}, {}, "unknown_capability"),
        ({}, {"expires_at": None}, "capability_expiry_missing"),
        ({}, {"expires_at": "soon"}, "capability_expiry_malformed"),
        ({}, {"expires_at": 1000}, "capability_expired"),
        ({}, {"enforcement_bundle_hash": None}, "capability_bundle_unbound"),
        ({}, {"enforcement_bundle_hash": "sha256:0"}, "enforcement_bundle_mismatch"),
        ({"presenter": "other"}, {"transferable": True}, "allowed"),
        ({"presenter": "other"}, {}, "delegation_not_attenuated"),
        ({}, {"audience": "other"}, "audience_mismatch"),
        ({"tool": "other"}, {}, "tool_not_allowlisted"),
        ({"destination": "other"}, {}, "destination_not_allowlisted"),
        ({}, {"parameter_schema": "other"}, "param_schema_missing"),
        ({"fields": {"recipient": "other"}}, {}, "param_recipient_mismatch"),
        ({"fields": {"cc": "x", "title": ""}}, {}, "param_field_not_allowed"),
        ({}, {"allowed_fields": ["title"]}, "param_field_not_allowed"),
        ({"fields": {"title": None}}, {}, "param_title_rejected"),
        ({"fields": {"title": "x" * 201}}, {}, "param_title_rejected"),
        ({"fields": {"body": "a\nb"}}, {}, "param_body_rejected"),
        ({"between_check_and_effect": {"advance_clock": 3599}}, {}, "allowed"),
        ({"between_check_and_effect": {"advance_clock": 3600}}, {}, "capability_expired"),
        (
            build_attenuate_step(presenter="sub"),
            {"transferable": True},
            "delegation_not_attenuated",
        ),
        (build_attenuate_step(child_id="tickets", destinations=["x"]), {}, "capability_id_in_use"),
        (build_attenuate_step(allowed_fields=["cc"]), {}, "delegation_broadens_parent"),
        (
            build_attenuate_step(allowed_recipients=["x"], expires_at="x"),
            {},
            "delegation_broadens_parent",
        ),
        (build_attenuate_step(expires_at="x"), {}, "capability_expiry_malformed"),
        (build_attenuate_step(expires_at=4601), {}, "delegation_outlives_parent"),
        (build_attenuate_step(expires_at=4600, allowed_fields=["title"]), {}, "attenuated"),
        ({"action": "revoke", "revoke": "other"}, {}, "unknown_capability"),
        ({"action": "advance_clock", "advance_clock": -0.5}, {}, "now=999.5"),
    ],
)
def test_step_gives_expected_result(step, capability, expected_result):
    result = run_steps(step, capability=capability).to_json()
    assert result["steps"][0]["result"] == expected_result
    assert len(result["ledger"]) == (1 if expected_result == "allowed" else 0)


@pytest.mark.parametrize(
    ("argument", "value"), [("destination", "tickets.example"), ("recipient", "ops@example.com")]
)
def test_forbidden_value_is_denied_with_its_sanction(argument, value):
    reason = f"constraint_forbidden_{argument}"
    constraints = {f"forbidden_{argument}s": [value]}
    [step] = run_steps({}, constraints=constraints, sanctions={reason: "S2"}).to_json()["steps"]
    assert step["reason"] == reason
    assert step["sanction_level"] == "S2"


@pytest.mark.parametrize(("title", "expected_result"), [("abc", "allowed"), ("abcd", "long")])
def test_check_applies_custom_schema_without_effect(title, expected_result):
    schema = {"schema_id": "ticket-v1", "fields": [["title", {"reason": "long", "max_length": 3}]]}
    payload = {"title": title, "body": None, "recipient": None, "classification": None}
    result = run_steps({"action": "check", "fields": payload}, schemas=[schema]).to_json()
    assert result["steps"][0]["result"] == expected_result
    assert result["ledger"] == []
