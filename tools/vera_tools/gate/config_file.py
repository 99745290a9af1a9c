"""Writes a gate's configuration file, and the pins in it."""

import os
import stat
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

import tomlkit
from tomlkit.items import InlineTable

from vera.policy.proxy_settings import ALLOW, ToolPin
from vera.system import files

_INITIAL_WAIT_SECONDS = 30


def format_config(
    council_id: str,
    rule: str,
    tool_names: Collection[str],
    allowed_names: Collection[str],
    read_only_pins: Mapping[str, ToolPin],
) -> str:
    """Return a configuration that guards each tool outside `allowed_names` with `rule`."""
    tools = tomlkit.table()
    tools.comment('"allow" lets a tool pass without a vote; one that is not listed is denied')
    for name in tool_names:
        entry = tomlkit.item(ALLOW) if name in allowed_names else _build_inline_table(rule=rule)
        tools[name] = entry
        if name in read_only_pins and name not in allowed_names:
            entry.comment('the server marks it read-only: consider "allow"')
    document = tomlkit.document()
    document.update(council=council_id, wait_seconds=_INITIAL_WAIT_SECONDS, tools=tools)
    return update_pins(document.as_string(), read_only_pins)


def update_pins(config_toml: str, pins: Mapping[str, ToolPin]) -> str:
    """Return `config_toml` with `pins` added or replaced. Its comments and layout are kept."""
    document = tomlkit.parse(config_toml)
    if pins and "pins" not in document:
        table = tomlkit.table()
        table.comment("an allowed tool whose definition differs from its pin needs approval")
        document["pins"] = table
    for name, pin in pins.items():
        pin_table = document["pins"]
        if name in pin_table:
            pin_table[name].update(sha256=pin.digest, rule=pin.council_rule)
        else:
            pin_table[name] = _build_inline_table(sha256=pin.digest, rule=pin.council_rule)
    return document.as_string()


def replace_config(path: Path, config_toml: str) -> None:
    """Replace the file atomically, so that a gate that runs as another user can still read it."""
    path = path.resolve()
    status = path.stat()
    files.replace_file(path, config_toml.encode())
    with suppress(PermissionError, AttributeError):  # Windows has no owners.
        os.chown(path, status.st_uid, status.st_gid)
    path.chmod(stat.S_IMODE(status.st_mode))


def _build_inline_table(**fields: str) -> InlineTable:
    """Return `{ name = "value" }`. A new tomlkit table would lack the inner spaces."""
    pairs = ", ".join(
        f"{name} = {tomlkit.string(text).as_string()}" for name, text in fields.items()
    )
    table = tomlkit.value(f"{{ {pairs} }}")
    assert isinstance(table, InlineTable)
    return table
