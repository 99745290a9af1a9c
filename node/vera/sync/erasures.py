"""Applies the erasure records in a node's log to every file in its directory."""

from vera.directory.erasure_authority import ErasureAuthority
from vera.directory.node_directory import NodeDirectory
from vera.log.erasure_plan import ErasurePlanner, Overwrite
from vera.log.tombstones import erase_from_copies
from vera.sync.replacements import ReplacementTable
from vera.system import files


def create_authority(
    node_directory: NodeDirectory,
    roots: frozenset[str] | None = None,
    *,
    use_allowlist: bool = True,
) -> ErasureAuthority:
    """With `roots`, those keys are trusted instead of the node's own roots."""
    read_records = node_directory.store.read_positioned_records
    return ErasureAuthority(
        node_directory.trust_cache, read_records, roots=roots, use_allowlist=use_allowlist
    )


def create_planner(node_directory: NodeDirectory) -> ErasurePlanner:
    authority = create_authority(node_directory)
    return ErasurePlanner(node_directory.store, authority, is_published=False)


def apply_erasures(node_directory: NodeDirectory, *, retry_deferred: bool) -> None:
    """Apply the new records. The caller must not hold the store's lock."""
    store = node_directory.store
    # The search index must not read a line between its purge and the overwrite.
    with files.acquire_file_lock(node_directory.path / "search.lock"):
        for step in create_planner(node_directory).plan_steps(retry_deferred=retry_deferred):
            if isinstance(step, Overwrite):
                # The log comes last, because only its line tells what the other files hold.
                _purge_derived_files(node_directory, step)
                store.erase_line(*step)
            else:
                store.append_envelopes([step])


def _purge_derived_files(node_directory: NodeDirectory, step: Overwrite) -> None:
    envelope = step.envelope
    has_changed_state = node_directory.purge_message(envelope, step.entry.position)
    node_directory.blobs.delete_blobs(envelope.id)
    erase_from_copies(node_directory.path, envelope)
    with node_directory.store.lock_for_writing():
        node_directory.quarantine.delete_excerpts()
    # A recovery stores its signed lines in the state for a moment.
    has_recovered = bool(ReplacementTable(node_directory.state).list_replaced_digests())
    if has_changed_state or (has_recovered and envelope.sender == node_directory.key):
        node_directory.state.purge_deleted_rows()
