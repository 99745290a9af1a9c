"""The options that a page passes to `navigator.credentials`, with bytes in base64url."""

import json
import secrets
from collections.abc import Iterable, Sequence

from vera import Refused, limits
from vera.council.passkey_registration import get_rp_id
from vera.council.passkeys import COSE_ALGORITHMS, Passkey
from vera.text.escaping import quote_untrusted
from vera.wire.canonical import Json
from vera.wire.keys import encode_base64url
from vera_tools.console.responses import Form, JsonResult

_USER_HANDLE_BYTES = 16


def build_request_options(challenge: bytes, rp_id: str, passkeys: Iterable[Passkey] = ()) -> Json:
    """Without `passkeys`, the authenticator offers every passkey that it has for `rp_id`."""
    return {
        "challenge": encode_base64url(challenge),
        "rpId": rp_id,
        "allowCredentials": _list_descriptors(passkeys),
        "userVerification": "required",
        "timeout": limits.MAX_SIGN_IN_CHALLENGE_MS,
    }


def request_assertion(
    form: Form, statement: Json, challenge: bytes, seat_passkeys: Sequence[Passkey]
) -> JsonResult:
    """Ask the page to sign `statement` with one of `seat_passkeys` that works at its origin."""
    origin = form.get_required("origin")
    passkeys = [passkey for passkey in seat_passkeys if passkey.origin == origin]
    if not passkeys:
        origins = " or ".join(sorted({passkey.origin for passkey in seat_passkeys}))
        raise Refused(
            f"your seat has no passkey for {quote_untrusted(origin)}",
            f"use the console at {origins}" if origins else None,
            kind="passkey_required",
        )
    options = build_request_options(challenge, passkeys[0].rp_id, passkeys)
    return JsonResult({"options": options, "fields": {"statement": json.dumps(statement)}})


def build_creation_options(
    challenge: bytes, origin: str, account_name: str, seat_passkeys: Iterable[Passkey]
) -> Json:
    # An authenticator overwrites the passkey that has the same user handle, so each is random.
    user_handle = encode_base64url(secrets.token_bytes(_USER_HANDLE_BYTES))
    return {
        "challenge": encode_base64url(challenge),
        "rp": {"id": get_rp_id(origin), "name": "vera"},
        "user": {"id": user_handle, "name": account_name, "displayName": account_name},
        "pubKeyCredParams": [
            {"type": "public-key", "alg": alg} for alg in COSE_ALGORITHMS.values()
        ],
        # A discoverable credential can sign in without the server revealing any credential id.
        "authenticatorSelection": {"residentKey": "required", "userVerification": "required"},
        # A second passkey in the same authenticator would be lost together with the first.
        "excludeCredentials": _list_descriptors(
            passkey for passkey in seat_passkeys if passkey.origin == origin
        ),
        "attestation": "none",
        "timeout": limits.MAX_SIGN_IN_CHALLENGE_MS,
    }


def _list_descriptors(passkeys: Iterable[Passkey]) -> list[Json]:
    return [{"type": "public-key", "id": passkey.id} for passkey in passkeys]
