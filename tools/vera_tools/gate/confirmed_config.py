"""The confirmed text of a gate's configuration file, which the node directory keeps.

A server behind the gate may be able to write the file. A running gate therefore applies a change
by itself only if the change is a restriction.
"""

import os
import tomllib
from hashlib import sha256
from pathlib import Path

from vera.policy.proxy_settings import ALLOW
from vera.system import files
from vera.wire.canonical import Json
lazy from vera_tools.gate.config_file import replace_config

_ALLOWLIST_TABLES = ("callers", "resources", "prompts")


class ConfirmedConfig:
    def __init__(self, node_directory: Path, config_path: Path) -> None:
        # A deployment may point a symbolic link at each new version, so links are not resolved.
        self.config_path = Path(os.path.abspath(config_path))
        path_digest = sha256(os.fsencode(self.config_path)).hexdigest()[:32]
        self.copy_path = node_directory / "gate-configs" / f"{path_digest}.toml"
        self._untrusted_marker_path = self.copy_path.with_suffix(".untrusted")

    def read_text(self) -> str | None:
        """Return the confirmed text, or None if no gate of this node has loaded the file."""
        try:
            return self.copy_path.read_bytes().decode()
        except FileNotFoundError:
            return None

    def write_text(self, text: str) -> None:
        confirmed_text = self.read_text()
        if confirmed_text is None:
            files.make_directory(self.copy_path.parent)
            files.replace_file(self.copy_path, text.encode())
        elif confirmed_text != text:
            replace_config(self.copy_path, text)
        self._untrusted_marker_path.unlink(missing_ok=True)

    def mark_file_untrusted(self) -> None:
        """Record that a tool may have written the file, so that a restart does not load it."""
        self._untrusted_marker_path.touch()

    def is_file_untrusted(self) -> bool:
        return self._untrusted_marker_path.exists()


def is_restriction(old_toml: str, new_toml: str) -> bool:
    """Return whether `new_toml` certainly permits no more than `old_toml`. Both must be valid."""
    old, new = tomllib.loads(old_toml), tomllib.loads(new_toml)
    for table in _ALLOWLIST_TABLES:
        old_entries = old.pop(table, {})
        if any(old_entries.get(name) != value for name, value in new.pop(table, {}).items()):
            return False
    # An entry of `[tools]` can be stricter than the rule of `[policy]` that applies without it.
    if "policy" not in old:
        old_tools = old.pop("tools", {})
        for name, entry in new.pop("tools", {}).items():
            if not _is_tool_restricted(old_tools.get(name), entry, old.get("pins", {}).get(name)):
                return False
    return old == new


def _is_tool_restricted(old_entry: Json, new_entry: Json, pin: Json) -> bool:
    if old_entry == ALLOW and new_entry != ALLOW:
        # While the tool differs from its pin, it already needs the pin's rule.
        return pin is None or bool(pin["rule"] == new_entry["rule"])
    return bool(old_entry == new_entry)
