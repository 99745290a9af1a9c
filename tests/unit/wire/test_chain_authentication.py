"""One valid signature authenticates the earlier envelopes that `prev` links to it."""

from unittest.mock import Mock

import pytest

from support.peers import Sender, forge_envelope
from vera.log.ingest import find_forged_envelopes
from vera.wire import keys
from vera.wire.envelope import verify_envelope


def test_signatures_are_verified_only_for_chain_tip_or_record(monkeypatch):
    sender = Sender()
    earlier_messages = sender.sign_messages(5)
    record = sender.sign_message(topic="vera/x")
    later_messages = sender.sign_messages(5)
    is_signed_spy = Mock(wraps=keys.is_signed)
    monkeypatch.setattr(keys, "is_signed", is_signed_spy)

    envelopes = [*earlier_messages, record, *later_messages]
    assert find_forged_envelopes(envelopes[::-1]) == set()
    verified_messages = {call.args[1] for call in is_signed_spy.call_args_list}
    assert verified_messages == {record.signed_bytes, later_messages[-1].signed_bytes}


@pytest.mark.parametrize("index", range(5))
def test_only_forged_envelope_in_chain_is_rejected(index):
    envelopes = Sender().sign_messages(5)
    envelopes[index] = forge_envelope(envelopes[index], body="forged")
    assert find_forged_envelopes(envelopes) == {envelopes[index]}


def test_forged_envelope_does_not_authenticate_its_predecessor():
    first, second, third = Sender().sign_messages(3)
    forged_second = forge_envelope(second, body="forged")
    forged_third = forge_envelope(third, prev=forged_second.link)
    assert find_forged_envelopes([first, forged_second, forged_third]) == {
        forged_second,
        forged_third,
    }


def test_envelope_does_not_authenticate_other_sender():
    forged = forge_envelope(Sender("victim").sign_message(), body="forged")
    successor = verify_envelope(Sender("other").sign_raw_fields(seq=2, prev=forged.link))
    assert find_forged_envelopes([forged, successor]) == {forged}
