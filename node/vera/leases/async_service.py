"""`AsyncLeaseService`, which is `AsyncNode.leases`."""

from collections.abc import Callable, Coroutine
from functools import wraps
from typing import Any, Concatenate

from vera.leases.service import LeaseService


def _make_async[**P, T](
    method: Callable[Concatenate[LeaseService, P], T],
) -> Callable[Concatenate[AsyncLeaseService, P], Coroutine[Any, Any, T]]:
    @wraps(method)
    async def call_on_thread(self: AsyncLeaseService, /, *args: P.args, **kwargs: P.kwargs) -> T:
        result: T = await self.run_on_thread(method, self.blocking, *args, **kwargs)
        return result

    return call_on_thread


class AsyncLeaseService:
    def __init__(
        self, blocking: LeaseService, run_on_thread: Callable[..., Coroutine[Any, Any, Any]]
    ) -> None:
        self.blocking = blocking
        self.run_on_thread = run_on_thread

    acquire = _make_async(LeaseService.acquire)
    renew = _make_async(LeaseService.renew)
    release = _make_async(LeaseService.release)
    list_leases = _make_async(LeaseService.list_leases)
