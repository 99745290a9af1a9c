"""Creates a node's recovery code, or replaces it."""

from collections.abc import Callable

from vera import limits
from vera.directory.node_directory import NodeDirectory
from vera.directory.pending_key_change import CODE_FILE_NAME, PendingKeyChange, PendingKeyChangeFile
from vera.errors import Refused
from vera.remedies import Remedy
from vera.sync.key_registration import register_key_record, sync_for_key_change
from vera.sync.service import SyncService
from vera.trust.key_lineage import Lineage
from vera.trust.key_records import KeyRecord, KeyRecordType, sign_key_record
from vera.trust.recovery_code import RecoveryCode
from vera.wire.canonical import Json


def commit_recovery_code(
    node_directory: NodeDirectory,
    sync_service: SyncService,
    present_code: RecoveryCode | None,
    show_code: Callable[[str], None],
) -> str:
    """Publish a new recovery key, and return its code after passing it to `show_code`.

    The code is stored until `show_code` returns, because nothing could replace a code that was
    published and never shown. A repeated call then shows the same code.
    """
    pending_file = PendingKeyChangeFile(node_directory.identity, CODE_FILE_NAME)
    sync_for_key_change(sync_service, push=False)
    lineage = find_own_lineage(node_directory)
    change = pending_file.load_change()
    code = RecoveryCode(change.secret) if change else RecoveryCode()
    if change is None or lineage.recovery_key != code.derive_signer().key:
        record = _sign_record(node_directory, lineage, code, present_code)
        change = PendingKeyChange(code.secret, record)
        pending_file.save_change(change)
    register_key_record(sync_service, change.record)
    sync_service.sync_relays(push=False)
    show_code(code.format_text())
    pending_file.delete_change()
    return code.format_text()


def find_own_lineage(node_directory: NodeDirectory) -> Lineage:
    """Return the lineage whose current key is this node's. Raises `Refused` if it is retired."""
    own_key = node_directory.key
    if node_directory.get_policy().is_retired(own_key):
        message = "this key has been replaced by another"
        raise Refused(message, Remedy.FINISH_KEY_REPLACEMENT, kind="retired")
    lineages = node_directory.trust_cache.get_lineages().values()
    own_lineages = (lineage for lineage in lineages if lineage.current_key == own_key)
    return next(own_lineages, Lineage.from_first_key(own_key))


def _sign_record(
    node_directory: NodeDirectory,
    lineage: Lineage,
    new_code: RecoveryCode,
    present_code: RecoveryCode | None,
) -> Json:
    own_key = node_directory.key
    new_signer = new_code.derive_signer()
    signers = [node_directory.signer, new_signer]
    roots = tuple(sorted(node_directory.trust_cache.get_roots())[: limits.MAX_RECOVERY_ROOTS])
    record = KeyRecord(
        KeyRecordType.COMMIT, lineage.first_key, own_key, own_key, new_signer.key, roots=roots
    )
    if present_code is None:
        if lineage.recovery_key:
            message = "this key has a recovery code already"
            raise Refused(message, Remedy.GIVE_RECOVERY_CODE, kind="has_recovery_code")
        return sign_key_record(record, signers)

    present_signer = present_code.derive_signer()
    if present_signer.key != lineage.recovery_key:
        raise Refused("that is not this key's recovery code", kind="unknown_recovery_code")
    # A replacement is a recovery that keeps the key, and so confirms the rotations before it.
    record = record._replace(
        type=KeyRecordType.RECOVER,
        signer=present_signer.key,
        counter=lineage.recovery_count + 1,
        tips=lineage.complete_tips(
            tip for item in lineage.unconfirmed_rotations for tip in item.tips
        ),
    )
    return sign_key_record(record, [*signers, present_signer])
