import pytest

from support.peers import Sender
from vera.wire.multipart import assemble_document, build_part_drafts
from vera.wire.validators import compute_digest

# The opening quote shifts the two-byte characters, so that one spans a part boundary.
DOCUMENT = "é" * 10_000
DIGEST = compute_digest(DOCUMENT)


def sign_parts(sender_name, **overrides):
    sender = Sender(sender_name)
    drafts = build_part_drafts(DOCUMENT)
    return [sender.sign_message(draft.body | overrides, draft.topic) for draft in drafts]


def test_document_is_assembled_from_parts_in_any_order():
    first, second = sign_parts("author")
    assert assemble_document(DIGEST, [second, first]) == DOCUMENT


def test_parts_from_different_senders_are_not_combined():
    assert assemble_document(DIGEST, [sign_parts("author")[0], sign_parts("other")[1]]) is None


@pytest.mark.parametrize(
    "overrides", [{"text": "1"}, {"text": "{"}, {"text": 1}, {"part": 2}, {"digest": "0" * 64}]
)
def test_invalid_parts_are_ignored(overrides):
    invalid_parts = sign_parts("other", **overrides)
    assert assemble_document(DIGEST, invalid_parts) is None
    assert assemble_document(DIGEST, invalid_parts + sign_parts("author")) == DOCUMENT
