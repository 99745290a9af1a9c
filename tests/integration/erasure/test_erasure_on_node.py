"""Erasure in one directory: every file, the chain, archives, and records that lie."""

import io
import shutil

import pytest

from support.erasure import (
    SECRET,
    build_tombstone_line,
    list_files_with_text,
    publish_erasure,
    replace_line,
    sign_erasure,
    summarize_report,
)
from support.peers import Sender, forge_envelope, import_envelopes, list_bodies
from vera import InputError, Level, Node, Refused
from vera.log.index import discard_index
from vera.trust.permits import Permit, build_permit_drafts, sign_permit

INTACT = (1, [], [])


def export_log(node):
    file = io.BytesIO()
    node.export_to(file)
    return file.getvalue()


@pytest.fixture
def author():
    return Sender("author")


@pytest.fixture
def reader(node, author):
    reader = node("reader")
    reader.allow(author.key, Level.POSTER)
    return reader


def test_erasure_leaves_text_in_no_file(reader, author):
    envelope = author.sign_message({"text": f"the key is {SECRET}"}, topic=SECRET)
    import_envelopes(reader, [envelope, author.sign_message("the key is safe")])
    reader.ack(*reader.search(SECRET, offline=True))
    import_envelopes(reader, [forge_envelope(envelope, seq=9)])
    log_path = reader.directory / "log.jsonl"
    (reader.directory / "log.torn-1-a").write_bytes(envelope.line[:70])
    (reader.directory / "damaged-1").mkdir()
    damaged_log = log_path.read_bytes().replace(b"the key", b"THE KEY")
    (reader.directory / "damaged-1" / "log.jsonl").write_bytes(damaged_log)
    assert len(list_files_with_text(reader.directory)) == 6

    import_envelopes(reader, [sign_erasure(author, envelope)])

    assert list_files_with_text(reader.directory) == []
    assert (reader.directory / "search.sqlite").exists()
    assert list_bodies(reader.search("key", offline=True)) == ["the key is safe"]
    assert list_bodies(reader.inbox(offline=True)) == ["the key is safe"]
    assert summarize_report(reader.verify()) == INTACT


@pytest.mark.slow
def test_erasure_purges_large_search_index(reader, author):
    secrets = {}
    for batch_number in range(12):
        envelopes = [
            author.sign_message(f"common w{batch_number}x{number} " * 3) for number in range(150)
        ]
        secret = f"{batch_number:03}{SECRET}{batch_number:03}"
        secrets[secret] = author.sign_message(f"common {secret}")
        import_envelopes(reader, [*envelopes, secrets[secret]])
        reader.search("common", offline=True)
    import_envelopes(reader, [sign_erasure(author, envelope) for envelope in secrets.values()])
    assert list_files_with_text(reader.directory) == []
    assert (reader.directory / "search.sqlite").exists()
    assert len(reader.search("common", 2000, offline=True).messages) == 1800


@pytest.mark.slow
def test_erasure_keeps_root_and_offsets(reader, author):
    envelope = author.sign_message(SECRET)
    import_envelopes(reader, [envelope])
    store = reader.node_directory.store
    before = store.extent
    import_envelopes(reader, [sign_erasure(author, envelope)])
    store.close()
    for name in ("log.tree", "head.json"):
        (reader.directory / name).unlink()
    discard_index(reader.directory)
    with Node(reader.directory) as reopened:
        assert reopened.node_directory.store.has_prefix(*before[:3])
        assert not reopened.is_log_damaged()
        assert summarize_report(reopened.verify()) == INTACT


def test_chain_continues_after_erased_tip(node):
    writer = node()
    writer.erase(writer.post(SECRET).id)
    assert writer.post("next").seq == 3
    assert summarize_report(writer.verify()) == INTACT


@pytest.mark.slow
def test_repeated_erasure_signs_nothing(node):
    writer = node()
    message_id = writer.post(SECRET).id
    assert writer.erase(message_id).record.id == writer.erase(message_id).record.id


@pytest.mark.slow
def test_lookup_names_eraser(node):
    writer = node()
    erased = writer.erase(writer.post(SECRET).id)
    with pytest.raises(InputError, match=f"erased by you .* record {erased.record.id}"):
        writer.thread(erased.id)


