"""Trust bundles: files that carry permits between nodes without a relay."""

from collections.abc import Container
from dataclasses import dataclass

from vera.directory.node_directory import NodeDirectory
from vera.errors import InputError, Invalid
from vera.sync.results import Posted
from vera.sync.service import SyncService
from vera.system.clock import get_time_ms
from vera.trust import permits
from vera.trust.levels import Level
from vera.trust.permits import Permit, PermitType
from vera.wire import keys
from vera.wire.canonical import Json


@dataclass(frozen=True)
class AdoptResult:
    added_count: int  # The number of permits that were new to this node.
    existing_count: int  # The number of permits that it already had.
    untrusted_roots: list[str]  # A bundle lists its roots, but cannot make them trusted.
    posted: Posted | None


class TrustBundles:
    def __init__(self, node_directory: NodeDirectory, sync_service: SyncService) -> None:
        self._node_directory = node_directory
        self._sync_service = sync_service

    def adopt_permits(
        self, document: Json, source_name: str, root: str | None = None
    ) -> AdoptResult:
        """Store the permits of a trust bundle or a list. An admin also publishes them.

        `root`, if given, becomes a trusted root. `source_name` is for error messages.
        """
        bundle = document if isinstance(document, dict) else {"permits": document}
        documents_by_permit = _verify_permits(bundle.get("permits"), source_name, "permits")
        if name_documents := bundle.get("names"):
            documents_by_permit |= _verify_permits(name_documents, source_name, "names")
        if root is not None:
            self._node_directory.trust_root(root)

        trust_cache = self._node_directory.trust_cache
        issuers = {permit.issuer for permit in documents_by_permit}
        existing_permits = {
            item for key in issuers for item in trust_cache.list_signed_permits(key)
        }
        new_documents = _exclude_permits(documents_by_permit, existing_permits)
        if new_documents:
            self._node_directory.trust_files.permits.update(
                lambda stored_documents: [*stored_documents, *new_documents]
            )
        posted = self._publish_adopted_permits(documents_by_permit)
        existing_count = len(documents_by_permit) - len(new_documents)
        untrusted_roots = self._filter_untrusted_roots(bundle.get("roots"))
        return AdoptResult(len(new_documents), existing_count, untrusted_roots, posted)

    def export_trust_bundle(self) -> dict[str, Json]:
        """Return the current admins' permits, for `adopt_permits` on another node.

        Invites and grants to retired keys are omitted: to recognize an invited member or a
        successor, that node needs the log.
        """
        documents = list(self._node_directory.trust_files.permits.read())
        for envelope in self._node_directory.store.read_topic_records([permits.PERMITS_TOPIC], 0):
            documents += permits.read_permit_documents(envelope)
        policy = self._node_directory.get_policy()
        admins = set(policy.trust.list_admins())
        documents_by_permit = {}
        for document in documents:
            for permit in permits.filter_valid_permits([document]):
                if permit.type == PermitType.GRANT and policy.is_retired(permit.subject):
                    continue
                if permit.issuer in admins and permit.type != PermitType.INVITE:
                    documents_by_permit[permit] = document
        documents = list(documents_by_permit.values())
        return {
            "kind": "agent-commons-trust",
            "v": 1,
            "issuedAt": get_time_ms(),
            "roots": sorted(self._node_directory.trust_cache.get_roots()),
            "permits": [item for item in documents if item["type"] != PermitType.NAME],
            # A reader that does not implement names refuses a bundle with one in `permits`.
            "names": [item for item in documents if item["type"] == PermitType.NAME],
        }

    def _publish_adopted_permits(self, documents_by_permit: dict[Permit, Json]) -> Posted | None:
        """Publish the permits that the log lacks, if this node is an admin and has a relay."""
        own_level = self._node_directory.get_policy().trust.get_level(self._node_directory.key)
        if own_level is not Level.ADMIN or not self._sync_service.relays.list_relays():
            return None
        published_records: set[object] = set()
        for envelope in self._node_directory.store.read_topic_records([permits.PERMITS_TOPIC], 0):
            published_records.update(permits.read_permit_records(envelope))
        unpublished_documents = _exclude_permits(documents_by_permit, published_records)
        if not unpublished_documents:
            return None
        drafts = permits.build_permit_drafts(unpublished_documents)
        return self._sync_service.publish_drafts(drafts)[-1]

    def _filter_untrusted_roots(self, bundle_roots: Json) -> list[str]:
        if not isinstance(bundle_roots, list):
            return []
        trusted_roots = self._node_directory.trust_cache.get_roots()
        return [key for key in bundle_roots if keys.is_key(key) and key not in trusted_roots]


def _verify_permits(documents: Json, source_name: str, field: str) -> dict[Permit, Json]:
    """Return each permit with its signed document. Raise `Invalid` if any does not verify."""
    if not isinstance(documents, list) or not documents:
        raise InputError(
            f"{source_name} contains no {field}", "give a trust bundle or a list of permits"
        )
    documents_by_permit = {}
    for index, document in enumerate(documents):
        try:
            documents_by_permit[permits.verify_permit(document)] = document
        except Invalid as error:
            message = f"{source_name}, {field}[{index}]: {error.message}; nothing was adopted"
            raise Invalid(error.kind, message) from None
    return documents_by_permit


def _exclude_permits(
    documents_by_permit: dict[Permit, Json], excluded: Container[object]
) -> list[Json]:
    return [document for permit, document in documents_by_permit.items() if permit not in excluded]
