"""Erasure among a relay, its members, newcomers, mirrors and auditors."""

import shutil
from contextlib import closing, suppress
from hashlib import sha256
from http.client import HTTPConnection, IncompleteRead
from urllib.parse import urlsplit

import pytest

from support.attachments import compute_sha256, download_blob, sign_attachment, upload_blob
from support.erasure import (
    SECRET,
    build_tombstone_line,
    list_files_with_text,
    publish_erasure,
    replace_line,
    sign_erasure,
    summarize_report,
)
from support.peers import (
    Sender,
    encode_ndjson,
    import_envelopes,
    list_bodies,
    send_request,
    upload_envelopes,
)
from support.polling import wait_until
from support.release_fixtures import copy_fixture
from vera import Level, Node, Refused, VeraError
from vera.audit import AuditOptions, audit_relays
from vera.transparency.proofs import parse_and_verify_proof
from vera.wire import proof_of_work
from vera.wire.attachment import list_blobs
from vera.wire.canonical import encode_canonical
from vera.wire.envelope import parse_envelope
from vera_tools.local_relay import LocalRelay

INTACT = (1, [], [])


def audit_as_member(relay, member):
    options = AuditOptions(get_member_identity=lambda url: member.identity)
    return summarize_report(audit_relays(relay.url, options=options).report)


def set_level(root, member, level):
    root.members.apply_change(root.members.plan_grant(member.key, level))
    member.sync()


def post_secret(author):
    return author.lookup.find_envelope(author.post(SECRET).id)


def test_author_erases_from_every_directory(team, tmp_path):
    author, reader = team.add_member("author"), team.add_member("reader")
    posted = author.post(SECRET, topic=SECRET)
    reader.ack(*reader.search(SECRET))
    proof = str(reader.prove_inclusion(posted.id))
    assert "server/relay/" in "".join(list_files_with_text(tmp_path))

    erased = author.erase(posted.id)

    assert (erased.id, erased.record.published, erased.error) == (posted.id, True, None)
    newcomer = team.add_member("newcomer")
    for member in (team.root, author, reader, newcomer):
        assert member.sync().error is None
        assert summarize_report(member.verify()) == INTACT
    assert list_files_with_text(tmp_path) == []
    assert audit_as_member(team.relay, reader) == INTACT
    assert reader.sync_service.prove_inclusion([reader.lookup.find_envelope(erased.record.id)])
    parse_and_verify_proof(proof)


@pytest.mark.slow
def test_only_author_or_admin_erases(team, tmp_path):
    author, other = team.add_member("author"), team.add_member("other")
    envelope = post_secret(author)
    with pytest.raises(Refused) as error:
        other.erase(envelope.id)
    assert error.value.kind == "not_authorized"
    assert publish_erasure(other, envelope).published
    assert list_bodies(team.add_member("newcomer").inbox()) == [SECRET]

    assert team.root.erase(envelope.id).error is None
    assert list_files_with_text(team.relay.directory) == []
    assert author.post("next").sync.error is None
    assert audit_as_member(team.relay, other) == INTACT


@pytest.mark.slow
def test_node_without_root_is_no_admin(relay, node):
    author, other = node("author"), node("other")
    author.join(relay.url)
    other.join(relay.url)
    with pytest.raises(Refused, match="only the author"):
        other.erase(author.post(SECRET).id)


@pytest.mark.slow
def test_newcomer_without_root_accepts_admin_erasure(relay, node):
    author, newcomer = node("author"), node("newcomer")
    author.join(relay.url)
    assert node("server").erase(author.post(SECRET).id).error is None
    assert newcomer.join(relay.url).error is None
    assert summarize_report(newcomer.verify()) == INTACT


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["demotion", "revocation"])
def test_erasure_outlasts_authority(team, loss):
    author, admin, idle = map(team.add_member, ("author", "admin", "idle"))
    set_level(team.root, admin, Level.ADMIN)
    first, second = post_secret(author), author.lookup.find_envelope(author.post("kept").id)
    idle.sync()
    assert admin.erase(first.id).error is None
    if loss == "demotion":
        set_level(team.root, admin, Level.POSTER)
    else:
        team.root.members.apply_change(team.root.members.plan_revoke(admin.key))
    publish_erasure(admin, second)

    for member in (idle, team.add_member("newcomer")):
        assert list_bodies(member.inbox()) == ["kept"]
        (member.directory / "erasures.txt").unlink()
        assert summarize_report(member.verify()) == INTACT
    assert audit_as_member(team.relay, idle) == INTACT


