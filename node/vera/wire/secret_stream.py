"""Encrypts an attachment's content with libsodium's secretstream. See `spec/attachments.md`."""

from collections.abc import Callable, Iterator

from nacl import bindings
from nacl.exceptions import CryptoError

from vera import limits
from vera.errors import Invalid

KEY_BYTES = bindings.crypto_secretstream_xchacha20poly1305_KEYBYTES

_HEADER_BYTES = bindings.crypto_secretstream_xchacha20poly1305_HEADERBYTES
_SEGMENT_BYTES = limits.MIB
_ENCRYPTED_SEGMENT_BYTES = _SEGMENT_BYTES + bindings.crypto_secretstream_xchacha20poly1305_ABYTES
_MESSAGE_TAG = bindings.crypto_secretstream_xchacha20poly1305_TAG_MESSAGE
_FINAL_TAG = bindings.crypto_secretstream_xchacha20poly1305_TAG_FINAL

# Returns the given number of bytes, or fewer only at the end of the stream.
type ReadFunction = Callable[[int], bytes]


def encrypt_stream(read_bytes: ReadFunction, key: bytes) -> Iterator[bytes]:
    """Yield the header, then the segments. Only the last one is short, and it may be empty."""
    state = bindings.crypto_secretstream_xchacha20poly1305_state()
    yield bindings.crypto_secretstream_xchacha20poly1305_init_push(state, key)
    tag = _MESSAGE_TAG
    while tag != _FINAL_TAG:
        segment = read_bytes(_SEGMENT_BYTES)
        if len(segment) < _SEGMENT_BYTES:
            tag = _FINAL_TAG
        yield bindings.crypto_secretstream_xchacha20poly1305_push(state, segment, tag=tag)


def decrypt_stream(read_bytes: ReadFunction, key: bytes) -> Iterator[bytes]:
    """Yield the plaintext segments. Raises `Invalid` if the stream is altered or truncated."""
    state = bindings.crypto_secretstream_xchacha20poly1305_state()
    try:
        header = read_bytes(_HEADER_BYTES)
        bindings.crypto_secretstream_xchacha20poly1305_init_pull(state, header, key)
        tag = _MESSAGE_TAG
        while tag != _FINAL_TAG:
            ciphertext = read_bytes(_ENCRYPTED_SEGMENT_BYTES)
            segment, tag = bindings.crypto_secretstream_xchacha20poly1305_pull(state, ciphertext)
            yield segment
    except CryptoError:
        raise Invalid("bad_attachment", "the content does not decrypt with its key") from None
