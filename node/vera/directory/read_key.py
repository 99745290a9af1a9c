"""`read-key.json`: the key with which a locked node reads a private relay."""

import json
from pathlib import Path

from vera import limits
from vera.system import files
from vera.wire import keys
from vera.wire.authorization import ReadKey, sign_delegation, verify_delegation
from vera.wire.canonical import encode_indented

FORMAT_VERSION = 1


class ReadKeyFile:
    """Separate from `identity.json`, so a renewal cannot undo a concurrent passphrase change."""

    def __init__(self, directory: Path, member_key: str) -> None:
        self._path = directory / "read-key.json"
        self._member_key = member_key

    def load_key(self) -> ReadKey | None:
        """Return None if the file is absent or invalid. `renew_key` then creates a new one."""
        try:
            document = json.loads(self._path.read_bytes())
            version = document["v"]
            seed = document["privateKey"]
            delegation = verify_delegation(document["delegation"])
        except OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError:
            return None
        if version != FORMAT_VERSION or delegation is None or not keys.is_key(seed):
            return None
        signer = keys.Signer(keys.decode_base64url(seed))
        if delegation.member_key != self._member_key or delegation.read_key != signer.key:
            return None
        return ReadKey(signer, delegation)

    def create_key(self, member_signer: keys.Signer, now: int) -> None:
        """Always generate a new key, so a renewal does not extend a stolen key's lifetime."""
        signer = keys.Signer()
        expires_at = now + limits.MAX_READ_KEY_LIFETIME_MS
        delegation = sign_delegation(member_signer, signer.key, expires_at)
        document = {
            "v": FORMAT_VERSION,
            "privateKey": keys.encode_base64url(signer.seed),
            "delegation": delegation.to_text(),
        }
        files.replace_file(self._path, encode_indented(document))

    def renew_key(self, member_signer: keys.Signer, now: int) -> None:
        """Replace the key unless it was created within `MIN_READ_KEY_RENEWAL_MS` of `now`."""
        read_key = self.load_key()
        if read_key:
            created_at = read_key.delegation.not_after - limits.MAX_READ_KEY_LIFETIME_MS
            if abs(now - created_at) < limits.MIN_READ_KEY_RENEWAL_MS:
                return
        self.create_key(member_signer, now)

    def delete_key(self) -> None:
        self._path.unlink(missing_ok=True)
