"""Reads and edits the keys that this node trusts: its roots, operators and witnesses."""

from vera.directory.node_directory import NodeDirectory
from vera.directory.trust_files import TrustAnchors
from vera.errors import InputError
from vera.remedies import Remedy
from vera.transparency.checkpoint import Quorum
from vera.trust.access_policy import AccessPolicy


class TrustSettings:
    def __init__(self, node_directory: NodeDirectory) -> None:
        self._node_directory = node_directory

    def get_policy(self) -> AccessPolicy:
        return self._node_directory.get_policy()

    def get_anchors(self) -> TrustAnchors:
        return self._node_directory.trust_files.anchors.read()

    def get_roots(self) -> frozenset[str]:
        return self._node_directory.trust_cache.get_roots()

    def list_invite_keys(self) -> set[str]:
        ledger = self._node_directory.trust_cache.get_ledger()
        return {invite_key for _issuer, invite_key in ledger.invites}

    def add_anchor(self, kind: str, key_or_name: str) -> None:
        """`kind` is `roots`, `operators` or `legacyOperators`, as in `trust.json`."""
        key = self._node_directory.lookup.find_anchor_key(key_or_name)
        self._node_directory.trust_files.add_trust_anchor(kind, key)

    def remove_anchor(self, key_or_name: str) -> None:
        key = self._node_directory.lookup.find_key(key_or_name, for_authority=False)
        anchors = self.get_anchors()
        anchor_keys = anchors.roots | anchors.operators | anchors.legacy_operators
        pinned_keys = anchor_keys.intersection(self.get_policy().list_party_keys(key))
        if not pinned_keys:
            raise InputError(f"{key} is neither a root nor an operator", Remedy.REVOKE_KEY)
        for pinned_key in pinned_keys:
            self._node_directory.trust_files.remove_trust_anchor(pinned_key)

    def require_witnesses(self, quorum: Quorum | None) -> None:
        self._node_directory.trust_files.require_witnesses(quorum)
