"""The configuration in force: the file as last loaded, with the changed tools guarded."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from math import inf

from vera import InputError, VeraError
from vera.gate.service import Gate
from vera.policy.config import GateConfig, read_proxy_config
from vera.policy.proxy_settings import ALL_NAMES, ProxySettings
from vera.system import files
from vera.text.escaping import quote_untrusted
from vera_tools.gate import metrics
from vera_tools.gate.catalog import ToolCatalog
from vera_tools.gate.confirmed_config import ConfirmedConfig, is_restriction

# For this long after an allowed call, a change of the file may be that call's effect.
_CALL_EFFECT_SECONDS = 5

logger = logging.getLogger("vera.gate")


class LiveConfig:
    def __init__(self, gate: Gate, config_toml: str, confirmed: ConfirmedConfig | None) -> None:
        """`config_toml` is the text of `gate.config`. Without `confirmed`, nothing is reloaded."""
        self.loaded = gate.config
        self.settings = _build_settings(self.loaded)
        self.catalogs: set[ToolCatalog] = set()
        self.changed_tools: frozenset[str] = frozenset()
        self.on_tools_changed: Callable[[], None] = lambda: None
        self._gate = gate
        self._confirmed = confirmed
        self._loaded_toml = config_toml
        self._is_change_pending = False
        self._running_call_count = 0
        self._last_call_ended_at = -inf
        self._loaded_fingerprint = self._seen_fingerprint = ""
        self.reload_file()  # The file may differ from `config_toml`, and lack some callers.

    @contextmanager
    def track_allowed_call(self) -> Iterator[None]:
        self._running_call_count += 1
        try:
            yield
        finally:
            self._running_call_count -= 1
            self._last_call_ended_at = time.monotonic()

    def compare_pins(self) -> None:
        """Require approval for each pinned tool whose definition differs on any connection."""
        changed_tools = self._find_changed_tools()
        if changed_tools != self.changed_tools:
            self._apply_config(changed_tools)
            self.on_tools_changed()

    def is_reload_due(self) -> bool:
        """Return whether the file has changed, and is as it was at the previous call.

        The second condition skips a file that an editor has written only in part.
        """
        previous_fingerprint = self._seen_fingerprint
        self._seen_fingerprint = self._read_fingerprint()
        return self._loaded_fingerprint != self._seen_fingerprint == previous_fingerprint

    def reload_file(self, *, is_confirmed: bool = False) -> bool:
        """Apply the file and return True, or return False if it is unchanged or is not applied.

        Without `is_confirmed`, only the confirmed text or a restriction is applied.
        """
        if self._confirmed is None:
            return False
        path = self._confirmed.config_path
        self._loaded_fingerprint = self._read_fingerprint()
        try:
            with path.open("rb") as file:
                config_toml = files.decode_text(files.read_user_file(file, str(path)))
            if config_toml == self._loaded_toml and not (is_confirmed or self._is_change_pending):
                return False
            is_confirmed = is_confirmed or config_toml == self._confirmed.read_text()
            if not is_confirmed and self._has_recent_call():
                self._confirmed.mark_file_untrusted()
            config = read_proxy_config(config_toml, str(path))
            if config.council != self.loaded.council:
                raise InputError("`council` can change only with a restart")
            if not is_confirmed and not is_restriction(self._loaded_toml, config_toml):
                self._defer_change(config)
                return False
            self._confirmed.write_text(config_toml)
        except (VeraError, OSError) as error:
            logger.error("the previous configuration stays in force: %s", error)
            metrics.RELOADS.labels("failed").inc()
            return False
        self.loaded = config
        self.settings = _build_settings(config)
        self._loaded_toml = config_toml
        self._is_change_pending = False
        self._apply_config(self._find_changed_tools())
        logger.info("reloaded %s", path)
        metrics.RELOADS.labels("succeeded").inc()
        return True

    def _has_recent_call(self) -> bool:
        idle_seconds = time.monotonic() - self._last_call_ended_at
        return self._running_call_count > 0 or idle_seconds < _CALL_EFFECT_SECONDS

    def _defer_change(self, config: GateConfig) -> None:
        """Remove the callers that `config` lacks, and apply nothing else of it."""
        callers = {key: name for key, name in self.loaded.callers.items() if key in config.callers}
        self.loaded = replace(self.loaded, callers=callers)
        self._is_change_pending = True
        logger.warning(
            "the changed configuration may permit more, and is not in force; "
            "review it with `vera gate confirm`, or send SIGHUP to process %d",
            os.getpid(),
        )
        metrics.RELOADS.labels("unconfirmed").inc()

    def _read_fingerprint(self) -> str:
        if self._confirmed is None:
            return ""
        paths = (self._confirmed.config_path, self._confirmed.copy_path)
        try:
            return " ".join(map(files.compute_fingerprint, paths))
        except OSError:
            return ""

    def _find_changed_tools(self) -> frozenset[str]:
        return frozenset(
            name
            for catalog in self.catalogs
            for name, pin in self.settings.pins.items()
            if name in catalog.tools and catalog.get_digest(name) != pin.digest
        )

    def _apply_config(self, changed_tools: frozenset[str]) -> None:
        for name in sorted(changed_tools - self.changed_tools):
            logger.warning(
                "the definition of %s differs from its pin; review it with `vera gate confirm`",
                quote_untrusted(name),
            )
        self.changed_tools = changed_tools
        metrics.CHANGED_TOOLS.set(len(changed_tools))
        self._gate.policy.config = self.loaded.guard_changed_tools(changed_tools)


def _build_settings(config: GateConfig) -> ProxySettings:
    if config.policy.is_observing:
        return replace(config.proxy, resources=ALL_NAMES, prompts=ALL_NAMES)
    return config.proxy
