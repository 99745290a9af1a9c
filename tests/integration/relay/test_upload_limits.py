"""Rate and memory limits on uploads, without a relay process."""

import asyncio
from types import SimpleNamespace

import pytest

from vera import limits
from vera_relay.errors import RequestError
from vera_relay.http.request_body import UploadLimiter, UploadReservation
from vera_relay.rate_limit import RateLimiter


def build_request(address="192.0.2.1", body=b""):
    content = SimpleNamespace(is_eof=lambda: True, read_nowait=lambda: body)
    return SimpleNamespace(remote=address, content=content)


def read_body(limiter, byte_count):
    with UploadReservation(limiter) as reservation:
        request = build_request(body=bytes(byte_count))
        return asyncio.run(reservation.read_body(request, limits.MAX_ARCHIVE_REQUEST_BYTES))


def test_overdrawn_bucket_refills_over_time():
    limiter = RateLimiter(tokens_per_second=1)
    limiter.charge_tokens("client", limits.MAX_BURST_SECONDS + 5, now=0)
    assert limiter.get_wait_seconds("client", now=0) == 5
    assert limiter.get_wait_seconds("client", now=5) == 0


def test_oldest_bucket_is_evicted_at_limit(monkeypatch):
    monkeypatch.setattr(limits, "MAX_RATE_BUCKETS", 1)
    limiter = RateLimiter(tokens_per_second=1)
    limiter.charge_tokens("first", 1000, now=0)
    limiter.charge_tokens("second", 1000, now=0)
    assert limiter.get_wait_seconds("first", now=0) == 0
    assert limiter.get_wait_seconds("second", now=0) > 0


@pytest.mark.parametrize(
    ("address", "same_client", "other_client"),
    [
        ("2001:db8::1", "2001:db8::2", "2001:db8:0:1::1"),
        ("::ffff:192.0.2.1", "192.0.2.1", "::ffff:192.0.2.2"),
    ],
)
def test_ipv6_addresses_of_one_client_share_rate(address, same_client, other_client):
    limiter = UploadLimiter(RateLimiter(tokens_per_second=1))
    limiter.charge_address(build_request(address), 1000)
    limiter.check_address_rate(build_request(other_client))
    with pytest.raises(RequestError, match="rate limit"):
        limiter.check_address_rate(build_request(same_client))


def test_only_large_uploads_are_rejected_at_memory_limit():
    limiter = UploadLimiter(RateLimiter(tokens_per_second=0))
    limiter.bytes_in_use = limits.MAX_CONCURRENT_UPLOAD_BYTES
    assert len(read_body(limiter, limits.MAX_LIVE_REQUEST_BYTES)) == limits.MAX_LIVE_REQUEST_BYTES
    with pytest.raises(RequestError, match="concurrent uploads"):
        read_body(limiter, limits.MAX_LIVE_REQUEST_BYTES + 1)
    assert limiter.bytes_in_use == limits.MAX_CONCURRENT_UPLOAD_BYTES
