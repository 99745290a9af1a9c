"""Converts an argument to the JSON that voters see, and to a copy with exactly that content.

It reads fields directly. A pydantic serializer may omit, mask or rewrite a field, and voters would
then approve something other than the value that is executed.
"""

import base64
import copy
import dataclasses
import ipaddress
import json
from annotationlib import Format
from collections.abc import Callable, Iterable, Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import partial
from pathlib import PurePath
from typing import Annotated, Any, TypeAliasType, Union, get_args, get_origin, get_type_hints
from uuid import UUID

lazy from pydantic import AnyUrl, BaseModel

from vera import limits
from vera.wire.canonical import MAX_SAFE_INTEGER, Json
from vera.wire.strict_json import raise_at_path

type JsonPath = list[str | int]
type Snapshot = tuple[Json, Any]

_SOURCE = "the arguments"
# Immutable types whose `str` determines their value.
_TEXT_TYPES = (
    Decimal,
    Fraction,
    PurePath,
    UUID,
    timedelta,
    ipaddress.IPv4Address,
    ipaddress.IPv6Address,
    ipaddress.IPv4Network,
    ipaddress.IPv6Network,
)


def resolve_annotations(owner: Callable[..., Any]) -> dict[str, Any]:
    """Return the annotations of a function or class, or none if they cannot be evaluated."""
    while isinstance(owner, partial):
        owner = owner.func
    try:
        return get_type_hints(owner, include_extras=True, format=Format.FORWARDREF)
    except NameError, TypeError, SyntaxError, AttributeError:
        return {}


def snapshot_value(value: Any, annotation: Any, path: JsonPath) -> Snapshot:
    """Return the JSON form of `value`, and a copy that shares no mutable object with it."""
    if len(path) > limits.MAX_NESTING_DEPTH:
        raise_at_path(_SOURCE, path[:1], f"it is nested more than {limits.MAX_NESTING_DEPTH} deep")
    if isinstance(value, Enum):
        return snapshot_value(value.value, None, path)[0], value
    if value is None or isinstance(value, str | int | float):
        scalar = _normalize_scalar(value)
        return scalar, scalar
    if isinstance(value, dict):
        return _snapshot_dict(value, annotation, path)
    if isinstance(value, list | tuple):
        return _snapshot_sequence(value, annotation, path)
    if isinstance(value, set | frozenset):
        items, copies = _snapshot_sequence(list(value), annotation, path)
        set_type = set if isinstance(value, set) else frozenset
        return sorted(items, key=partial(json.dumps, sort_keys=True)), set_type(copies)
    if isinstance(value, date | time):
        return value.isoformat(), value
    if isinstance(value, bytes):
        return {"$base64": base64.b64encode(value).decode()}, value
    if isinstance(value, (*_TEXT_TYPES, AnyUrl)):
        return str(value), value
    if isinstance(value, BaseModel):
        return _snapshot_model(value, annotation, path)
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        raise_at_path(
            _SOURCE,
            path,
            f"a {type(value).__name__} has no JSON form that voters could read",
            f"if the model cannot choose this parameter, add exclude=[{path[0]!r}] to `guarded`",
        )
    return _snapshot_dataclass(value, annotation, path)


def _normalize_scalar(value: str | int | float | None) -> Json:
    """Return `value` as a voter parses it: of a built-in type, and `2.0` as `2`."""
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int) or (value.is_integer() and abs(value) <= MAX_SAFE_INTEGER):
        return int(value)
    return float(value)


def _snapshot_sequence(values: Any, annotation: Any, path: JsonPath) -> Snapshot:
    items = [snapshot_value(item, annotation, [*path, index]) for index, item in enumerate(values)]
    snapshot = [item for item, _ in items]
    copies = [item_copy for _, item_copy in items]
    if isinstance(values, list):
        return snapshot, copies
    is_named_tuple = hasattr(values, "_make")
    return snapshot, values._make(copies) if is_named_tuple else tuple(copies)


