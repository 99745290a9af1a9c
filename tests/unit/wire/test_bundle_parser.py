import json

from hypothesis import given
from hypothesis import strategies as st

from support.error_kinds import expect_error_kind
from support.fuzzing import json_keys, json_values
from vera import limits
from vera.wire.bundle import BundleParser

message_lists = st.lists(st.dictionaries(json_keys, json_values, max_size=3), max_size=4)


@given(message_lists, st.integers(1, 40))
def test_result_is_independent_of_chunk_size(messages, chunk_size):
    document = {"x": {"messages": [{}]}, "messages": messages, "v": 1}
    content = json.dumps(document, indent=1).encode()
    offsets = range(0, len(content), chunk_size)
    parser = BundleParser(content[offset : offset + chunk_size] for offset in offsets)
    assert [json.loads(element) for element in parser] == messages
    assert parser.parse_remainder() == document | {"messages": []}


def test_scalar_in_top_level_array_is_yielded():
    assert list(BundleParser([b'[{"a": 1}, 2, {}]'])) == [b'{"a": 1}', b"2", b"{}"]


def test_truncated_document_is_rejected():
    parser = BundleParser([b"[{}, {"])
    assert list(parser) == [b"{}"]
    with expect_error_kind("bad_json"):
        parser.parse_remainder()


def test_unterminated_string_over_buffer_limit_is_rejected():
    with expect_error_kind("too_large"):
        list(BundleParser([b'["' + b"x" * limits.MAX_SMALL_RESPONSE_BYTES]))
