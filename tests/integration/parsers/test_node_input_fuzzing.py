"""Fuzzes the parsers whose input comes from, or is used by, a running node."""

import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.fuzzing import (
    build_fuzz_settings,
    encode_with_surrogates,
    mutate_document,
    mutate_text,
)
from support.gates import GateHarness
from vera import InputError
from vera.system.clock import get_time_ms
from vera_recount import recount


@pytest.mark.slow
def test_mutated_trail_is_invalid_or_gives_same_report(ops):
    gate = GateHarness(ops)
    proposal = gate.approve_call(n=1)
    assert gate.attempt_call(n=1) == "ran"
    trail_text = json.dumps(ops.gate.trails.export_trail(proposal))
    recount_time_ms = get_time_ms()

    def recount_trail(text):
        content = encode_with_surrogates(text)
        return recount(content, ops.id, rule="deploy", gate=ops.gate.key, at=recount_time_ms)

    original_report = recount_trail(trail_text)
    assert original_report["valid"]

    @build_fuzz_settings(60)
    @given(mutate_document(json.loads(trail_text)).map(json.dumps) | mutate_text(trail_text))
    def fuzz_recount(text):
        report = recount_trail(text)
        assert not report["valid"] or report == original_report

    fuzz_recount()


def test_search_query_is_not_interpreted_as_fts_syntax(node):
    reader = node()
    reader.post("build green")

    @build_fuzz_settings(60)
    @given(mutate_text('"build green" AND NEAR(a b) public:x* -é 日本') | st.text())
    def fuzz_search(query):
        with suppress(InputError):
            assert reader.search(f"absent {query}", offline=True).messages == []

    fuzz_search()
