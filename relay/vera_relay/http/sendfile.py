"""Sends a file as a response's body with sendfile(2), which uvloop does not offer.

For 100 MiB it takes about a fifth of the CPU time of reading and writing in chunks.
"""

import asyncio
import os
import sys
from pathlib import Path

from aiohttp import web

from vera import limits


async def can_send_file(request: web.BaseRequest) -> bool:
    """Return whether the socket can be written directly: the headers must have left its buffer."""
    await asyncio.sleep(0)
    transport = request.transport
    return (
        sys.platform != "win32" and transport is not None and not transport.get_write_buffer_size()
    )


async def send_file(request: web.BaseRequest, path: Path, size: int) -> int:
    """Send up to `size` bytes of `path`, and return their number. Raises `OSError`."""
    loop = asyncio.get_running_loop()
    is_writable = asyncio.Event()
    sent_bytes = 0
    with open(path, "rb", buffering=0) as file:
        # The event loop lets only the transport wait on the original descriptor.
        descriptor = os.dup(request.get_extra_info("socket").fileno())
        try:
            loop.add_writer(descriptor, is_writable.set)
            while sent_bytes < size:
                async with asyncio.timeout(limits.MAX_UPLOAD_SECONDS):
                    await is_writable.wait()
                is_writable.clear()
                max_bytes = min(size - sent_bytes, limits.MIB)
                try:
                    byte_count = os.sendfile(descriptor, file.fileno(), sent_bytes, max_bytes)
                except BlockingIOError:
                    continue
                if byte_count == 0:
                    break
                sent_bytes += byte_count
        finally:
            loop.remove_writer(descriptor)
            os.close(descriptor)
    return sent_bytes
