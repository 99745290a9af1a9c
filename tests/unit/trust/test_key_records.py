import pytest

from vera.errors import Invalid
from vera.trust.key_records import AcceptedTip, KeyRecord, sign_key_record, verify_key_record
from vera.wire.keys import Signer

OLD, NEW, RECOVERY, OTHER = (Signer(bytes([index]) * 32) for index in range(4))
TIP = AcceptedTip(OLD.key, 3, "a" * 64)
ROTATION = KeyRecord("rotate", OLD.key, OLD.key, NEW.key, RECOVERY.key, 0, (TIP,))
COMMITMENT = KeyRecord("commit", OLD.key, OLD.key, OLD.key, RECOVERY.key, roots=(OTHER.key,))
RECOVERY_RECORD = KeyRecord("recover", OLD.key, RECOVERY.key, NEW.key, RECOVERY.key, 1, (TIP,))
RECORDS = [ROTATION, COMMITMENT, RECOVERY_RECORD]


def sign_record(record):
    signers = [
        signer for signer in (OLD, NEW, RECOVERY, OTHER) if signer.key in record.signing_keys
    ]
    return sign_key_record(record, signers)


@pytest.mark.parametrize("record", RECORDS)
def test_signed_record_verifies(record):
    assert verify_key_record(sign_record(record)) == record


@pytest.mark.parametrize("record", RECORDS)
def test_each_signature_is_required(record):
    document = sign_record(record)
    first_key, second_key = document["sigs"]
    for signatures in (
        {first_key: document["sigs"][first_key]},
        {second_key: document["sigs"][second_key]},
        dict.fromkeys(document["sigs"], document["sigs"][first_key]),
        dict.fromkeys(document["sigs"], document["sigs"][second_key]),
    ):
        with pytest.raises(Invalid):
            verify_key_record(document | {"sigs": signatures})


@pytest.mark.parametrize("record", RECORDS)
@pytest.mark.parametrize("value", [None, True, 7, "commit", OTHER.key, [[]], [OLD.key], {"a": 1}])
def test_changed_field_is_refused(record, value):
    document = sign_record(record)
    for name in (*document, "extra"):
        if document.get(name, "absent") != value or value is True:
            with pytest.raises(Invalid):
                verify_key_record(document | {name: value})


@pytest.mark.parametrize(
    "record",
    [
        ROTATION._replace(successor=OLD.key),
        ROTATION._replace(tips=(TIP._replace(key=OTHER.key),)),
        COMMITMENT._replace(successor=NEW.key),
        COMMITMENT._replace(recovery_key=OLD.key),
        COMMITMENT._replace(recovery_key=None),
        RECOVERY_RECORD._replace(counter=0),
    ],
)
def test_record_that_does_not_fit_its_type_is_refused(record):
    with pytest.raises(Invalid, match="not well-formed"):
        verify_key_record(sign_record(record))
