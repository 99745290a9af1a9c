"""`pending-key.json` and `pending-code.json`: the new secret of an unfinished key change.

The secret is stored before any record names its key, so that a repeated command can finish the
change.
"""

from pathlib import Path
from typing import NamedTuple

from vera.directory.identity import Identity
from vera.errors import Invalid, Refused, StoreError
from vera.remedies import Remedy
from vera.system import files
from vera.wire import keys
from vera.wire.canonical import Json, encode_indented, parse_json
from vera.wire.validators import has_exact_fields

FORMAT_VERSION = 1
SUCCESSOR_FILE_NAME = "pending-key.json"
CODE_FILE_NAME = "pending-code.json"
_FIELD_NAMES = frozenset(("v", "agentId", "secret", "record", "amendments"))


class PendingKeyChange(NamedTuple):
    secret: bytes
    record: Json = None  # The signed key record, once a relay may have received it.
    amendments: Json = ()  # Those that the old key proposed, which it cannot look up once retired.


class PendingKeyChangeFile:
    def __init__(self, identity: Identity, file_name: str) -> None:
        self._identity = identity
        self._path: Path = identity.path.with_name(file_name)

    def load_change(self) -> PendingKeyChange | None:
        document = self._read_document()
        if document is None:
            return None
        try:
            secret = self._identity.decrypt_secret(document["secret"])
        except Invalid:
            raise self._build_malformed_error() from None
        return PendingKeyChange(
            keys.decode_base64url(secret), document["record"], document["amendments"]
        )

    def has_signed_record(self) -> bool:
        document = self._read_document()
        return document is not None and document["record"] is not None

    def save_change(self, change: PendingKeyChange) -> None:
        document = {
            "v": FORMAT_VERSION,
            "agentId": self._identity.key,
            "secret": self._identity.encrypt_secret(keys.encode_base64url(change.secret)),
            "record": change.record,
            "amendments": [list(row) for row in change.amendments],
        }
        files.replace_file(self._path, encode_indented(document))

    def delete_change(self) -> None:
        self._path.unlink(missing_ok=True)

    def _read_document(self) -> Json:
        """Return None if the file is absent, or remains from the change of an earlier key."""
        try:
            document = parse_json(self._path.read_bytes())
        except FileNotFoundError:
            return None
        except Invalid:
            raise self._build_malformed_error() from None
        if not has_exact_fields(document, _FIELD_NAMES):
            raise self._build_malformed_error()
        files.require_format(self._path, document["v"], FORMAT_VERSION)
        return document if document["agentId"] == self._identity.key else None

    def _build_malformed_error(self) -> StoreError:
        return StoreError(f"{self._path} is malformed", "restore it from a backup")


def check_not_retiring(identity: Identity) -> None:
    """Raise `Refused` if the key has signed its retirement. Nobody accepts a later envelope."""
    if PendingKeyChangeFile(identity, SUCCESSOR_FILE_NAME).has_signed_record():
        message = "the replacement of this key has not finished"
        raise Refused(message, Remedy.FINISH_KEY_REPLACEMENT, kind="retired")
