"""The JSON that voters see for a Python argument, and the copy that the function receives."""

from dataclasses import InitVar, dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from enum import Enum
from ipaddress import ip_network
from pathlib import PurePosixPath
from uuid import UUID

import pytest
from pydantic import BaseModel, Field, HttpUrl, SecretStr, field_serializer

from vera import InputError
from vera.decorator.snapshot import snapshot_value


class Size(Enum):
    LARGE = 3


@dataclass(frozen=True, slots=True)
class Restart:
    hosts: list[str]


@dataclass
class Delete:
    hosts: list[str]


class Plan(BaseModel, extra="allow"):
    step: Restart
    ratio: float = 1.0


def take_snapshot(value, annotation=None):
    return snapshot_value(value, annotation or type(value), ["value"])


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (Size.LARGE, 3),
        ({"b", "a"}, ["a", "b"]),
        ({2: "x", date(2027, 1, 7): "y"}, {"2": "x", "2027-01-07": "y"}),
        (datetime(2027, 1, 7, tzinfo=UTC), "2027-01-07T00:00:00+00:00"),
        (timedelta(days=1, seconds=5), "1 day, 0:00:05"),
        (Decimal("1.10"), "1.10"),
        (UUID(int=1), "00000000-0000-0000-0000-000000000001"),
        (PurePosixPath("/srv"), "/srv"),
        (ip_network("192.0.2.0/24"), "192.0.2.0/24"),
        (HttpUrl("https://example.org/a"), "https://example.org/a"),
        (b"\xff", {"$base64": "/w=="}),
        (Plan(step=Restart(["a"]), ratio=2, x=1), {"step": {"hosts": ["a"]}, "ratio": 2, "x": 1}),
    ],
)
def test_value_has_a_json_form_and_an_equal_copy(value, expected):
    snapshot, value_copy = take_snapshot(value)
    assert snapshot == expected
    assert value_copy == value
    assert type(value_copy) is type(value)


def test_copy_shares_no_mutable_object():
    plan = Plan(step=Restart(["a"]), labels=["x"])
    _, plan_copy = take_snapshot(plan)
    plan.step.hosts.append("b")
    plan.labels.append("y")
    plan.ratio = 5
    assert plan_copy == Plan(step=Restart(["a"]), labels=["x"])
    assert type(plan_copy.ratio) is float


def test_serializers_hide_no_field():
    class Request(BaseModel):
        table: str
        force: bool = Field(exclude=True)
        _region: str = "eu"

        @field_serializer("table")
        def mask_table(self, table):
            return "***"

    snapshot, _ = take_snapshot(Request(table="users", force=True))
    assert snapshot == {"table": "users", "force": True, "_region": "eu"}


def test_stored_init_variable_is_shown():
    @dataclass
    class Request:
        force: InitVar[bool]

        def __post_init__(self, force):
            self.is_forced = force

    assert take_snapshot(Request(True))[0] == {"is_forced": True}


def test_unset_field_differs_from_its_explicit_default():
    assert take_snapshot(Plan(step=Restart([])))[0]["$unset"] == ["ratio"]
    assert "$unset" not in take_snapshot(Plan(step=Restart([]), ratio=1))[0]


def test_class_is_named_unless_the_annotation_determines_it():
    assert take_snapshot([Delete([])], list[Delete] | None)[0] == [{"hosts": []}]
    snapshot, _ = take_snapshot([Delete([])], list[Restart | Delete])
    assert snapshot == [{"$type": "Delete", "hosts": []}]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([SecretStr("x")], r"\$\.value\[0\]: a SecretStr has no JSON form"),
        ({1: "a", "1": "b"}, "same JSON form"),
        (Plan(step=Restart([]), **{"$type": "Other"}), r"cannot start with \$"),
    ],
)
def test_value_that_voters_could_misread_is_rejected(value, message):
    with pytest.raises(InputError, match=message):
        take_snapshot(value)


def test_cyclic_value_is_rejected():
    items = []
    items.append(items)
    with pytest.raises(InputError, match="nested"):
        take_snapshot(items)