def _snapshot_dict(values: Mapping[Any, Any], annotation: Any, path: JsonPath) -> Snapshot:
    entries = {}
    for key, item in values.items():
        key_snapshot, key_copy = snapshot_value(key, None, path)
        name = key_snapshot if isinstance(key_snapshot, str) else json.dumps(key_snapshot)
        if name in entries:
            raise_at_path(_SOURCE, [*path, name], "two keys have the same JSON form")
        entries[name] = (key_copy, *snapshot_value(item, annotation, [*path, name]))
    snapshot = {}
    copies = {}
    # Canonical JSON orders keys by their UTF-16 code units.
    for name in sorted(entries, key=lambda name: name.encode("utf-16-be", "surrogatepass")):
        key_copy, snapshot[name], copies[key_copy] = entries[name]
    return snapshot, copies


def _snapshot_model(model: BaseModel, annotation: Any, path: JsonPath) -> Snapshot:
    model_copy = copy.copy(model)
    fields = type(model).model_fields
    annotations = {name: field.annotation for name, field in fields.items()}
    snapshot = _describe_class(model, annotation)
    for attributes in (vars(model_copy), model_copy.model_extra, model_copy.__pydantic_private__):
        if attributes:
            field_values, copies = _snapshot_fields(attributes.items(), annotations, path)
            if repeated_names := sorted(snapshot.keys() & field_values.keys()):
                raise_at_path(_SOURCE, [*path, repeated_names[0]], "two fields have this name")
            snapshot |= field_values
            attributes.update(copies)
    # `model_dump(exclude_unset=True)` distinguishes a default from the same value set explicitly.
    if unset_names := sorted(fields.keys() - model_copy.model_fields_set):
        snapshot["$unset"] = unset_names
    return snapshot, model_copy


def _snapshot_dataclass(instance: Any, annotation: Any, path: JsonPath) -> Snapshot:
    instance_copy = copy.copy(instance)
    attributes = {
        field.name: getattr(instance_copy, field.name)
        for field in dataclasses.fields(instance)
        if hasattr(instance_copy, field.name)
    }
    # `__post_init__` can store an `InitVar` in an attribute that is not a field.
    attributes |= getattr(instance_copy, "__dict__", {})
    attributes.pop("__orig_class__", None)
    snapshot, copies = _snapshot_fields(
        attributes.items(), resolve_annotations(type(instance)), path
    )
    for name, field_copy in copies.items():
        object.__setattr__(instance_copy, name, field_copy)  # The class may be frozen.
    return _describe_class(instance, annotation) | snapshot, instance_copy


def _snapshot_fields(
    fields: Iterable[tuple[str, Any]], annotations: Mapping[str, Any], path: JsonPath
) -> tuple[dict[str, Json], dict[str, Any]]:
    snapshot = {}
    copies = {}
    for name, value in fields:
        if name.startswith("$"):
            raise_at_path(_SOURCE, [*path, name], "a field's name cannot start with $")
        snapshot[name], copies[name] = snapshot_value(value, annotations.get(name), [*path, name])
        if type(value) is float:
            copies[name] = float(copies[name])  # The field keeps its validated type.
    return snapshot, copies


def _describe_class(instance: object, annotation: Any) -> dict[str, Json]:
    """Name the class unless `annotation` determines it, since two classes can share fields."""
    if type(instance) in _list_required_classes(annotation):
        return {}
    return {"$type": type(instance).__qualname__}


def _list_required_classes(annotation: Any, depth: int = 0) -> list[Any]:
    """Return the types in `annotation`, but none from a union that offers a choice."""
    if depth > limits.MAX_NESTING_DEPTH:  # An alias can be recursive.
        return []
    if isinstance(annotation, TypeAliasType):
        return _list_required_classes(annotation.__value__, depth + 1)
    origin = get_origin(annotation)
    if origin is None:
        return [annotation]
    members = [member for member in get_args(annotation) if member is not type(None)]
    if origin is Annotated:
        members = members[:1]
    if origin is Union and len(members) > 1:
        return []
    return [item for member in members for item in _list_required_classes(member, depth + 1)]
