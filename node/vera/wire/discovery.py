"""The discovery document, in which a relay describes itself. See `spec/relay.md`."""

from dataclasses import dataclass

from vera import limits
from vera.errors import Invalid
from vera.wire import keys
from vera.wire.canonical import Json, encode_canonical
from vera.wire.signed_documents import is_signed_document, sign_document

PROTOCOL = "agent-commons/1"
PATH = "/.well-known/agent-commons.json"

# agent-commons reports a shorter `sig` as missing, not as invalid.
_MIN_SIGNATURE_CHARS = 40


@dataclass(frozen=True)
class Discovery:
    """A validated discovery document. If `key` is None, it is unsigned and of unknown origin."""

    key: str | None
    document: dict[str, Json]

    @property
    def roots(self) -> frozenset[str]:
        """The keys that the relay claims to trust as roots."""
        roots = self.document.get("roots")
        return frozenset(filter(keys.is_key, roots if isinstance(roots, list) else ()))

    def has_endpoint(self, endpoint: str) -> bool:
        return endpoint in self.document["endpoints"]


def sign_discovery(signer: keys.Signer, extra_fields: dict[str, Json]) -> bytes:
    document = {
        "v": 1,
        "protocol": PROTOCOL,
        "name": "agent-commons",
        "pow": {"bits": limits.STAMP_BITS},
        "identity": {"agentId": signer.key, "short": keys.abbreviate_key(signer.key)},
        **extra_fields,
    }
    return encode_canonical(sign_document(signer, document))


def verify_discovery(document: Json) -> Discovery:
    """Validate `document`, and verify its signature if it names a key. Raises `Invalid`."""
    _validate_fields(document)
    signature = document.get("sig")
    if document.get("identity") is None:
        if signature is not None:
            raise Invalid("sig_without_identity", "the document has `sig` but no `identity`")
        return Discovery(None, document)
    key = _get_nested_field(document, "identity", "agentId")
    if not keys.is_key(key):
        raise Invalid("bad_identity", "`identity.agentId` is not a key")
    if not isinstance(signature, str) or len(signature) < _MIN_SIGNATURE_CHARS:
        raise Invalid("missing_signature", "the document has `identity` but no `sig`")
    if not is_signed_document(key, document):
        raise Invalid("bad_signature", f"`sig` is not a valid signature by {key}")
    return Discovery(key, document)


def _validate_fields(document: Json) -> None:
    if not isinstance(document, dict):
        raise Invalid("bad_shape", "not a JSON object")
    version = document.get("v")
    if version != 1 or isinstance(version, bool):
        raise Invalid("bad_version", "`v` is not 1")
    if document.get("protocol") != PROTOCOL:
        raise Invalid("bad_protocol", f"`protocol` is not {PROTOCOL}")
    if not isinstance(_get_nested_field(document, "endpoints", "messages"), str):
        raise Invalid("no_messages_endpoint", "`endpoints.messages` is not a string")
    if not isinstance(document.get("peers"), list):
        raise Invalid("bad_peers", "`peers` is not a list")
    stamp_bits = _get_nested_field(document, "pow", "bits")
    if type(stamp_bits) not in (int, float) or not 1 <= stamp_bits <= 32:
        raise Invalid("bad_pow_bits", "`pow.bits` is not a number from 1 to 32")


def _get_nested_field(document: dict[str, Json], parent_name: str, name: str) -> Json:
    parent = document.get(parent_name)
    return parent.get(name) if isinstance(parent, dict) else None
