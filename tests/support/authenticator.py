"""A software WebAuthn authenticator and client, whose every output field a test can override."""

import json
import os
from functools import cache
from hashlib import sha256
from urllib.parse import urlsplit

import cbor2
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, padding, rsa
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from vera.council.passkeys import Passkey
from vera.wire.keys import encode_base64url

ORIGIN = "https://approve.example.com"
ALGORITHMS = ("ES256", "EdDSA", "RS256")
USER_PRESENT = 0x01
USER_VERIFIED = 0x04
_HAS_CREDENTIAL = 0x40
OMITTED = object()  # as a value in `client_fields`, removes that field

# Keyword arguments for `sign_challenge` and `register_credential` that must be rejected.
FAULTS = {
    "other_origin": {"client_fields": {"origin": "https://other.example.com"}},
    "subdomain_origin": {"client_fields": {"origin": "https://x.approve.example.com"}},
    "other_port": {"client_fields": {"origin": f"{ORIGIN}:8443"}},
    "other_challenge": {"client_fields": {"challenge": encode_base64url(bytes(32))}},
    "no_type": {"client_fields": {"type": OMITTED}},
    "cross_origin": {"client_fields": {"crossOrigin": True}},
    "cross_origin_zero": {"client_fields": {"crossOrigin": 0}},
    "top_origin": {"client_fields": {"topOrigin": "https://other.example.com"}},
    "repeated_key": {"edit_client_data": lambda data: b'{"origin":"x",' + data[1:]},
    "byte_order_mark": {"edit_client_data": lambda data: b"\xef\xbb\xbf" + data},
    "not_json": {"edit_client_data": lambda data: b'{"x":NaN,' + data[1:]},
    "other_rp_id": {"rp_id": "example.com"},
    "no_user_presence": {"flags": USER_VERIFIED},
    "no_user_verification": {"flags": USER_PRESENT},
    "truncated_authenticator_data": {"edit_authenticator_data": lambda data: data[:36]},
    "other_credential": {"credential_id": b"other credential"},
}
# Those that apply only to `sign_challenge`.
ASSERTION_FAULTS = FAULTS | {
    "type_create": {"client_fields": {"type": "webauthn.create"}},
    "changed_signature": {"edit_signature": lambda data: data[:-1] + bytes([data[-1] ^ 1])},
    "padded_signature": {"edit_signature": lambda data: data + b"\0"},
}


@cache
def _generate_rsa_key(index):
    return rsa.generate_private_key(65537, 2048)


class SoftwareAuthenticator:
    """One credential. RS256 authenticators with the same `rsa_key_index` share a private key."""

    def __init__(self, algorithm="ES256", origin=ORIGIN, rsa_key_index=0):
        self.origin = origin
        self.rp_id = urlsplit(origin).hostname
        self.algorithm = algorithm
        self.credential_id = os.urandom(20)
        if algorithm == "ES256":
            self._key = ec.generate_private_key(ec.SECP256R1())
            point = self._key.public_key().public_bytes(
                Encoding.X962, PublicFormat.UncompressedPoint
            )
            public_key = point
            self.cose_key = {1: 2, 3: -7, -1: 1, -2: point[1:33], -3: point[33:]}
        elif algorithm == "EdDSA":
            self._key = ed25519.Ed25519PrivateKey.generate()
            public_key = self._key.public_key().public_bytes_raw()
            self.cose_key = {1: 1, 3: -8, -1: 6, -2: public_key}
        else:
            self._key = _generate_rsa_key(rsa_key_index)
            public_key = self._key.public_key().public_numbers().n.to_bytes(256)
            self.cose_key = {1: 3, 3: -257, -1: public_key, -2: (65537).to_bytes(3)}
        self.id = encode_base64url(self.credential_id)
        self.passkey = Passkey(self.id, algorithm, encode_base64url(public_key), self.rp_id, origin)

    def sign_challenge(self, challenge, *, credential_id=None, edit_signature=bytes, **overrides):
        """Return the JSON form of the result of `navigator.credentials.get`."""
        client_data, authenticator_data = self._build_data("webauthn.get", challenge, **overrides)
        signature = self._sign_message(authenticator_data + sha256(client_data).digest())
        return self._build_credential(
            credential_id,
            clientDataJSON=client_data,
            authenticatorData=authenticator_data,
            signature=edit_signature(signature),
        )

    def register_credential(self, challenge, *, credential_id=None, **overrides):
        """Return the JSON form of the result of `navigator.credentials.create`."""
        id_length = len(self.credential_id).to_bytes(2)
        credential_data = bytes(16) + id_length + self.credential_id + cbor2.dumps(self.cose_key)
        client_data, authenticator_data = self._build_data(
            "webauthn.create", challenge, credential_data, **overrides
        )
        attestation = cbor2.dumps({"fmt": "none", "attStmt": {}, "authData": authenticator_data})
        return self._build_credential(
            credential_id, clientDataJSON=client_data, attestationObject=attestation
        )

    def _build_data(
        self,
        request_type,
        challenge,
        credential_data=b"",
        *,
        client_fields=None,
        rp_id=None,
        flags=USER_PRESENT | USER_VERIFIED,
        edit_client_data=bytes,
        edit_authenticator_data=bytes,
    ):
        fields = {
            "type": request_type,
            "challenge": encode_base64url(challenge),
            "origin": self.origin,
            "crossOrigin": False,
        } | (client_fields or {})
        fields = {name: value for name, value in fields.items() if value is not OMITTED}
        client_data = json.dumps(fields, separators=(",", ":")).encode()
        if credential_data:
            flags |= _HAS_CREDENTIAL
        rp_id_hash = sha256((rp_id or self.rp_id).encode()).digest()
        authenticator_data = rp_id_hash + bytes([flags]) + bytes(4) + credential_data
        return edit_client_data(client_data), edit_authenticator_data(authenticator_data)

    def _build_credential(self, credential_id, **response):
        encoded_id = encode_base64url(credential_id or self.credential_id)
        return {
            "id": encoded_id,
            "rawId": encoded_id,
            "type": "public-key",
            "response": {name: encode_base64url(value) for name, value in response.items()},
        }

    def _sign_message(self, message):
        if self.algorithm == "ES256":
            return self._key.sign(message, ec.ECDSA(hashes.SHA256()))
        if self.algorithm == "EdDSA":
            return self._key.sign(message)
        return self._key.sign(message, padding.PKCS1v15(), hashes.SHA256())
