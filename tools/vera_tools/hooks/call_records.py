"""`hook-calls/`: the state of calls and sessions that must outlive the hook's daemon."""

import json
import os
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from vera import limits
from vera.system import files
from vera.system.clock import get_time_ms
from vera_tools.hooks.adapters import HookCall
from vera_tools.hooks.events import ToolEvent


class CallRecords:
    def __init__(self, node_directory: Path) -> None:
        self._directory = node_directory / "hook-calls"

    def save_receipt(self, event: ToolEvent, call: HookCall, receipt: str) -> None:
        self._write_record(self._get_started_path(event, call), receipt)

    def pop_receipt(self, event: ToolEvent, call: HookCall) -> str | None:
        """Remove and return the id of the `started` receipt of this call, if it has one."""
        if not any(name.startswith("started-") for name in self._list_names()):
            return None
        path = self._get_started_path(event, call)
        try:
            receipt = path.read_text()
            path.unlink()
        except FileNotFoundError:
            return None
        return receipt

    def add_pending(self, session_id: str, proposal: str) -> None:
        self._write_record(self._directory / f"{_get_pending_prefix(session_id)}{proposal}", "")

    def list_pending(self, session_id: str) -> list[str]:
        """Return the proposals that were reported to the session as pending."""
        prefix = _get_pending_prefix(session_id)
        return [name.removeprefix(prefix) for name in self._list_names() if name.startswith(prefix)]

    def remove_pending(self, proposal: str) -> None:
        for path in self._directory.glob(f"pending-*-{proposal}"):
            path.unlink(missing_ok=True)

    def read_reported_ids(self, session_id: str) -> set[str]:
        """Return the messages and proposals that were reported to the session."""
        try:
            return set(self._get_reported_path(session_id).read_text().split())
        except FileNotFoundError:
            return set()

    def save_reported_ids(self, session_id: str, ids: set[str]) -> None:
        if ids != self.read_reported_ids(session_id):
            self._write_record(self._get_reported_path(session_id), "\n".join(ids))

    def _get_reported_path(self, session_id: str) -> Path:
        return self._directory / f"reported-{_hash_session_id(session_id)}"

    def _get_started_path(self, event: ToolEvent, call: HookCall) -> Path:
        return self._directory / f"started-{compute_call_digest(event, call)}"

    def _list_names(self) -> list[str]:
        try:
            return os.listdir(self._directory)
        except FileNotFoundError:
            return []

    def _write_record(self, path: Path, content: str) -> None:
        self._directory.mkdir(0o700, exist_ok=True)
        oldest_time = (get_time_ms() - limits.MAX_HOOK_RECORD_AGE_MS) / 1000
        for old_path in self._directory.iterdir():
            with suppress(FileNotFoundError):
                if old_path.stat().st_mtime < oldest_time:
                    old_path.unlink()
        files.replace_file(path, content.encode())


def compute_call_digest(event: ToolEvent, call: HookCall) -> str:
    """Return what identifies a call in both its pre-tool and its post-tool event."""
    # Gemini CLI and Copilot give a call no id.
    identity = [event.session_id, event.call_id or [call.tool, call.arguments]]
    return sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()


def _get_pending_prefix(session_id: str) -> str:
    return f"pending-{_hash_session_id(session_id)}-"


def _hash_session_id(session_id: str) -> str:
    return sha256(json.dumps(session_id).encode()).hexdigest()[:32]
