"""Recovery codes: the printed form of the secret from which a recovery key is derived."""

import base64
import os
import re
import unicodedata
from dataclasses import dataclass, field
from hashlib import sha256
from itertools import batched
from typing import Self

from vera.errors import InputError
from vera.wire import keys

_PREFIX = "VERA"
_SECRET_BYTES = 20
_CHECKSUM_BYTES = 5
_CODE_CHARS = 40  # The base32 encoding of the secret and the checksum.
_GROUP_CHARS = 5
# Base32 has none of these digits, so each can only be a misread letter.
_MISREAD_DIGITS = str.maketrans("018", "OIB")
_CANDIDATE_PATTERN = re.compile(rf"{_PREFIX}(?=([A-Z2-7]{{{_CODE_CHARS}}}))")


@dataclass(frozen=True)
class RecoveryCode:
    secret: bytes = field(repr=False, default_factory=lambda: os.urandom(_SECRET_BYTES))

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Find the one code in `text`. Case and everything but letters and digits are ignored.

        No error message repeats any part of `text`.
        """
        normalized_text = unicodedata.normalize("NFKC", text).upper()
        characters = re.sub(r"[^A-Z0-9]", "", normalized_text).translate(_MISREAD_DIGITS)
        codes = set()
        for candidate in _CANDIDATE_PATTERN.findall(_PREFIX + characters):
            code = cls(base64.b32decode(candidate)[:_SECRET_BYTES])
            if code._encode_base32() == candidate:
                codes.add(code)
        if len(codes) == 1:
            return codes.pop()

        character_count = len(characters.removeprefix(_PREFIX))
        if codes:
            problem = f"the text contains {len(codes)} different recovery codes"
        elif character_count == _CODE_CHARS:
            problem = "the recovery code has a typing error: its checksum does not match"
        else:
            problem = (
                f"a recovery code has {_CODE_CHARS} letters and digits after {_PREFIX}, "
                f"and this text has {character_count}"
            )
        raise InputError(problem, "compare it with the printed code", kind="bad_recovery_code")

    def format_text(self) -> str:
        groups = batched(self._encode_base32(), _GROUP_CHARS, strict=True)
        return "-".join([_PREFIX, *map("".join, groups)])

    def derive_signer(self) -> keys.Signer:
        return keys.Signer(sha256(b"vera/recovery-key/v1" + self.secret).digest())

    def _encode_base32(self) -> str:
        checksum = sha256(b"vera/recovery-code/v1" + self.secret).digest()[:_CHECKSUM_BYTES]
        return base64.b32encode(self.secret + checksum).decode()
