"""The sessions of HTTP clients, and the queues from which their event streams are written."""

import asyncio
import secrets
import time
from collections import deque
from hashlib import sha256

from vera import limits
from vera_tools.gate.jsonrpc import Message
from vera_tools.gate.mcp_proxy import McpProxy
from vera_tools.gate.session import Session


class MessageQueue:
    """Holds messages for one stream. If the client does not read, the oldest are dropped."""

    def __init__(self) -> None:
        self.messages: deque[Message] = deque(maxlen=limits.MAX_GATE_QUEUED_MESSAGES)
        self.changed = asyncio.Event()

    def add_message(self, message: Message) -> None:
        self.messages.append(message)
        self.changed.set()


class HttpSession(Session):
    def __init__(self, caller: str, session_id: str | None) -> None:
        """Without `session_id`, it serves all requests of `caller` that name no session."""
        self.queue = MessageQueue()
        super().__init__(caller, self.queue.add_message if session_id else None)
        self.session_id = session_id
        self.used_at = time.monotonic()
        self.stream_end: asyncio.Future[None] | None = None  # Ends the open GET request.

    @property
    def is_idle(self) -> bool:
        return not self.exchanges and self.stream_end is None

    def end_stream(self) -> None:
        if self.stream_end and not self.stream_end.done():
            self.stream_end.set_result(None)


class SessionTable:
    def __init__(self, proxy: McpProxy) -> None:
        self._proxy = proxy
        self._sessions: dict[str, dict[str | None, HttpSession]] = {}  # By caller, and then by id.
        self._deleted_ids: deque[str | None] = deque(maxlen=limits.MAX_GATE_QUEUED_MESSAGES)

    def list_sessions(self) -> list[HttpSession]:
        return [session for sessions in self._sessions.values() for session in sessions.values()]

    def create_session(self, caller: str) -> HttpSession:
        return self._add_session(caller, _build_session_id(caller, secrets.token_hex(16)))

    def find_session(self, caller: str, session_id: str | None) -> HttpSession | None:
        """Return the session, or None if it was deleted or belongs to another caller.

        Most clients do not initialize again by themselves. A session that this process does not
        know is therefore opened anew, so that a restart of the gate does not disconnect them.
        """
        session = self._sessions.get(caller, {}).get(session_id)
        if session:
            session.used_at = time.monotonic()
            return session
        if session_id is not None:
            nonce = session_id[:32]
            if session_id in self._deleted_ids or session_id != _build_session_id(caller, nonce):
                return None
        session = self._add_session(caller, session_id)
        session.mark_initialized()
        return session

    def delete_session(self, session: HttpSession) -> None:
        self._deleted_ids.append(session.session_id)
        self.close_session(session)

    def close_session(self, session: HttpSession) -> None:
        self._sessions[session.caller].pop(session.session_id, None)
        session.end_stream()
        self._proxy.close_session(session)

    def close_expired_sessions(self) -> None:
        oldest_time = time.monotonic() - limits.MAX_GATE_SESSION_IDLE_SECONDS
        for session in self.list_sessions():
            if session.is_idle and session.used_at < oldest_time:
                self.close_session(session)

    def _add_session(self, caller: str, session_id: str | None) -> HttpSession:
        sessions = self._sessions.setdefault(caller, {})
        if len(sessions) >= limits.MAX_GATE_SESSIONS:
            self.close_session(min(sessions.values(), key=_rank_for_eviction))
        session = sessions[session_id] = HttpSession(caller, session_id)
        return session


def _rank_for_eviction(session: HttpSession) -> tuple[bool, bool, float]:
    return bool(session.exchanges), not session.is_idle, session.used_at


def _build_session_id(caller: str, nonce: str) -> str:
    """The id only separates the sessions of callers. The bearer token authenticates."""
    return nonce + sha256(f"{caller}.{nonce}".encode(errors="replace")).hexdigest()[:16]
