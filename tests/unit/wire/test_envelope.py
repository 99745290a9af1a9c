import json
from itertools import count

import pytest
import rfc8785
from hypothesis import given

from support.error_kinds import expect_error_kind
from support.fuzzing import build_nested_list, json_values
from support.peers import Sender
from vera import InputError, limits
from vera.text.formatting import MAX_TIMESTAMP_MS
from vera.wire import keys, proof_of_work
from vera.wire.canonical import encode_canonical, encode_javascript_order
from vera.wire.envelope import Draft, verify_envelope

LONGEST_TOPIC = "\U0001f600" * 32
LARGEST_BODY = "x" * (limits.MAX_BODY_BYTES - len('""'))


def build_line_of_size(size_bytes):
    sender = Sender()
    padding = "x" * (size_bytes - len(sender.sign_raw_fields(refs=[""], ts=1000)))
    # Stamps vary in length, so try timestamps until the size is exact.
    lines = (sender.sign_raw_fields(refs=[padding], ts=ts) for ts in range(1000, 2000))
    return next(line for line in lines if len(line) == size_bytes)


def build_line_with_stamp_length(length):
    envelope = Sender().sign_message()
    candidates = (str(number).zfill(length) for number in count())
    stamp = next(
        text for text in candidates if proof_of_work.is_stamped(envelope.signed_bytes, text)
    )
    return encode_canonical(envelope.fields | {"pow": stamp})


@given(json_values)
def test_any_body_survives_reencoding(body):
    envelope = Sender().sign_message(body)
    reencoded_line = json.dumps(dict(reversed(envelope.fields.items())), indent=3).encode()
    assert verify_envelope(reencoded_line).line == envelope.line
    assert encode_canonical(envelope.fields["body"]) == rfc8785.dumps(body)


def test_body_at_nesting_limit_is_accepted():
    body = build_nested_list(63)
    assert verify_envelope(Sender().sign_message(body).line).fields["body"] == body


def test_draft_over_nesting_limit_is_rejected():
    with pytest.raises(InputError, match="nested"):
        Draft("announce", None, build_nested_list(64))


def test_envelope_over_nesting_limit_is_rejected():
    line = Sender().sign_message(build_nested_list(63)).line
    with expect_error_kind("bad_shape"):
        verify_envelope(line.replace(b"[]]", b"[[]]]", 1))


def test_draft_at_size_limits_is_accepted():
    assert Draft("announce", LONGEST_TOPIC, LARGEST_BODY).body == LARGEST_BODY


def test_draft_over_body_limit_is_rejected():
    with pytest.raises(InputError, match="32,769 bytes"):
        Draft("announce", None, LARGEST_BODY + "x")


def test_draft_over_topic_limit_is_rejected():
    with pytest.raises(InputError, match="topic"):
        Draft("announce", LONGEST_TOPIC + "x", None)


def test_envelope_at_size_limit_is_accepted():
    line = build_line_of_size(limits.MAX_ENVELOPE_BYTES)
    assert verify_envelope(line).line == line


def test_envelope_over_size_limit_is_rejected():
    with expect_error_kind("too_large"):
        verify_envelope(build_line_of_size(limits.MAX_ENVELOPE_BYTES + 1))


@pytest.mark.parametrize("timestamp_ms", [0, MAX_TIMESTAMP_MS])
def test_timestamp_in_range_is_accepted(timestamp_ms):
    assert verify_envelope(Sender().sign_raw_fields(ts=timestamp_ms)).ts == timestamp_ms


@pytest.mark.parametrize("timestamp_ms", [-1, MAX_TIMESTAMP_MS + 1])
def test_timestamp_out_of_range_is_rejected(timestamp_ms):
    with expect_error_kind("bad_ts"):
        verify_envelope(Sender().sign_raw_fields(ts=timestamp_ms))


def test_stamp_at_length_limit_is_accepted():
    line = build_line_with_stamp_length(32)
    assert verify_envelope(line).line == line


def test_stamp_over_length_limit_is_rejected():
    with expect_error_kind("bad_pow"):
        verify_envelope(build_line_with_stamp_length(33))


@pytest.mark.parametrize(
    ("expires", "expected"), [(None, False), (5, False), (4, True), ("9", True)]
)
def test_expiry_is_compared_with_current_time(expires, expected):
    assert verify_envelope(Sender().sign_raw_fields(expires=expires)).is_expired(5) is expected


class TestJavaScriptKeyOrder:
    @pytest.fixture
    def signed_fields(self):
        fields = Sender().sign_message({"9": 1, "10": 2}).fields
        del fields["sig"], fields["pow"]
        return fields

    def build_line(self, signed_fields, stamp):
        signature = Sender().signer.sign(encode_javascript_order(signed_fields))
        return encode_canonical(
            signed_fields | {"sig": keys.encode_base64url(signature), "pow": stamp}
        )

    def test_signature_over_javascript_order_is_accepted(self, signed_fields):
        javascript_bytes = encode_javascript_order(signed_fields)
        line = self.build_line(signed_fields, proof_of_work.compute_stamp(javascript_bytes))
        assert verify_envelope(line).signed_bytes == javascript_bytes

    def test_stamp_over_other_key_order_is_rejected(self, signed_fields):
        javascript_bytes = encode_javascript_order(signed_fields)
        canonical_bytes = encode_canonical(signed_fields)
        stamp = next(
            candidate
            for candidate in map(str, count())
            if proof_of_work.is_stamped(canonical_bytes, candidate)
            and not proof_of_work.is_stamped(javascript_bytes, candidate)
        )
        with expect_error_kind("bad_pow"):
            verify_envelope(self.build_line(signed_fields, stamp))
