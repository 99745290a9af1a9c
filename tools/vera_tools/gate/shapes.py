"""Checks the structure of a client's parameters and of the items in a server's lists.

A *shape* is a type, a tuple of shapes (any of them), a literal string, a list of one shape (an
array), or a dict of shapes (an object). In a dict, a key that ends in `!` is required, and the key
`*` matches every field.
"""

from vera.text.escaping import quote_untrusted
from vera.wire.canonical import Json
from vera_tools.gate.jsonrpc import INVALID_PARAMS, Message, RpcError, get_object
from vera_tools.gate.revisions import ENVELOPE_KEYS, LOG_LEVELS, RELATED_TASK_KEY

_INPUT = {"inputResponses": dict, "requestState": str}
_PAGE = {"cursor": str}
_TASK = {"taskId!": str}
_FILTER = {"resourceSubscriptions": [str], "taskIds": [str]}
_META = {"progressToken": (str, int), RELATED_TASK_KEY: _TASK}

# Every request that the gate accepts, with every parameter that it forwards.
REQUEST_SHAPES: dict[str, dict[str, Json]] = {
    "initialize": {"protocolVersion!": str, "capabilities": dict, "clientInfo": dict},
    "server/discover": {},
    "ping": {},
    "logging/setLevel": {"level!": LOG_LEVELS},
    "tools/list": _PAGE,
    "tools/call": {"name!": str, "arguments": dict, "task": {"ttl": (int, float)}, **_INPUT},
    "prompts/list": _PAGE,
    "prompts/get": {"name!": str, "arguments": dict, **_INPUT},
    "resources/list": _PAGE,
    "resources/templates/list": _PAGE,
    "resources/read": {"uri!": str, **_INPUT},
    "resources/subscribe": {"uri!": str},
    "resources/unsubscribe": {"uri!": str},
    "subscriptions/listen": {"notifications!": _FILTER},
    "completion/complete": {
        "ref!": ({"type!": "ref/prompt", "name!": str}, {"type!": "ref/resource", "uri!": str}),
        "argument!": dict,
        "context": dict,
    },
    "tasks/list": _PAGE,
    "tasks/get": _TASK,
    "tasks/result": _TASK,
    "tasks/cancel": _TASK,
    "tasks/update": {**_TASK, "inputResponses": dict},
}
_RESERVED_META_KEYS = {key.casefold(): key for key in (*_META, *ENVELOPE_KEYS)}

_ICON = {"src!": str, "mimeType": str, "sizes": [str], "theme": ("light", "dark")}
_ITEM = {"name!": str, "title": str, "description": str, "icons": [_ICON], "_meta": dict}
_ANNOTATIONS = {"audience": [("user", "assistant")], "priority": (int, float), "lastModified": str}
_RESOURCE = {**_ITEM, "mimeType": str, "annotations": _ANNOTATIONS}
_SCHEMA = {"properties": {"*": (dict, bool)}, "required": [str]}
_HINTS = ("readOnlyHint", "destructiveHint", "idempotentHint", "openWorldHint")

# The shape of an item, by the field of the result that holds the list.
ITEM_SHAPES: dict[str, dict[str, Json]] = {
    "tools": {
        **_ITEM,
        "inputSchema!": {"type!": "object", **_SCHEMA},
        "outputSchema": _SCHEMA,
        "annotations": {"title": str, **dict.fromkeys(_HINTS, bool)},
        "execution": {"taskSupport": ("forbidden", "optional", "required")},
    },
    "prompts": {**_ITEM, "arguments": [{"name!": str, "description": str, "required": bool}]},
    "resources": {**_RESOURCE, "uri!": str, "size": (int, float)},
    "resourceTemplates": {**_RESOURCE, "uriTemplate!": str},
    "tasks": _TASK,
}


def find_mismatch(value: Json, shape: Json, path: str = "$") -> str | None:
    """Return the path of the first part of `value` that does not match `shape`, or None."""
    if isinstance(shape, type):
        is_match = isinstance(value, shape) and isinstance(value, bool) == (shape is bool)
    elif isinstance(shape, dict):
        return _find_field_mismatch(value, shape, path) if isinstance(value, dict) else path
    elif isinstance(shape, tuple):
        is_match = any(find_mismatch(value, option) is None for option in shape)
    elif isinstance(shape, list):
        is_match = isinstance(value, list) and not any(
            find_mismatch(item, shape[0]) for item in value
        )
    else:
        is_match = value == shape
    return None if is_match else path


def _find_field_mismatch(value: Message, shape: dict[str, Json], path: str) -> str | None:
    for key, field_shape in shape.items():
        if key == "*":
            if any(find_mismatch(item, field_shape) for item in value.values()):
                return path
            continue
        name = key.removesuffix("!")
        if value.get(name) is None and name == key:
            continue
        if mismatch := find_mismatch(value.get(name), field_shape, f"{path}.{name}"):
            return mismatch
    return None


def remove_null_fields(item: Message, shape: dict[str, Json]) -> None:
    """Remove the optional fields that are null, for which some clients reject the whole list."""
    for key, field_shape in shape.items():
        name = key.removesuffix("!")
        value = item.get(name)
        if value is None:
            item.pop(name, None)
        elif isinstance(field_shape, dict):
            remove_null_fields(value, field_shape)
        elif isinstance(field_shape, list) and isinstance(field_shape[0], dict):
            for element in value:
                remove_null_fields(element, field_shape[0])


def read_params(method: str, params: Json) -> tuple[Message, Message]:
    """Return the parameters that `method` defines, and `_meta`. Raises `RpcError`.

    Other fields are dropped. Go's JSON parser ignores the case of keys, so a server could read
    `Name` where the gate has judged `name`.
    """
    params = {} if params is None else params
    shape = REQUEST_SHAPES[method]
    mismatch = find_mismatch(params, shape, "params")
    if mismatch is None and params.get("_meta") is not None:
        mismatch = find_mismatch(params["_meta"], _META, "params._meta")
    if mismatch:
        raise RpcError(INVALID_PARAMS, f"{mismatch} is missing or invalid")
    known_params = {
        name: value
        for name, value in params.items()
        if value is not None and "!" not in name and (name in shape or f"{name}!" in shape)
    }
    meta = {
        key: value
        for key, value in get_object(params, "_meta").items()
        if _RESERVED_META_KEYS.get(key.casefold(), key) == key
    }
    return known_params, meta


def reject_case_variants(arguments: Json, schema: Message, *, is_root: bool = True) -> None:
    """Raise `RpcError` for a key that a server which ignores case would read as another key."""
    if isinstance(arguments, list):
        if item_schema := get_object(schema, "items"):
            for item in arguments:
                reject_case_variants(item, item_schema, is_root=False)
        return
    if not isinstance(arguments, dict):
        return
    properties = get_object(schema, "properties")
    if undeclared_keys := [key for key in arguments if key not in properties]:
        keys_by_folded_key = {key.casefold(): key for key in properties}
        for key in undeclared_keys:
            if other_key := keys_by_folded_key.get(key.casefold()):
                raise RpcError(
                    INVALID_PARAMS,
                    f"the argument {quote_untrusted(key)} differs from "
                    f"{quote_untrusted(other_key)} only in case",
                )
            # A nested object may be a map, such as an environment, whose keys differ in case.
            if is_root:
                keys_by_folded_key[key.casefold()] = key
    for key, value in arguments.items():
        if isinstance(value, dict | list) and (value_schema := get_object(properties, key)):
            reject_case_variants(value, value_schema, is_root=False)