def test_idempotent_retry_does_not_restore_text(node):
    writer = node()
    writer.erase(writer.post(SECRET, idempotency_key="first").id)
    with pytest.raises(InputError, match="erased"):
        writer.post(SECRET, idempotency_key="first")
    assert list_files_with_text(writer.directory) == []


def test_record_cannot_be_erased(node):
    writer = node()
    record = writer.erase(writer.post(SECRET).id).record
    with pytest.raises(Refused) as error:
        writer.erase(record.id)
    assert error.value.kind == "not_erasable"


@pytest.mark.parametrize("order", [(0, 1), (1, 0)], ids=["line first", "record first"])
def test_import_does_not_restore_text(reader, author, order):
    envelope = author.sign_message(SECRET)
    envelopes = [envelope, sign_erasure(author, envelope)]
    for index in order:
        import_envelopes(reader, [envelopes[index]])
    assert import_envelopes(reader, [envelope]).duplicates == 1
    assert list_files_with_text(reader.directory) == []
    assert summarize_report(reader.verify()) == INTACT


@pytest.mark.slow
def test_record_waits_for_distant_line(reader, author):
    *earlier, envelope = [*author.sign_messages(3), author.sign_message(SECRET)]
    admin = Sender("admin")
    reader.allow(admin.key, Level.ADMIN)
    import_envelopes(reader, [sign_erasure(admin, envelope)])
    assert reader.verify().erased == 0
    import_envelopes(reader, [*earlier, envelope])
    assert list_files_with_text(reader.directory) == []


@pytest.mark.slow
def test_export_carries_erasure_without_text(node):
    writer, importer = node("writer"), node("importer")
    writer.erase(writer.post(SECRET).id)
    counts = importer.import_from(io.BytesIO(export_log(writer)))
    assert (counts.accepted, counts.rejected) == (1, 0)
    assert summarize_report(importer.verify()) == INTACT


@pytest.mark.slow
def test_import_accepts_tombstone_only_with_record(reader, author):
    envelope = author.sign_message(SECRET)
    tombstone = build_tombstone_line(envelope)
    assert import_envelopes(reader, [tombstone]).reasons == {"unauthorized_tombstone": 1}
    assert import_envelopes(reader, [tombstone, sign_erasure(author, envelope)]).rejected == 0


def test_record_of_other_member_is_void(reader, author):
    other = Sender("other")
    reader.allow(other.key, Level.POSTER)
    envelope = author.sign_message(SECRET)
    import_envelopes(reader, [envelope, sign_erasure(other, envelope)])
    assert list_bodies(reader.inbox(offline=True)) == [SECRET]


@pytest.mark.slow
def test_record_applies_when_signer_becomes_admin(reader, author):
    admin = Sender("admin")
    envelope = author.sign_message(SECRET)
    import_envelopes(reader, [envelope, sign_erasure(admin, envelope)])
    reader.allow(admin.key, Level.ADMIN)
    import_envelopes(reader, [admin.sign_message()])
    reader.allow(admin.key, Level.POSTER)
    assert summarize_report(reader.verify()) == INTACT


@pytest.mark.parametrize(
    "claims", [{"sender": Sender("admin").key}, {"seq": 2}, {"link": "0" * 64}], ids=str
)
def test_false_record_erases_nothing(reader, author, claims):
    admin = Sender("admin")
    reader.allow(admin.key, Level.ADMIN)
    envelope = author.sign_message(SECRET)
    import_envelopes(reader, [envelope, sign_erasure(admin, envelope, **claims)])
    assert list_bodies(reader.inbox(offline=True)) == [SECRET]
    assert summarize_report(reader.verify()) == (0, [], ["false_erasure"])


@pytest.mark.parametrize("is_record_first", [False, True])
def test_erasure_record_does_not_affect_record(reader, author, is_record_first):
    ballot = author.sign_message("no", topic="vera/ballot/1")
    record = sign_erasure(author, ballot)
    for envelope in [record, ballot] if is_record_first else [ballot, record]:
        import_envelopes(reader, [envelope])
    assert reader.lookup.find_envelope(ballot.id).line == ballot.line
    assert summarize_report(reader.verify())[1:] == ([], ["false_erasure"])


