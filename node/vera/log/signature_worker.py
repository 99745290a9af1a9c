"""A child process that verifies signatures, and the format of its requests and responses.

libsodium releases the GIL, but a thread must reacquire it after each signature, and waits while
another thread parses. Sustained load therefore needs processes.
"""

import marshal
import os
import signal
import sys
from collections.abc import Sequence

from vera.wire import keys
lazy from vera.wire.envelope import Envelope

WORKER_COUNT = min(8, os.process_cpu_count() or 1)
# For fewer envelopes, the dispatch overhead exceeds the gain from parallelism.
_MIN_POOLED_ENVELOPES = 4
# Starting a child process takes about as long as verifying this many signatures.
SIGNATURES_BEFORE_PROCESS = 1_000

# -P keeps the working directory out of the child's import path.
COMMAND = (sys.executable, "-P", "-c", f"from {__name__} import run_worker; run_worker()")
READY_LINE = b"vera signatures\n"
_LENGTH_PREFIX_BYTES = 4


def should_use_pool(envelopes: Sequence[Envelope]) -> bool:
    return WORKER_COUNT > 1 and len(envelopes) >= _MIN_POOLED_ENVELOPES


def verify_in_thread(envelopes: Sequence[Envelope]) -> set[Envelope]:
    """Return the members of `envelopes` whose signature is invalid, without a child process."""
    return {envelope for envelope in envelopes if not envelope.has_valid_signature()}


def encode_request(envelopes: Sequence[Envelope]) -> bytes:
    checks = [
        (envelope.sender, envelope.signed_bytes, envelope.signature) for envelope in envelopes
    ]
    request = marshal.dumps(checks)
    return len(request).to_bytes(_LENGTH_PREFIX_BYTES) + request


def decode_response(envelopes: Sequence[Envelope], response: bytes) -> set[Envelope]:
    """Return the invalid `envelopes`. `response` has one byte for each, which is 1 if valid."""
    if len(response) != len(envelopes):
        raise EOFError(f"the worker returned {len(response)} of {len(envelopes)} results")
    return {envelope for envelope, result in zip(envelopes, response, strict=True) if result != 1}


def run_worker() -> None:
    """Print `READY_LINE`, and then answer each request on stdin."""
    # Ctrl+C reaches the whole process group. This worker exits when its parent closes the pipe.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    stdin = sys.stdin.buffer
    stdout = sys.stdout.buffer
    response = READY_LINE
    while True:
        try:
            stdout.write(response)
            stdout.flush()
        except ConnectionError:
            # The parent was killed. A normal exit would flush again and print an error.
            os._exit(0)
        request_length = int.from_bytes(stdin.read(_LENGTH_PREFIX_BYTES))
        request = stdin.read(request_length)
        if not request or len(request) < request_length:
            return
        response = bytes(keys.is_signed(*arguments) for arguments in marshal.loads(request))
