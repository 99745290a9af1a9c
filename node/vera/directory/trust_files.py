"""The trust files that the node's user edits: `allowlist.json`, `trust.json` and `permits.json`.

An invalid file raises `StoreError`. It is never treated as an empty file.
"""

from collections.abc import Callable, Container
from dataclasses import dataclass
from pathlib import Path
lazy from difflib import get_close_matches

from vera.errors import InputError, StoreError
from vera.system import files
from vera.text.escaping import quote_untrusted
from vera.transparency.checkpoint import Quorum
from vera.trust.levels import LEVELS_BY_NAME, Level
from vera.wire import keys
from vera.wire.canonical import Json, encode_indented
from vera.wire.envelope import DIGEST_PATTERN
from vera.wire.strict_json import parse_strict_json

ANCHORS_FORMAT_VERSION = 1
ANCHOR_KINDS = ("roots", "operators", "legacyOperators", "councils")
_ANCHORS_FIELD_NAMES = ("v", "witnesses", "quorum", *ANCHOR_KINDS)


class TrustFile[T]:
    """A JSON file with a cached parsed value."""

    def __init__(
        self, path: Path, empty_document: Json, example: str, parse_document: Callable[[Json], T]
    ) -> None:
        """A missing file reads as `empty_document`. `example` appears in the hint of an error."""
        self.path = path
        self._empty_document = empty_document
        self._example = example
        self._parse_document = parse_document
        self._fingerprint = ""
        self._value = parse_document(empty_document)

    def read(self) -> T:
        """Return the parsed value, which is the same object until the file changes."""
        fingerprint = files.compute_fingerprint(self.path)
        if fingerprint != self._fingerprint:
            _, self._value = self._load_file()
            self._fingerprint = fingerprint
        return self._value

    def update(self, transform_document: Callable[[Json], Json]) -> None:
        """Replace the document with the result of `transform_document`, under the trust lock."""
        with files.acquire_file_lock(self.path.with_name("trust.lock")):
            document, _ = self._load_file()
            files.replace_file(self.path, encode_indented(transform_document(document)))

    def _load_file(self) -> tuple[Json, T]:
        """Return the document and its parsed value."""
        try:
            document = self._read_document()
            return document, self._parse_document(document)
        except InputError as error:
            raise self._build_invalid_error(error.message) from None
        except ValueError as error:
            raise self._build_invalid_error(f"{self.path}: {error}") from None

    def _read_document(self) -> Json:
        if not files.compute_fingerprint(self.path):
            return self._empty_document
        name = str(self.path)
        with open(self.path, "rb") as file:
            document = parse_strict_json(files.read_user_file(file, name), name)
        if type(document) is not type(self._empty_document):
            expected_type = "array" if isinstance(self._empty_document, list) else "object"
            raise ValueError(f"the document must be a JSON {expected_type}")
        return document

    def _build_invalid_error(self, message: str) -> StoreError:
        hint = f"correct the file; the expected format is {self._example}"
        return StoreError(message, hint, kind="bad_trust_file")


@dataclass(frozen=True)
class TrustAnchors:
    roots: frozenset[str]
    operators: frozenset[str]  # the keys whose admission verdicts are accepted
    legacy_operators: frozenset[str]  # the same, for verdicts that omit the applicant's key
    councils: frozenset[str]  # council ids
    quorum: Quorum | None  # the witnesses that must cosign a relay's checkpoint


