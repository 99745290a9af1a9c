"""The order of the enforcer's operations, and its result when one of them fails."""

from contextlib import contextmanager

import pytest

from vera import Unreachable
from vera.capability.caller_token import sign_caller_token
from vera.capability.enforcer import Enforcer
from vera.capability.model import CallRequest, Capability, CapabilityLink
from vera.capability.reasons import DenialReason
from vera.wire.keys import Signer

CALLER = Signer(bytes(32))
CAPABILITY = Capability("id", CALLER.key, "gate", "bundle", "send", (), expires=100, uses=1)
REQUEST = CallRequest("id", "send", {}, sign_caller_token(CALLER, "gate", 100))


class RecordingStore:
    """Appends each operation to `operations`, then raises its entry in `errors`, if any."""

    audience = "gate"
    bundle = "bundle"

    def __init__(self):
        self.operations = []
        self.errors = {}
        self.is_view_current = True
        self.revoked_after = None

    def record_operation(self, name):
        self.operations.append(name)
        if name in self.errors:
            raise self.errors[name]

    def get_time(self):
        if "clock" in self.errors:
            raise self.errors["clock"]
        return 0

    def load_chain(self, request, before_receipt=None):
        self.record_operation("load")
        return [CapabilityLink(CAPABILITY, is_revoked=self.revoked_after in self.operations)]

    def is_current(self):
        return self.is_view_current

    def refresh_view(self):
        self.record_operation("refresh")

    @contextmanager
    def acquire_lock(self):
        self.record_operation("lock")
        yield
        self.record_operation("unlock")

    def sign_receipt(self, result):
        self.record_operation(f"sign {result.event}")
        return f"digest of {result.event}"

    def publish_record(self, digest):
        self.record_operation("publish")


@pytest.fixture
def store():
    return RecordingStore()


def test_start_follows_specified_order(store):
    result = Enforcer(store).start_call(REQUEST, lambda: store.record_operation("precondition"))
    assert result.event == "started"
    assert store.operations == [
        "load",
        "lock",
        "refresh",
        "load",
        "sign started",
        "publish",
        "load",
        "precondition",
        "unlock",
    ]


@pytest.mark.parametrize(
    ("operation", "error", "expected_event", "expected_reason"),
    [
        ("clock", OSError(), "denied", "trusted_time_unavailable"),
        ("load", KeyError(), "denied", "enforcer_error"),
        ("lock", OSError(), "denied", "enforcer_error"),
        ("refresh", Unreachable("no route"), "denied", "stale_view"),
        ("sign started", OSError(), "denied", "enforcer_error"),
        ("publish", Unreachable("no route"), "not_run", "stale_view"),
    ],
)
def test_store_failure_prevents_call(store, operation, error, expected_event, expected_reason):
    store.errors[operation] = error
    result = Enforcer(store).start_call(REQUEST)
    assert not result.is_allowed
    assert result.event == expected_event
    assert result.reason == expected_reason


@pytest.mark.parametrize(
    ("operation", "expected_event"), [("refresh", "denied"), ("publish", "not_run")]
)
def test_revocation_during_start_prevents_call(store, operation, expected_event):
    store.revoked_after = operation
    result = Enforcer(store).start_call(REQUEST)
    assert result.event == expected_event
    assert result.reason == "revoked_at_effect_time"


def test_failed_precondition_releases_started_receipt(store):
    result = Enforcer(store).start_call(REQUEST, lambda: DenialReason.CANCELLED)
    assert result.event == "not_run"
    assert result.reason == "cancelled"
    assert result.started_receipt == "digest of started"


def test_outdated_view_prevents_call(store):
    store.is_view_current = False
    assert Enforcer(store).start_call(REQUEST).reason == "stale_view"


def test_denial_keeps_its_reason_if_receipt_cannot_be_signed(store):
    store.revoked_after = "load"
    store.errors["sign denied"] = OSError()
    result = Enforcer(store).start_call(REQUEST)
    assert result.reason == "revoked_at_effect_time"
    assert result.receipt is None


def test_preview_only_loads_chain(store):
    assert Enforcer(store).preview_call(REQUEST) == "allowed"
    assert store.operations == ["load"]
