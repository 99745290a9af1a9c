"""`identity.json`: a node's secret key, stored as plaintext or encrypted with a passphrase."""

import json
from collections.abc import Callable, Container
from contextlib import suppress
from pathlib import Path

from vera import limits
from vera.directory.gitignore import ensure_gitignore
from vera.directory.locked_seed import decrypt_seed, encrypt_seed
from vera.directory.read_key import ReadKeyFile
from vera.errors import InputError, Invalid, Refused, StoreError
from vera.remedies import Remedy
from vera.system import files
from vera.system.clock import get_time_ms
from vera.wire import encryption, keys
from vera.wire.authorization import ReadKey
from vera.wire.canonical import Json, encode_indented

FORMAT_VERSION = 1
_SECRET_FIELD_NAMES = ("privateKey", "locked")

# Called when a locked key is needed. It returns None if no passphrase is available.
PassphraseProvider = Callable[[], str | None]


def decline_passphrase() -> None:
    return None


class Identity:
    """A key pair that is generated on first use.

    The public `key` is always available. A locked secret key is decrypted on demand.
    """

    def __init__(
        self, directory: Path, passphrase: PassphraseProvider = decline_passphrase
    ) -> None:
        self.path = directory / "identity.json"
        self._request_passphrase = passphrase
        self.is_new = not self.path.exists()
        if self.is_new:
            files.make_directory(directory)
        ensure_gitignore(directory)  # before the key is written
        if self.is_new:
            with files.acquire_file_lock(directory / "lock"):
                if not self.path.exists():
                    self._generate_key()
        self._fingerprint = files.compute_fingerprint(self.path)
        self._document = self._read_document()
        self.key: str = self._document["agentId"]
        # This directory's earlier keys. They decrypt, and seal the decisions of their time.
        self.retired_keys: list[str] = self._document.get("retiredKeys", [])
        self._retired_signers: list[keys.Signer] | None = None
        self._passphrase = ""  # Locks the successor of a locked key.
        self._read_key_file = ReadKeyFile(directory, self.key)
        self._read_key: ReadKey | None = None
        self._signer: keys.Signer | None = None
        if not self.is_locked:
            self._signer = self._build_signer(self._decode_plaintext_seed())

    @property
    def is_locked(self) -> bool:
        """Whether the stored secret key is encrypted."""
        return "locked" in self._document

    @property
    def is_signer_loaded(self) -> bool:
        """Whether `signer` is available without a passphrase request."""
        return self._signer is not None

    @property
    def signer(self) -> keys.Signer:
        """The result of `load_signer`, so the first access may request the passphrase."""
        return self._signer or self.load_signer()

    def load_signer(self) -> keys.Signer:
        """Return the signer, and request the passphrase if the key is not yet decrypted.

        Call this before taking a lock, so that the prompt does not block other processes. Raises
        `Refused` with kind `key_locked` or `wrong_passphrase`.
        """
        if self._signer is None:
            passphrase = self._request_passphrase()
            if passphrase is None:
                raise Refused(
                    "this key is locked, and the operation requires its passphrase",
                    Remedy.GIVE_PASSPHRASE,
                    kind="key_locked",
                )
            self._signer = self._build_signer(self._decrypt_seed(passphrase))
            self._passphrase = passphrase
            with suppress(OSError):  # loading a key from a read-only directory must succeed
                self._read_key_file.renew_key(self._signer, get_time_ms())
        return self._signer

    def load_signer_of(self, key: str) -> keys.Signer:
        """Like `load_signer`, for `key`, which is `self.key` or one of `retired_keys`."""
        signer = self.load_signer()
        return self.get_reader([key]) or signer

    def get_reader(self, participants: Container[str]) -> keys.Signer | None:
        """Return the key with which to decrypt a value for `participants`, or None while locked."""
        if self._signer is None or self.key in participants:
            return self._signer
        retired_signers = self._load_retired_signers()
        return next((item for item in retired_signers if item.key in participants), self._signer)

    def encrypt_secret(self, value: Json) -> Json:
        """Encrypt `value` so that it is as well protected as this key."""
        return encryption.encrypt_value(value, self.key, [])

    def decrypt_secret(self, encrypted_value: Json) -> Json:
        """Decrypt a result of `encrypt_secret`. Raises `Invalid`."""
        return encryption.decrypt_value(encrypted_value, self.key, [], self.signer)

    def check_unchanged(self) -> None:
        """Raise `Refused` if the file has another key than when this object was created."""
        fingerprint = files.compute_fingerprint(self.path)
        if not fingerprint or fingerprint == self._fingerprint:
            return
        if self._read_document()["agentId"] != self.key:
            raise Refused(
                f"the key in {self.path.parent} was replaced while this program was running",
                "start it again",
                kind="key_replaced",
            )
        self._fingerprint = fingerprint

    def get_read_key(self, now: int) -> ReadKey | None:
        """Return the stored read key, which may have expired by `now`. Never prompts."""
        if self._read_key is None or self._read_key.delegation.not_after <= now:
            # Another process may have renewed it.
            self._read_key = self._read_key_file.load_key()
        return self._read_key

    def lock_key(self, passphrase: str) -> None:
        """Encrypt the stored secret key with `passphrase`, and create a read key."""
        if len(passphrase) < limits.MIN_PASSPHRASE_CHARS:
            raise InputError(
                f"the passphrase must have at least {limits.MIN_PASSPHRASE_CHARS} characters"
            )
        # Every undecodable byte becomes this character, so such a passphrase can be guessed.
        if "\N{REPLACEMENT CHARACTER}" in passphrase:
            raise InputError("the passphrase is not valid UTF-8", "save its file as UTF-8")
        self.check_unchanged()
        locked_fields = encrypt_seed(self.signer.seed, passphrase)
        self._passphrase = passphrase
        self._read_key_file.create_key(self.signer, get_time_ms())
        self._write_document({"locked": locked_fields})

    def unlock_key(self) -> None:
        """Store the secret key as plaintext, and delete the read key."""
        self.check_unchanged()
        self._write_document({"privateKey": keys.encode_base64url(self.signer.seed)})
        self._read_key_file.delete_key()

    def replace_key(self, signer: keys.Signer) -> None:
        """Overwrite the file with the key of `signer`. Open a new `Identity` to use that key."""
        self._document = {
            "agentId": signer.key,
            "publicKey": signer.key,
            "createdAt": get_time_ms(),
        }
        self._write_document({"privateKey": keys.encode_base64url(signer.seed)})

    def switch_to_successor(self, successor: keys.Signer) -> None:
        """Make `successor` the stored key, and keep this one for decryption.

        A locked key passes on its passphrase. Open a new `Identity` to use `successor`.
        """
        retired_signers = [*self._load_retired_signers(), self.signer]
        seeds = [keys.encode_base64url(signer.seed) for signer in retired_signers]
        secret_fields: dict[str, Json] = {"privateKey": keys.encode_base64url(successor.seed)}
        if self.is_locked:
            secret_fields = {"locked": encrypt_seed(successor.seed, self._passphrase)}
            ReadKeyFile(self.path.parent, successor.key).create_key(successor, get_time_ms())
        self._document = self._document | {
            "agentId": successor.key,
            "publicKey": successor.key,
            "createdAt": get_time_ms(),
            "retiredKeys": [signer.key for signer in retired_signers],
            "retiredPrivateKeys": encryption.encrypt_value(seeds, successor.key, []),
        }
        self._write_document(secret_fields)

    def _load_retired_signers(self) -> list[keys.Signer]:
        if self._retired_signers is None:
            self._retired_signers = self._decrypt_retired_signers()
        return self._retired_signers

    def _generate_key(self) -> None:
        if self.path.with_name("head.json").exists():
            raise StoreError(
                f"{self.path} is missing, but the directory already has a log",
                "restore the file from a backup, or use a new directory",
                kind="missing_identity",
            )
        self.replace_key(keys.Signer())

    def _write_document(self, secret_fields: dict[str, Json]) -> None:
        public_fields = {
            name: value for name, value in self._document.items() if name not in _SECRET_FIELD_NAMES
        }
        document = {"v": FORMAT_VERSION, **public_fields, **secret_fields}
        files.replace_file(self.path, encode_indented(document))
        self._document = document

    def _read_document(self) -> dict[str, Json]:
        try:
            document = json.loads(self.path.read_bytes())
        except ValueError, RecursionError:
            # The parser's message is omitted, because it might quote the secret key.
            raise self._build_invalid_error("is not JSON") from None
        if not isinstance(document, dict):
            raise self._build_invalid_error("is not a JSON object")
        files.require_format(self.path, document.get("v", FORMAT_VERSION), FORMAT_VERSION)
        if not keys.is_key(document.get("agentId")):
            raise self._build_invalid_error("has no valid `agentId`")
        retired_keys = document.get("retiredKeys", [])
        if type(retired_keys) is not list or not all(map(keys.is_key, retired_keys)):
            raise self._build_invalid_error("has a malformed `retiredKeys` field")
        return document

    def _decode_plaintext_seed(self) -> bytes:
        if not keys.is_key(self._document.get("privateKey")):
            raise self._build_invalid_error("has no valid `privateKey`")
        return keys.decode_base64url(self._document["privateKey"])

    def _decrypt_seed(self, passphrase: str) -> bytes:
        try:
            return decrypt_seed(self._document["locked"], passphrase)
        except ValueError:
            raise self._build_invalid_error("has a malformed `locked` field") from None

    def _decrypt_retired_signers(self) -> list[keys.Signer]:
        if not self.retired_keys:
            return []
        try:
            seeds = self.decrypt_secret(self._document.get("retiredPrivateKeys"))
        except Invalid:
            raise self._build_invalid_error("has a malformed `retiredPrivateKeys` field") from None
        return [keys.Signer(keys.decode_base64url(seed)) for seed in seeds]

    def _build_signer(self, seed: bytes) -> keys.Signer:
        signer = keys.Signer(seed)
        if signer.key != self.key:
            raise self._build_invalid_error("has a private key that does not match its `agentId`")
        return signer

    def _build_invalid_error(self, reason: str) -> StoreError:
        return StoreError(f"{self.path} {reason}", "restore it from a backup", kind="bad_identity")