@pytest.mark.slow
def test_record_before_permit_outlasts_demotion(team):
    author, admin = team.add_member("author"), team.add_member("admin")
    publish_erasure(admin, post_secret(author))
    set_level(team.root, admin, Level.ADMIN)
    wait_until(lambda: SECRET.encode() not in team.relay.log.read_bytes())
    set_level(team.root, admin, Level.POSTER)
    assert summarize_report(team.add_member("newcomer").verify()) == INTACT


@pytest.mark.slow
def test_admin_in_allow_list_of_relay_erases_nothing(relay, node):
    admin, envelope = Sender("admin"), Sender("author").sign_message(SECRET)
    node("server").allow(admin.key, Level.ADMIN)
    upload_envelopes(relay, [envelope, sign_erasure(admin, envelope)])
    assert SECRET.encode() in send_request(relay, "/log").body


@pytest.mark.slow
def test_erased_outbox_line_is_never_sent(team, tmp_path):
    author = team.add_member("author")
    first, second = author.post(SECRET, push=False), author.post(SECRET, push=False)
    team.relay.stop()
    for posted in (second, first):
        assert author.erase(posted.id).error.kind == "unreachable"
    team.relay.start()
    assert author.post("next").published
    assert author.status().relays[0].waiting == 0
    assert list_files_with_text(tmp_path) == []
    assert audit_as_member(team.relay, author) == (2, [], [])
    assert summarize_report(team.add_member("newcomer").verify()) == (2, [], [])


@pytest.mark.slow
def test_push_neither_restores_nor_replaces_line(relay):
    author = Sender()
    envelope = author.sign_message(SECRET)
    upload_envelopes(relay, [envelope, sign_erasure(author, envelope)])
    rival = Sender().sign_message("other")
    assert upload_envelopes(relay, [envelope, rival]) == ["duplicate", "fork"]
    assert send_request(relay, "/messages", envelope.line).status == 200
    assert list_files_with_text(relay.directory) == []


@pytest.mark.slow
def test_read_routes_after_erasure(relay):
    author = Sender()
    envelope = author.sign_message(SECRET)
    record = sign_erasure(author, envelope)
    upload_envelopes(relay, [envelope])
    proof_path = f"/proof/inclusion?id={envelope.id}&size=1"
    proof = send_request(relay, proof_path).json
    upload_envelopes(relay, [record])

    assert send_request(relay, proof_path).json == proof
    for path in ("/messages", "/messages?since=0", f"/messages?since={envelope.id}"):
        feed = send_request(relay, path).json
        assert (feed["messages"], feed["total"]) == ([record.fields], 1)
    for path in ("/log", f"/chain?sender={author.key}"):
        lines = send_request(relay, path).body.splitlines()
        assert lines == [build_tombstone_line(envelope), record.line]


@pytest.mark.slow
def test_line_with_other_stamp_is_erased(relay, node):
    author = node("author")
    author.join(relay.url)
    envelope = author.lookup.find_envelope(author.post(SECRET, push=False).id)
    stamps = (f"x{number}" for number in range(10**6))
    for stamp in stamps:
        if sha256(envelope.signed_bytes + stamp.encode()).digest() < proof_of_work.TARGET:
            break
    upload_envelopes(relay, [parse_envelope(encode_canonical(envelope.fields | {"pow": stamp}))])
    assert author.erase(envelope.id).error is None
    assert list_files_with_text(relay.directory) == []
    assert audit_relays(relay.url).report.ok


@pytest.mark.slow
def test_author_without_log_continues_after_erased_tip(team, tmp_path):
    author = team.add_member("author")
    restored_path = shutil.copytree(author.directory, tmp_path / "restored")
    team.root.erase(author.post(SECRET).id)
    with Node(restored_path) as restored:
        posted = restored.post("next")
        assert (posted.seq, posted.published) == (2, True)
    assert audit_as_member(team.relay, team.root) == INTACT


@pytest.mark.slow
def test_restored_node_erases_again(team, tmp_path):
    author = team.add_member("author")
    posted = author.post(SECRET, push=False)
    restored_path = shutil.copytree(author.directory, tmp_path / "restored")
    author.sync()
    author.erase(posted.id)
    with Node(restored_path) as restored:
        assert restored.sync(pull=False).error is None
        assert restored.sync().error is None
    assert list_files_with_text(tmp_path) == []


