"""The exception with which any part of the relay rejects a request."""


class RequestError(Exception):
    """The HTTP layer turns this into `{ok: false, reason, detail}` with the status `status`."""

    def __init__(
        self, status: int, reason: str, detail: str, *, retry_after_seconds: int = 0
    ) -> None:
        super().__init__(detail)
        self.status = status
        self.reason = reason
        self.detail = detail
        self.retry_after_seconds = retry_after_seconds