class TrustFiles:
    def __init__(self, directory: Path) -> None:
        self.allowlist = TrustFile(
            directory / "allowlist.json", {}, '{"KEY": "poster"}', _parse_allowlist
        )
        self.anchors = TrustFile(directory / "trust.json", {}, '{"roots": ["KEY"]}', _parse_anchors)
        self.permits: TrustFile[list[Json]] = TrustFile(
            directory / "permits.json", [], "a list of permits", list
        )

    def set_allowed_level(
        self, key: str, level: Level | None, retired_keys: Container[str] = ()
    ) -> None:
        """Set the `level` of `key` in the allowlist, or remove it. Also remove `retired_keys`."""

        def replace_entry(document: Json) -> Json:
            entries = {name: value for name, value in document.items() if name not in retired_keys}
            entries.pop(key, None)
            if level is not None:
                entries[key] = str(level)
            return entries

        self.allowlist.update(replace_entry)

    def add_trust_anchor(self, kind: str, key: str) -> None:
        """Add `key` to the list `kind`, which is one of `ANCHOR_KINDS`."""

        def add_key(document: Json) -> Json:
            anchors = {*document.get(kind, []), key}
            return document | {"v": ANCHORS_FORMAT_VERSION, kind: sorted(anchors)}

        self.anchors.update(add_key)

    def remove_trust_anchor(self, key: str) -> None:
        """Remove `key` from the list of every kind."""

        def remove_key(document: Json) -> Json:
            updated_document = dict(document)
            for kind in ANCHOR_KINDS:
                anchors = document.get(kind, [])
                updated_document[kind] = [anchor for anchor in anchors if anchor != key]
            return updated_document

        self.anchors.update(remove_key)

    def require_witnesses(self, quorum: Quorum | None) -> None:
        """Store the witness `quorum`. None removes the requirement."""
        fields: dict[str, Json] = {"v": ANCHORS_FORMAT_VERSION, "witnesses": [], "quorum": None}
        if quorum is not None:
            fields["witnesses"] = [str(witness) for witness in quorum.witnesses]
            fields["quorum"] = quorum.threshold
        self.anchors.update(lambda document: document | fields)


def _parse_allowlist(document: dict[str, Json]) -> dict[str, Level]:
    levels = {}
    for key, level_name in document.items():
        level = (
            LEVELS_BY_NAME.get(level_name.strip().lower()) if isinstance(level_name, str) else None
        )
        if level is None:
            raise ValueError(
                f"{quote_untrusted(level_name)} is not one of {', '.join(LEVELS_BY_NAME)}"
            )
        levels[_parse_key(key)] = level
    return levels


def _parse_anchors(document: dict[str, Json]) -> TrustAnchors:
    version = document.get("v", ANCHORS_FORMAT_VERSION)
    if version != ANCHORS_FORMAT_VERSION:
        raise ValueError(
            f"it has format version {quote_untrusted(version)}, "
            f"and this release reads version {ANCHORS_FORMAT_VERSION}"
        )
    _check_field_names(document)
    return TrustAnchors(
        roots=_parse_anchor_list(document, "roots", _parse_key),
        operators=_parse_anchor_list(document, "operators", _parse_key),
        legacy_operators=_parse_anchor_list(document, "legacyOperators", _parse_key),
        councils=_parse_anchor_list(document, "councils", _parse_council_id),
        quorum=_parse_quorum(document),
    )


def _check_field_names(document: dict[str, Json]) -> None:
    # Other implementations of the protocol store their own fields beside `roots`. An unknown field
    # is therefore an error only if `roots` is absent, or if it resembles a known field.
    for name in document:
        if name in _ANCHORS_FIELD_NAMES:
            continue
        if "roots" not in document or get_close_matches(name.lower(), _ANCHORS_FIELD_NAMES):
            raise ValueError(f"{quote_untrusted(name)} is an unknown field")


def _parse_anchor_list(
    document: dict[str, Json], kind: str, parse_anchor: Callable[[Json], str]
) -> frozenset[str]:
    values = document.get(kind, [])
    if not isinstance(values, list):
        raise ValueError(f"`{kind}` must be a list")
    return frozenset(map(parse_anchor, values))


def _parse_quorum(document: dict[str, Json]) -> Quorum | None:
    witnesses = document.get("witnesses", [])
    if not isinstance(witnesses, list) or not all(isinstance(key, str) for key in witnesses):
        raise ValueError("`witnesses` must be a list of verifier keys")
    try:
        return Quorum.from_keys(witnesses, document.get("quorum"))
    except InputError as error:
        raise ValueError(error.message) from None


def _parse_council_id(value: Json) -> str:
    if not isinstance(value, str) or not DIGEST_PATTERN.fullmatch(value.strip().lower()):
        raise ValueError(f"{quote_untrusted(value)} is not a council id")
    return value.strip().lower()


def _parse_key(value: Json) -> str:
    if not isinstance(value, str) or not keys.is_key(value.strip()):
        raise ValueError(f"{quote_untrusted(value)} is not a key")
    return value.strip()
