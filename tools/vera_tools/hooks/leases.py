"""Denies a call that changes a path on which another key has a lease."""

import threading
from collections.abc import Callable

from vera import Node
from vera.leases.paths import list_changed_patterns
from vera.leases.resources import covers_pattern
from vera.policy.operation import format_excerpt
from vera.policy.unknown import is_known
from vera_tools.hooks.configuration import DecidedCall
lazy from vera.leases.watcher import LeaseWatcher


class LeaseCheck:
    def __init__(self, open_node: Callable[[], Node]) -> None:
        self._open_node = open_node
        self._watcher: LeaseWatcher | None = None
        self._lock = threading.Lock()

    def close(self) -> None:
        if self._watcher:
            self._watcher.close()

    def explain_conflict(self, decided: DecidedCall) -> str | None:
        """Return why the call must not run, or None. No request to a relay is made here."""
        policy = decided.config.policy
        changes = [
            change
            for call in decided.policy_calls
            for change in list_changed_patterns(call, policy.is_shell_tool(call.tool))
        ]
        if not changes or policy.is_observing:
            return None
        node = self._open_node()
        with self._lock:
            self._watcher = self._watcher or node.leases.create_watcher()
        self._watcher.wait_for_sync()
        for lease in node.leases.list_known_leases():
            if lease.holder == node.key:
                continue
            for path, pattern in changes:
                if covers_pattern(lease.resource, pattern):
                    holder = node.leases.describe_holder(lease)
                    if not is_known(path):
                        return f"this call can change a path that is leased to {holder}"
                    return f"`{format_excerpt(path)}` is leased to {holder}"
        return None
