"""Finds the address by which a client is rate-limited."""

from collections.abc import Container
from contextlib import suppress
from ipaddress import IPv6Address

from aiohttp import web

_IPV6_PREFIX_BYTES = 8
_MAX_ADDRESS_CHARS = 64


def get_client_address(request: web.BaseRequest, trusted_proxies: Container[str]) -> str:
    """Use `X-Forwarded-For` only if the connection comes from one of `trusted_proxies`."""
    address = request.remote or ""
    if address in trusted_proxies:
        address = _find_forwarded_address(request, trusted_proxies) or address
    if ":" in address:
        with suppress(ValueError):
            ipv6_address = IPv6Address(address)
            if ipv6_address.ipv4_mapped:
                return str(ipv6_address.ipv4_mapped)
            # One IPv6 host controls a whole /64 prefix.
            return ipv6_address.packed[:_IPV6_PREFIX_BYTES].hex()
    return address[:_MAX_ADDRESS_CHARS]


def _find_forwarded_address(
    request: web.BaseRequest, trusted_proxies: Container[str]
) -> str | None:
    # A client can forge the start of the header. Each proxy appends to its end.
    header = ",".join(request.headers.getall("X-Forwarded-For", ()))
    for entry in reversed(header.split(",")):
        address = entry.strip()
        if address not in trusted_proxies:
            return address
    return None
