import pytest

from vera import InputError
from vera.capability.arguments import normalize_arguments
from vera.capability.constraints import (
    build_exact_constraints,
    is_narrower,
    read_limits,
    validate_limits,
)
from vera.wire.config_reader import ConfigValue


def parse_limits(limits):
    return read_limits(ConfigValue(limits, "the limits"))


def is_satisfied(constraints, arguments):
    return all(constraint.is_satisfied_by(arguments) for constraint in constraints)


@pytest.mark.parametrize(
    ("entry", "accepted", "rejected"),
    [
        ({"equals": 1}, {"x": 1}, {"x": True}),
        ({"one_of": ["a", "b"]}, {"x": "b"}, {"x": "c"}),
        ({"max_length": 2}, {"x": "é😀"}, {"x": "abc"}),
        ({"min_length": 1}, {"x": [0]}, {"x": []}),
        ({"min_length": 0}, {"x": ""}, {"x": {}}),
        ({"minimum": 1}, {"x": 1}, {"x": 0.5}),
        ({"maximum": 1}, {"x": 1}, {"x": True}),
        ({"any": True}, {"x": None}, {}),
        ({"any": True, "optional": True}, {}, {"y": 1}),
    ],
)
def test_limit_separates_accepted_from_rejected_arguments(entry, accepted, rejected):
    constraints = parse_limits({"x": entry})
    assert is_satisfied(constraints, accepted)
    assert not is_satisfied(constraints, rejected)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [({"x": 1}, True), ({"x": 2}, False), ({}, False), ({"x": 1, "y": 1}, False)],
)
def test_exact_constraints_accept_only_same_arguments(arguments, expected):
    assert is_satisfied(build_exact_constraints({"x": 1}), arguments) is expected


@pytest.mark.parametrize(
    ("narrow", "wide"),
    [
        ({"x": {"equals": 1}}, {"x": {"one_of": [1, 2]}}),
        ({"x": {"equals": "a"}}, {"x": {"max_length": 3}}),
        ({"x": {"maximum": 1}}, {"x": {"maximum": 2}}),
        ({"x": {"max_length": 1}}, {"x": {"any": True}}),
        ({"x": {"any": True}}, {"x": {"any": True, "optional": True}}),
        ({}, {"x": {"equals": 1, "optional": True}}),
    ],
)
def test_narrowing_holds_in_one_direction_only(narrow, wide):
    assert is_narrower(parse_limits(narrow), parse_limits(wide))
    assert not is_narrower(parse_limits(wide), parse_limits(narrow))


@pytest.mark.parametrize(
    "entry",
    [
        {},
        {"any": True, "equals": 1},
        {"one_of": []},
        {"minimum": 2, "maximum": 1},
        {"min_length": 2, "max_length": 1},
    ],
)
def test_contradictory_limit_is_rejected_before_signing(entry):
    with pytest.raises(InputError, match=r"\$\.x"):
        validate_limits(ConfigValue({"x": entry}, "the limits"))


@pytest.mark.parametrize(
    "number", [725653563933458400, 7.256535639334584e17, 2**53, -(2**53), 10**21, 1e20]
)
def test_number_that_readers_disagree_on_is_refused(number):
    with pytest.raises(InputError, match=r"\$\.ids\[0\].*beyond 2\^53"):
        normalize_arguments({"ids": [number]})
