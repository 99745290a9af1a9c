"""Signatures over JSON documents and over line-based statements."""

from vera.wire import keys
from vera.wire.canonical import Json, encode_canonical, encode_javascript_order


def sign_document(signer: keys.Signer, fields: dict[str, Json]) -> dict[str, Json]:
    """Return a copy of `fields` with a signature over their canonical encoding in `sig`."""
    return fields | {"sig": sign_statement(signer, encode_canonical(fields))}


def is_signed_document(key: str, document: dict[str, Json]) -> bool:
    """Return whether `sig` is a signature by `key` over the other fields, in either key order."""
    signature = keys.decode_signature(document.get("sig"))
    signed_fields = {name: value for name, value in document.items() if name != "sig"}
    if keys.is_signed(key, encode_canonical(signed_fields), signature):
        return True
    return keys.is_signed(key, encode_javascript_order(signed_fields), signature)


def encode_statement(purpose: str, *lines: object) -> bytes:
    """Join `purpose` and `lines` with LF. `purpose` provides domain separation for signatures."""
    return "\n".join(map(str, (purpose, *lines))).encode(errors="replace")


def sign_statement(signer: keys.Signer, statement: bytes) -> str:
    """Return the signature over `statement` in base64url."""
    return keys.encode_base64url(signer.sign(statement))


def is_signed_statement(key: object, statement: bytes, signature: object) -> bool:
    """Verify a result of `sign_statement`. `key` and `signature` may be unvalidated JSON values."""
    return keys.is_key(key) and keys.is_signed(key, statement, keys.decode_signature(signature))
