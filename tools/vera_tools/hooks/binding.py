"""What voters see of a hook's call: its arguments, and the files and variables that it uses."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from hashlib import sha256

from vera import limits
from vera.capability.arguments import normalize_arguments
from vera.capability.sealed_limits import BOUND_ARGUMENTS
from vera.gate.command_binding import describe_files, hash_variables, list_binding_changes
from vera.gate.file_binding import FileHasher
from vera.policy.model import SHELL_TOOL, ToolCall
from vera.policy.operations import list_named_paths
from vera.wire.canonical import Json, encode_canonical
from vera.wire.keys import Signer
from vera_tools.hooks.adapters import HookCall

_CHANGING_TOOLS = ("write", "edit", "delete")
# A client sets variables of its own for each session, so the whole environment cannot be bound.
# These select the account, cluster or database that a command acts on.
_TARGET_VARIABLE = re.compile(
    r"(?:AWS|AZURE|ARM|CLOUDSDK|GOOGLE|HELM|TF|PULUMI|DOCKER|MYSQL|REDIS|VAULT|GH)_\w+"
    r"|KUBE\w+|PG[A-Z]+|DATABASE_URL"
)
_VARIABLE_REFERENCE = re.compile(r"\$\{?(\w+)")


class CallBinding:
    def __init__(
        self,
        call: HookCall,
        policy_calls: Sequence[ToolCall],
        signer: Signer,
        is_secret: Callable[[str], bool],
    ) -> None:
        """The text of a file is withheld from voters if `is_secret` accepts its path."""
        self._call = call
        self._policy_calls = policy_calls
        self._signer = signer
        self._hasher = FileHasher(signer.seed, is_secret)
        arguments = call.arguments
        if call.is_builtin:
            arguments = arguments | {"cwd": os.path.realpath(call.cwd)}
        self.arguments = normalize_arguments(arguments)
        if call.is_builtin and call.tool in _CHANGING_TOOLS:
            _shorten_arguments(self.arguments)

    def compute_bound_arguments(self) -> dict[str, Json]:
        """Return the current values of the arguments `files` and `environment`."""
        call = self._call
        if not call.is_builtin or call.tool not in (SHELL_TOOL, *_CHANGING_TOOLS):
            return {}
        paths = [path for item in self._policy_calls for path in list_named_paths(item)]
        bound_arguments: dict[str, Json] = {"files": describe_files(self._hasher, paths)}
        context = self._policy_calls[0].context
        if call.tool == SHELL_TOOL and context is not None:
            referenced_names = set(_VARIABLE_REFERENCE.findall(call.arguments["command"]))
            variables = {
                name: value
                for name, value in context.variables.items()
                if name in referenced_names or _TARGET_VARIABLE.fullmatch(name)
            }
            bound_arguments["environment"] = hash_variables(self._signer, variables)
        return bound_arguments

    def list_changes(
        self, pending_calls: Sequence[Mapping[str, Json]], bound_arguments: Mapping[str, Json]
    ) -> list[str]:
        """Describe how `bound_arguments` differ from those of the same pending call."""
        current_call = {**self.arguments, **bound_arguments}
        if not bound_arguments or current_call in pending_calls:
            return []
        for earlier_call in pending_calls:
            names = earlier_call.keys() - BOUND_ARGUMENTS
            if {name: earlier_call[name] for name in names} == self.arguments:
                return list_binding_changes(self._hasher, earlier_call, current_call)
        return []


def _shorten_arguments(arguments: dict[str, Json]) -> None:
    """Replace the largest arguments with a digest and a prefix, until the rest fit in an action."""
    encoded_values = {name: encode_canonical(value) for name, value in arguments.items()}
    total_bytes = sum(map(len, encoded_values.values()))
    for name, encoded in sorted(encoded_values.items(), key=lambda item: -len(item[1])):
        if total_bytes > limits.MAX_HOOK_EDIT_BYTES and name not in ("path", "paths"):
            value = arguments[name]
            content = value.encode() if isinstance(value, str) else encoded
            arguments[name] = {
                "not_shown": "it is too large, so only its beginning is shown",
                "size": len(content),
                "sha256": sha256(content).hexdigest(),
                "beginning": content[: limits.MAX_BOUND_TEXT_BYTES].decode(errors="ignore"),
            }
            total_bytes -= len(encoded)
