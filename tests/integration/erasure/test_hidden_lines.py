"""A relay that serves a tombstone without a valid erasure record."""

import pytest

from support.erasure import SECRET, build_tombstone_line, sign_erasure, summarize_report
from support.error_kinds import expect_error_kind
from support.malicious_relay import MaliciousRelay
from support.peers import Sender, forge_envelope, list_bodies, send_request, upload_envelopes
from support.polling import wait_until
from vera import Level, Refused
from vera.audit import AuditOptions, audit_relays
from vera.wire.tombstone import Target, parse_tombstone

pytestmark = pytest.mark.slow


@pytest.fixture
def stub(cleanup):
    return cleanup.enter_context(MaliciousRelay())


@pytest.fixture
def root():
    return Sender("root")


@pytest.fixture
def envelope():
    return Sender("author").sign_message(SECRET)


def hide_envelope(envelope, **false_claims):
    return parse_tombstone(build_tombstone_line(envelope, **false_claims))


def audit_stub(stub, root):
    options = AuditOptions(roots=frozenset([root.key]))
    return summarize_report(audit_relays(stub.url, options=options).report)


def test_admin_record_after_tombstone_is_accepted(stub, root, envelope, node):
    stub.log = [hide_envelope(envelope), sign_erasure(root, envelope)]
    assert node().join(stub.url, root=root.key).error is None
    assert audit_stub(stub, root) == (1, [], [])


@pytest.mark.parametrize("record_kind", ["none", "other member", "other leaf", "forged"])
def test_tombstone_without_valid_record_is_alarm(stub, root, envelope, node, record_kind):
    stub.log = [hide_envelope(envelope)]
    if record_kind == "other member":
        stub.log.append(sign_erasure(Sender("other"), envelope))
    elif record_kind == "other leaf":
        erased = Sender("other").sign_message()
        stub.log = [hide_envelope(envelope, **hide_envelope(erased).target._asdict())]
        stub.log.append(sign_erasure(root, erased))
    elif record_kind == "forged":
        stub.log.append(forge_envelope(sign_erasure(Sender(), envelope), **{"from": root.key}))
    newcomer = node()
    assert newcomer.join(stub.url, root=root.key).error.kind == "unauthorized_tombstone"
    assert newcomer.sync().error.kind == "unauthorized_tombstone"
    assert newcomer.verify().ok
    assert "unauthorized_tombstone" in audit_stub(stub, root)[1]


def test_relay_cannot_pose_as_author(stub, root, envelope, node):
    non_member = Sender("non-member")
    non_member.sign_message()
    record = sign_erasure(non_member, envelope, sender=non_member.key)
    stub.log = [hide_envelope(envelope, sender=non_member.key), record]
    assert node().join(stub.url, root=root.key).error.kind == "unauthorized_tombstone"
    assert "unconfirmed_erasure" in audit_stub(stub, root)[2]


def test_alarm_ends_when_line_returns(stub, envelope, node):
    reader = node()
    reader.allow(envelope.sender, Level.POSTER)
    stub.log = [hide_envelope(envelope)]
    assert reader.join(stub.url).error.kind == "unauthorized_tombstone"
    stub.log = [envelope]
    assert list_bodies(reader.inbox()) == [SECRET]


def test_record_after_last_page_is_fetched(stub, root, envelope, node):
    record = sign_erasure(root, envelope)

    def erase_after_page(lines):
        stub.log[1:] = [record]
        return lines

    stub.log = [hide_envelope(envelope)]
    stub.transform_page = erase_after_page
    assert node().join(stub.url, root=root.key).error is None


def test_relay_that_keeps_line_is_reported(stub, node):
    author = node()
    author.join(stub.url)
    posted = author.post(SECRET)
    erased = author.erase(posted.id)
    assert (erased.error.kind, erased.unconfirmed_relays) == ("not_erased", (stub.url,))
    assert summarize_report(audit_relays(stub.url).report) == (0, [], ["not_erased"])


def test_mirror_stops_at_tombstone_without_record(stub, envelope, start_relay):
    stub.log = [hide_envelope(envelope)]
    mirror = start_relay("--open", "--mirror", stub.url)
    wait_until(lambda: any(mirror.directory.glob("relay/evidence/unauthorized_tombstone-*")))
    assert send_request(mirror, "/log").body == b""


def test_admin_with_hidden_line_does_not_confirm_false_record(relay, envelope, node):
    admin = node("server")
    upload_envelopes(relay, [envelope])
    malicious_sender = Sender("malicious")
    false_claims = Target.from_envelope(malicious_sender.sign_message())._asdict()
    upload_envelopes(relay, [sign_erasure(malicious_sender, envelope, **false_claims)])
    with expect_error_kind("false_erasure", Refused):
        admin.erase(Target(**false_claims).id)