@pytest.mark.slow
def test_false_placeholder_does_not_keep_message_out(reader, author):
    false_claimant = Sender("claimant")
    envelope = author.sign_message(SECRET)
    false_claimant.sign_message()
    import_envelopes(reader, [sign_erasure(false_claimant, envelope, sender=false_claimant.key)])
    assert import_envelopes(reader, [envelope]).accepted == 1
    reader.node_directory.store.close()
    discard_index(reader.directory)
    assert reader.messages.read_message(envelope.id).untrusted_body == SECRET


@pytest.mark.slow
def test_false_placeholder_causes_no_fork(reader, author):
    admin = Sender("admin")
    reader.allow(admin.key, Level.ADMIN)
    import_envelopes(reader, [sign_erasure(admin, Sender().sign_message(), sender=author.key)])
    import_envelopes(reader, author.sign_messages(2))
    assert not any(message.forked for message in reader.inbox(offline=True))
    assert summarize_report(reader.verify())[1:] == ([], [])


def test_tombstone_without_record_is_damage(reader, author):
    envelope = author.sign_message(SECRET)
    import_envelopes(reader, [envelope])
    replace_line(reader.directory / "log.jsonl", envelope.line, build_tombstone_line(envelope))
    assert reader.is_log_damaged()
    assert summarize_report(reader.verify()) == (0, ["unauthorized_tombstone"], [])
    reader.repair_log()
    assert import_envelopes(reader, [envelope]).accepted == 1
    assert reader.verify().ok


def test_tombstone_with_void_record_is_damage(reader, author):
    envelope = author.sign_message(SECRET)
    import_envelopes(reader, [envelope, sign_erasure(Sender("other"), envelope)])
    replace_line(reader.directory / "log.jsonl", envelope.line, build_tombstone_line(envelope))
    assert summarize_report(reader.verify()) == (0, ["unauthorized_tombstone"], [])


@pytest.mark.slow
def test_repair_keeps_valid_tombstone(node):
    writer = node()
    writer.erase(writer.post(SECRET).id)
    with open(writer.directory / "log.jsonl", "ab") as log_file:
        log_file.write(b"garbage\n")
    assert writer.repair_log().backup_directory
    assert summarize_report(writer.verify()) == INTACT


@pytest.mark.slow
def test_restored_line_is_erased_again(node, tmp_path):
    writer = node()
    envelope = writer.lookup.find_envelope(writer.post(SECRET).id)
    publish_erasure(writer, envelope)
    backup_path = shutil.copy(writer.directory / "log.jsonl", tmp_path / "backup")
    writer.erase(envelope.id)
    shutil.move(backup_path, writer.directory / "log.jsonl")
    import_envelopes(writer, [envelope])
    assert list_files_with_text(writer.directory) == []


def test_torn_overwrite_is_completed(node):
    writer = node()
    envelope = writer.lookup.find_envelope(writer.post(SECRET).id)
    publish_erasure(writer, envelope)
    tombstone = build_tombstone_line(envelope)
    (writer.directory / "log.erasing").write_bytes(b"0 0 " + tombstone)
    replace_line(writer.directory / "log.jsonl", envelope.line, envelope.line[:99] + tombstone[99:])
    assert not writer.is_log_damaged()
    assert summarize_report(writer.verify()) == INTACT


@pytest.mark.parametrize(("not_after", "erased_count"), [(None, 1), (2**42, 0)])
@pytest.mark.slow
def test_admin_with_expiring_grant_erases_nothing(reader, author, not_after, erased_count):
    admin = Sender("admin")
    permit = Permit("grant", reader.key, 1, admin.key, Level.ADMIN, not_after)
    drafts = build_permit_drafts([sign_permit(reader.identity.signer, permit, 0)])
    reader.sync_service.publish_drafts(drafts)
    envelope = author.sign_message(SECRET)
    import_envelopes(reader, [envelope, sign_erasure(admin, envelope)])
    assert reader.verify().erased == erased_count
