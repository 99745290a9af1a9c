"""Verifies a WebAuthn registration, and converts its credential to a charter's entry."""

lazy from webauthn import helpers as webauthn_helpers
lazy from webauthn import verify_registration_response
lazy from webauthn.helpers.cose import COSECRV, COSEAlgorithmIdentifier
lazy from webauthn.helpers.decode_credential_public_key import (
    DecodedEC2PublicKey,
    DecodedOKPPublicKey,
    DecodedRSAPublicKey,
)
lazy from webauthn.helpers.exceptions import WebAuthnException

from vera.council import passkeys
from vera.council.passkeys import COSE_ALGORITHMS, EDDSA, ES256, RS256, Passkey
from vera.errors import InputError, Invalid
from vera.text.escaping import quote_untrusted
from vera.wire import keys
from vera.wire.canonical import Json


def get_rp_id(origin: str) -> str:
    """Return the RP ID for a new passkey at `origin`: its host. Raises `InputError`."""
    host = passkeys.get_origin_host(origin)
    if host is None:
        raise InputError(
            f"a passkey cannot have the origin {quote_untrusted(origin)}",
            "use https://HOST or http://localhost:PORT, in lower case, with no path or IP address",
        )
    return host


def verify_registration(credential: Json, challenge: bytes, origin: str) -> Passkey:
    """Verify the JSON form of what `navigator.credentials.create` returns, or raise `Invalid`.

    The authenticator's make is not checked, so this does not show that a device holds the key.
    """
    rp_id = get_rp_id(origin)
    try:
        registration = webauthn_helpers.parse_registration_credential_json(credential)
        client_data = registration.response.client_data_json
        passkeys.check_client_data(client_data, "webauthn.create", challenge, origin)
        result = verify_registration_response(
            credential=registration,
            expected_challenge=challenge,
            expected_rp_id=rp_id,
            expected_origin=origin,
            require_user_verification=True,
            supported_pub_key_algs=list(map(COSEAlgorithmIdentifier, COSE_ALGORITHMS.values())),
        )
        algorithm, public_key = _convert_public_key(result.credential_public_key)
        if result.credential_id != registration.raw_id:
            raise ValueError("its `rawId` is not the id in its authenticator data")
    # The library raises built-in exceptions for JSON and CBOR values of unexpected types.
    except (WebAuthnException, ValueError, TypeError, LookupError, AttributeError) as error:
        message = f"the passkey's registration is invalid: {quote_untrusted(str(error))}"
        raise Invalid("bad_registration", message) from None
    credential_id = keys.encode_base64url(result.credential_id)
    passkey = Passkey(credential_id, algorithm, keys.encode_base64url(public_key), rp_id, origin)
    return passkeys.parse_passkey(passkey.to_json())


def _convert_public_key(cose_key: bytes) -> tuple[str, bytes]:
    key = webauthn_helpers.decode_credential_public_key(cose_key)
    webauthn_helpers.decoded_public_key_to_cryptography(key)  # rejects a point off the curve
    if isinstance(key, DecodedOKPPublicKey):
        return EDDSA, key.x
    if (
        isinstance(key, DecodedEC2PublicKey)
        and key.alg == COSE_ALGORITHMS[ES256]
        and key.crv == COSECRV.P256
    ):
        return ES256, b"\x04" + key.x.rjust(32, b"\0") + key.y.rjust(32, b"\0")
    if (
        isinstance(key, DecodedRSAPublicKey)
        and key.alg == COSE_ALGORITHMS[RS256]
        and int.from_bytes(key.e) == passkeys.RSA_EXPONENT
    ):
        return RS256, key.n.lstrip(b"\0")
    raise ValueError("its key is not P-256, Ed25519, or RSA with the exponent 65537")