@pytest.mark.slow
@pytest.mark.embedded
@pytest.mark.parametrize("backup_has_line", [True, False])
def test_restored_relay_erases_again(team, tmp_path, backup_has_line):
    author = team.add_member("author")
    posted = author.post(SECRET, push=backup_has_line)
    team.relay.stop()
    relay_path = team.relay.directory / "relay"
    backup_path = shutil.copytree(relay_path, tmp_path / "backup")
    team.relay.start()
    author.sync()
    team.root.erase(posted.id)
    author.sync()
    team.relay.stop()
    shutil.rmtree(relay_path)
    shutil.move(backup_path, relay_path)
    team.relay.start()

    assert author.accept_relay().error is None
    assert list_files_with_text(tmp_path) == []
    assert audit_as_member(team.relay, author) == INTACT


@pytest.mark.slow
def test_mirrors_erase(relay, start_relay, node, tmp_path):
    early_mirror = start_relay("--open", "--mirror", relay.url, name="early")
    author = node("author")
    author.join(relay.url)
    posted = author.post(SECRET)
    wait_until(lambda: SECRET.encode() in early_mirror.log.read_bytes())
    author.erase(posted.id)
    late_mirror = start_relay("--open", "--mirror", relay.url, name="late")
    for mirror in (early_mirror, late_mirror):
        wait_until(lambda mirror=mirror: b'{"erased"' in mirror.log.read_bytes())
    assert list_files_with_text(tmp_path) == []
    report = audit_relays(relay.url, early_mirror.url, late_mirror.url).report
    assert summarize_report(report) == INTACT


@pytest.mark.slow
@pytest.mark.embedded
def test_relay_does_not_start_with_tombstone_without_record(relay):
    envelope = Sender().sign_message(SECRET)
    upload_envelopes(relay, [envelope])
    relay.stop()
    replace_line(relay.log, envelope.line, build_tombstone_line(envelope))
    with pytest.raises(VeraError) as error:
        relay.start()
    assert error.value.kind == "log_damaged"


@pytest.mark.slow
def test_lines_of_first_release_are_erased(tmp_path):
    directory, _ = copy_fixture("embedded", tmp_path)
    log_path = directory / "server" / "log.jsonl"
    envelopes = [parse_envelope(line) for line in log_path.read_bytes().splitlines()]
    with LocalRelay(directory / "server") as relay, Node(directory / "server") as root:
        assert root.join(relay.url).error is None
        for envelope in envelopes:
            signature = envelope.fields["sig"]
            assert len(list_files_with_text(directory, signature)) == 2
            assert root.erase(envelope.id).error is None
            assert list_files_with_text(directory, signature) == []
        assert summarize_report(root.verify()) == audit_as_member(relay, root) == (2, [], [])


@pytest.mark.slow
@pytest.mark.parametrize("is_private", [False, True])
def test_attachments_are_purged(team, tmp_path, is_private):
    author, reader = team.add_member("author"), team.add_member("reader")
    recipients = [reader.key] if is_private else []
    posted = author.post("see file", to=recipients, attachments=[(SECRET, SECRET.encode())])
    kept = author.post("other file", attachments=[("kept", b"kept")])
    [message, _] = reader.inbox().messages
    [blob] = list_blobs(reader.lookup.find_envelope(posted.id))
    assert reader.attachments.read_bytes(message.attachments[0].digest) == SECRET.encode()

    assert team.root.erase(posted.id).error is None

    with pytest.raises(VeraError):
        reader.attachments.read_bytes(message.attachments[0].digest)
    author.sync()
    reader.sync()
    assert list_files_with_text(tmp_path) == []
    assert [path for path in tmp_path.rglob("*") if blob.digest in path.name] == []
    [attachment] = reader.messages.read_message(kept.id).attachments
    assert reader.attachments.read_bytes(attachment.digest) == b"kept"


@pytest.mark.slow
def test_successor_erases_and_retired_key_does_not(team, tmp_path):
    author, idle = team.add_member("author"), team.add_member("idle")
    first, second = post_secret(author), post_secret(author)
    kept = author.lookup.find_envelope(author.post("kept").id)
    idle.sync()
    author.search("kept")
    author.erase(first.id)
    retired = Sender()
    retired.signer, retired.key = author.identity.signer, author.key
    author.keys.rotate()

    with Node(author.directory) as successor:
        assert successor.erase(second.id).error is None
    retired.continue_from(kept)
    idle.sync()
    import_envelopes(idle, [sign_erasure(retired, kept)])

    newcomer = team.add_member("newcomer")
    assert idle.lookup.find_envelope(kept.id)
    team.root.sync()
    assert list_files_with_text(tmp_path) == []
    assert summarize_report(newcomer.verify()) == audit_as_member(team.relay, idle) == (2, [], [])


