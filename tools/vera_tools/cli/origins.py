"""Parses the value of --origin."""

from vera.council.passkey_registration import get_rp_id
from vera.errors import InputError
from vera.wire.url import normalize_relay_url


def parse_origin(text: str) -> str:
    """Return the origin as a browser spells it. Raises `InputError` if no passkey can have it."""
    try:
        origin = normalize_relay_url(text)
    except InputError:
        origin = text
    get_rp_id(origin)
    return origin
