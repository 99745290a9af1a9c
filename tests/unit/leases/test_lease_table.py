"""The table of leases and the relay's decisions, on a log in a directory and a chosen clock."""

from contextlib import closing
from dataclasses import replace

import pytest

from support.error_kinds import expect_error_kind
from vera import Refused, limits
from vera.leases.arbitration import decide_request
from vera.leases.records import LeaseRequest, verify_request
from vera.leases.table import LeaseTable
from vera.log.store import Store
from vera.wire.envelope import sign_draft
from vera.wire.keys import Signer

RELAY, ANA, BEN = (Signer(bytes([index] * 32)) for index in range(3))
START_MS = 1_800_000_000_000


class Arbiter:
    def __init__(self, store, policy):
        self.store = store
        self.policy = policy
        self.table = LeaseTable(store, RELAY.key)
        self.envelopes = []

    def submit(self, signer, action, resource, now=START_MS, ttl=None):
        request = LeaseRequest(RELAY.key, signer.key, action, resource, ttl, None, now)
        request = request.sign_with(signer)
        self.table.read_new_records()
        lease = decide_request(request, self.table, self.policy, now)
        link = self.envelopes[-1].link if self.envelopes else None
        draft = self.table.build_draft(request, lease, now)
        self.envelopes.append(sign_draft(draft, RELAY, len(self.envelopes) + 1, link, now))
        self.store.append_envelopes(self.envelopes[-1:])
        return lease

    def read_cold(self, now=START_MS):
        table = LeaseTable(self.store, RELAY.key)
        table.read_new_records()
        return table.list_leases(self.policy, now)


@pytest.fixture
def create_arbiter(tmp_path, cleanup, node):
    def create(name="log"):
        (tmp_path / name).mkdir()
        store = cleanup.enter_context(closing(Store(tmp_path / name, None)))
        return Arbiter(store, node().trust.get_policy())

    return create


def test_lease_ends_exactly_at_its_expiry(create_arbiter):
    arbiter = create_arbiter()
    first = arbiter.submit(ANA, "acquire", "a", ttl=1000)
    renewed = arbiter.submit(ANA, "renew", "a", START_MS + 999)
    assert renewed == replace(first, expires=START_MS + 1999)
    with expect_error_kind("lease_taken", Refused):
        arbiter.submit(BEN, "acquire", "a", START_MS + 1998)
    with expect_error_kind("lease_not_held", Refused):
        arbiter.submit(ANA, "renew", "a", START_MS + 1999)
    assert arbiter.submit(BEN, "acquire", "a", START_MS + 1999).fencing_token > first.fencing_token


def test_fencing_token_grows_when_clock_goes_back(create_arbiter):
    arbiter = create_arbiter()
    first = arbiter.submit(ANA, "acquire", "a")
    assert arbiter.submit(ANA, "acquire", "b", START_MS - 5000).fencing_token > first.fencing_token


def test_records_uploaded_after_later_grant_have_no_effect(create_arbiter):
    original, restored = create_arbiter(), create_arbiter("restored")
    original.submit(ANA, "acquire", "a")
    current = restored.submit(BEN, "acquire", "a", START_MS + 5000)
    restored.store.append_envelopes(original.envelopes)
    original.store.append_envelopes(restored.envelopes)
    assert original.read_cold() == restored.read_cold() == [current]


@pytest.mark.slow
def test_cold_read_does_not_grow_with_history(create_arbiter, monkeypatch):
    arbiter = create_arbiter()
    oldest = arbiter.submit(BEN, "acquire", "b")
    for _ in range(60):
        lease = arbiter.submit(ANA, "acquire", "a")
        assert arbiter.read_cold() == [oldest, lease]
        arbiter.submit(ANA, "release", "a")
    entries = []
    read_envelope = arbiter.store.read_envelope
    monkeypatch.setattr(
        arbiter.store, "read_envelope", lambda entry: entries.append(entry) or read_envelope(entry)
    )
    assert arbiter.read_cold() == [oldest]
    assert len(entries) < 40


@pytest.mark.parametrize("limit_name", ["MAX_LEASES", "MAX_LEASES_PER_KEY"])
def test_number_of_leases_is_limited(create_arbiter, monkeypatch, limit_name):
    monkeypatch.setattr(limits, limit_name, 1)
    arbiter = create_arbiter()
    arbiter.submit(ANA, "acquire", "a")
    with expect_error_kind("too_many_leases", Refused):
        arbiter.submit(ANA, "acquire", "b")


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        ({"key": BEN.key}, "bad_sig"),
        ({"resource": "b"}, "bad_sig"),
        ({"ttl": 2000}, "bad_sig"),
        ({"ttl": limits.MAX_LEASE_MS + 1}, "ill_formed"),
        ({"resource": "../a"}, "ill_formed"),
        ({"action": ["acquire"]}, "ill_formed"),
        ({"extra": 1}, "ill_formed"),
    ],
)
def test_changed_request_is_invalid(change, kind):
    request = LeaseRequest(RELAY.key, ANA.key, "acquire", "a", None, None, 1).sign_with(ANA)
    assert verify_request(request.to_json()) == request
    with expect_error_kind(kind):
        verify_request(request.to_json() | change)