@pytest.mark.slow
def test_newcomer_accepts_erasure_by_earlier_key_of_root(team):
    author = team.add_member("author")
    erased = post_secret(author)
    kept = author.lookup.find_envelope(author.post("kept").id)
    team.root.sync()
    last_record = team.root.lookup.find_envelope(team.root.post("before the erasure").id)
    retired = Sender()
    retired.signer, retired.key = team.root.identity.signer, team.root.key
    assert team.root.erase(erased.id).error is None
    team.root.keys.rotate()

    with Node(team.root.directory) as successor:
        team.root = successor
        newcomer = team.add_member("newcomer")
    assert summarize_report(newcomer.verify()) == audit_as_member(team.relay, newcomer) == INTACT

    retired.continue_from(last_record)
    import_envelopes(newcomer, [sign_erasure(retired, kept)])
    assert newcomer.lookup.find_envelope(kept.id)


@pytest.mark.slow
def test_erasure_during_streamed_page_raises_no_alarm(relay):
    author = Sender()
    envelopes = [author.sign_message("x" * 32_000) for _ in range(250)]
    upload_envelopes(relay, envelopes)
    with closing(HTTPConnection(urlsplit(relay.url).netloc, timeout=30)) as connection:
        connection.request("GET", "/log")
        response = connection.getresponse()
        upload_envelopes(relay, [sign_erasure(author, envelopes[-1])])
        # The page is either complete and as of its checkpoint, or visibly incomplete.
        with suppress(IncompleteRead, ConnectionError):
            assert response.read() == encode_ndjson(envelopes)


@pytest.mark.slow
def test_admin_confirms_erasure_of_allow_listed_author(team, node):
    author, newcomer = node("author"), node("newcomer")
    team.root.allow(author.key, Level.POSTER)
    author.join(team.relay.url)
    erased = author.erase(author.post(SECRET).id)
    error = newcomer.join(team.root.members.invite().link.text()).error
    assert error.kind == "unauthorized_tombstone"
    assert team.root.erase(erased.id).record.id != erased.record.id
    assert newcomer.sync().error is None


@pytest.mark.slow
def test_mirror_accepts_record_of_earlier_pull(relay, start_relay):
    mirror = start_relay("--open", "--mirror", relay.url, name="mirror")
    author = Sender()
    first, second = author.sign_messages(2)
    root = Sender("root")
    with Node(relay.directory) as server:
        server.trust.add_anchor("roots", root.key)
    record = sign_erasure(root, second)
    upload_envelopes(relay, [record])
    wait_until(lambda: record.line in send_request(mirror, "/log").body)
    marker = root.sign_message()  # The next pull starts after the cursor has been saved.
    upload_envelopes(relay, [marker])
    wait_until(lambda: marker.line in send_request(mirror, "/log").body)
    mirror.stop()
    upload_envelopes(relay, [first, second])
    wait_until(lambda: build_tombstone_line(second) in send_request(relay, "/log").body)

    mirror.start()
    for envelope in root.sign_messages(2):  # Each needs a pull of its own.
        upload_envelopes(relay, [envelope])
        wait_until(lambda line=envelope.line: line in send_request(mirror, "/log").body)
    assert list(mirror.directory.glob("relay/evidence/*")) == []


@pytest.mark.slow
def test_placeholder_purges_only_blobs_without_line(relay):
    author, malicious_sender = Sender("author"), Sender("malicious")
    kept, unsent = sign_attachment(author, b"kept"), sign_attachment(author, SECRET.encode())
    upload_envelopes(relay, [kept])
    assert upload_blob(relay, kept, b"kept").status == 201
    assert upload_blob(relay, unsent, SECRET.encode()).status == 201
    # This digest has the id of `kept`.
    false_record = sign_erasure(
        malicious_sender, malicious_sender.sign_message(), digest=kept.digest[:16] + bytes(16)
    )

    upload_envelopes(relay, [sign_erasure(author, unsent), false_record])

    assert list_files_with_text(relay.directory) == []
    assert download_blob(relay, kept.id, compute_sha256(b"kept")).body == b"kept"
