"""Derives the limits of a time-limited approval from a private call. See `spec/gate.md`."""

from collections.abc import Collection, Mapping

from vera.capability.records import COMMAND_UPSTREAM, HOOK_UPSTREAM, STANDING_ACTION_KIND
from vera.wire.canonical import Json
from vera.wire.validators import compute_digest

BOUND_ARGUMENTS = ("files", "environment")
_TARGET_ARGUMENTS = ("path", "paths", "cwd")
# If one of these could have any value, the approval would cover any program or statement.
_CODE_ARGUMENTS = frozenset({"argv", "cmd", "code", "command", "script", "sql"})


def is_command(call: Mapping[str, Json]) -> bool:
    """Return whether the action value `call` is from `vera run`, or for a hook's shell."""
    is_shell = call["upstream"] == HOOK_UPSTREAM and call["tool"] == "shell"
    return bool(is_shell or call["upstream"] == COMMAND_UPSTREAM)


def is_file_change(call: Mapping[str, Json]) -> bool:
    """Return whether the action value `call` is for a hook's tool that writes or edits files."""
    return (
        call["upstream"] == HOOK_UPSTREAM
        and call["tool"] in ("write", "edit")
        and "files" in call["arguments"]
        and not call["arguments"].keys().isdisjoint(("path", "paths"))
    )


def list_variable_arguments(call: Mapping[str, Json]) -> list[str]:
    """Return the names of the arguments of `call` that an approval may leave unconstrained."""
    if is_command(call):
        return []
    fixed_names: Collection[str] = _CODE_ARGUMENTS
    if is_file_change(call):
        fixed_names = _TARGET_ARGUMENTS
    elif call["upstream"] == HOOK_UPSTREAM:
        fixed_names = {*_CODE_ARGUMENTS, *BOUND_ARGUMENTS}
    return sorted(name for name in call["arguments"] if name not in fixed_names)


def build_salted_limits(call_action: Json, varying_names: Collection[str]) -> dict[str, Json]:
    """Return `{salt, value}`, whose value has the limits. Its digest confirms no guess."""
    argument_limits = {
        name: {"any": True} if name in varying_names else {"equals": value}
        for name, value in call_action["value"]["arguments"].items()
    }
    salt = compute_digest(["vera/limits/v1", call_action["salt"]])
    return {"salt": salt, "value": argument_limits}


def build_sealed_action(
    call_digest: str, call_action: Json, varying_names: Collection[str], uses: int, expires: int
) -> dict[str, Json]:
    call = call_action["value"]
    names = sorted(call["arguments"])
    return {
        "kind": STANDING_ACTION_KIND,
        "gate": call["gate"],
        "bundle": compute_digest(call["upstream"]),
        "holder": call["caller"],
        "tool": call["tool"],
        "arguments": compute_digest(build_salted_limits(call_action, varying_names)),
        "uses": uses,
        "expires": expires,
        "call": call_digest,
        "varying": [index for index, name in enumerate(names) if name in varying_names],
    }


def recover_limits(sealed: Mapping[str, Json], call_action: Json) -> dict[str, Json] | None:
    """Return the salted limits of the action value `sealed`, or None if its call gives others."""
    call = call_action["value"]
    names = sorted(call["arguments"])
    varying_names = {name for index, name in enumerate(names) if index in sealed["varying"]}
    if not varying_names.issubset(list_variable_arguments(call)):
        return None
    expected = build_sealed_action(
        sealed["call"], call_action, varying_names, sealed["uses"], sealed["expires"]
    )
    return build_salted_limits(call_action, varying_names) if sealed == expected else None
