"""The context variable through which another thread ends a blocking wait."""

import threading
from contextvars import ContextVar

# When another thread sets this event, every blocking wait in the current context returns.
cancellation_event: ContextVar[threading.Event | None] = ContextVar("cancelled", default=None)
