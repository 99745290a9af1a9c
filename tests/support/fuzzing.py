"""Hypothesis strategies and mutations that turn valid input into malformed input.

The environment variable `FUZZ_FACTOR` multiplies the number of random examples.
"""

import json
import os
import re
from collections.abc import Callable
from copy import deepcopy
from itertools import islice, product
from typing import NamedTuple

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from vera.errors import VeraError

_EXAMPLE_FACTOR = int(os.environ.get("FUZZ_FACTOR", "1"))
_REPETITION_COUNT = 2000


class ParserCase(NamedTuple):
    parse_text: Callable
    valid_text: str
    generate_mutations: Callable | None = None


def fuzz_parser(case, example_count, mutation_step):
    """Parse mutations of `case.valid_text`, and return how many raised a `VeraError`.

    Any other exception propagates. pytest's timeout detects a parser that does not return.
    """
    case.parse_text(case.valid_text)
    error_messages = []

    def try_parse(text):
        try:
            case.parse_text(text)
        except VeraError as error:
            # Encoding fails if the message has a lone surrogate, which cannot be printed.
            error_messages.append(error.message.encode())

    @build_fuzz_settings(example_count)
    @given(mutate_text(case.valid_text))
    def parse_random_mutation(text):
        try_parse(text)

    parse_random_mutation()
    if case.generate_mutations:
        for text in islice(case.generate_mutations(case.valid_text), 0, None, mutation_step):
            try_parse(text)
    return len(error_messages)


def build_fuzz_settings(example_count):
    max_examples = example_count * _EXAMPLE_FACTOR
    return settings(max_examples=max_examples, suppress_health_check=list(HealthCheck))


def build_nested_list(depth):
    return json.loads("[" * depth + "]" * depth)


def encode_with_surrogates(text):
    return text.encode(errors="surrogatepass")


json_keys = st.text(max_size=4) | st.sampled_from(
    ["9", "10", "01", "\uff5e", "\U0001f600", "]", '\\"']
)
json_values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**53) + 1, 2**53 - 1)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(),
    lambda child: st.lists(child, max_size=4) | st.dictionaries(json_keys, child, max_size=4),
    max_leaves=12,
)

_DELETE = object()
_EDGE_CASE_JSON_VALUES = [
    *(_DELETE, None, True, False),
    *(0, -1, 1, 1.0, 0.5, -0.0, 2**53, 2**63, 2**64, 10**400, 1e308, float("nan")),
    *("", "x", "0", "1/0", "\ud800", "\x00", "\u0663", "0" * 64, "A" * 43, "x" * 70_000),
    *([], {}, [None], [[]], {"": {}}, build_nested_list(71)),
]
_EDGE_CASE_SUBSTRINGS = [
    *"\n\r\t\x00 \"'\\[]{}:,.=+-#@/%*0\u2014\u0663\u00b2\ufeff\udc80",
    *("\n\n", "\\ud800", "1e999", "nan", "null", "9" * 400, "9" * 5000, "[" * 2000),
]
_EDGE_CASE_TOML_VALUES = [
    *("0", "-1", "1.5", "nan", "inf", "1e999", "1e99999999999999999999", "true", "[]", "[[]]"),
    "[" * 100 + "]" * 100,
    ("{" + "a." * 60 + "a = ") * 50 + "1" + "}" * 50,
    *("{}", '""', '"1/0"', '"\\u0000"', "2027-01-01", "9" * 400, "0x" + "f" * 5000),
]
_TOML_VALUE_PATTERN = re.compile(r'= ("[^"]*"|[\w.]+|\[.*?\])')


@st.composite
def mutate_text(draw, text):
    """A strategy for `text` with up to three substrings replaced, duplicated or deleted."""
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.sampled_from(range(len(text) + 1)))
        end = start + draw(st.sampled_from([0, 1, 1, 4, 40, len(text)]))
        replacements = ["", text[start:end] * 2, *_EDGE_CASE_SUBSTRINGS]
        replacement = draw(st.sampled_from(replacements) | st.text(max_size=3))
        text = text[:start] + replacement + text[end:]
    return text


def mutate_document(document):
    """A strategy for `document` with one value deleted or replaced by an edge case."""
    paths = st.sampled_from(list(_iterate_paths(document)))
    values = st.sampled_from(_EDGE_CASE_JSON_VALUES)
    return st.builds(_replace_at_path, st.just(document), paths, values)


def generate_json_mutations(text):
    """Yield `text` with each of its values, at any depth, replaced by each edge case."""
    document = json.loads(text)
    for path, value in product(_iterate_paths(document), _EDGE_CASE_JSON_VALUES):
        yield json.dumps(_replace_at_path(document, path, value))


def generate_toml_mutations(text):
    """Yield `text` with each of its values replaced by each edge case."""
    for match, value in product(_TOML_VALUE_PATTERN.finditer(text), _EDGE_CASE_TOML_VALUES):
        yield text[: match.start(1)] + value + text[match.end(1) :]


def generate_token_mutations(text):
    """Yield `text` cut before each token, without that token, and with it repeated many times."""
    for match in re.finditer(r"\w+ ?|\$[({]|\W", text):
        prefix, suffix = text[: match.start()], text[match.end() :]
        yield prefix
        yield prefix + suffix
        yield prefix + match[0] * _REPETITION_COUNT + suffix


def _iterate_paths(value):
    if isinstance(value, dict):
        children = value.items()
    elif isinstance(value, list):
        children = enumerate(value)
    else:
        return
    for key, child in children:
        yield (key,)
        for child_path in _iterate_paths(child):
            yield (key, *child_path)


def _replace_at_path(document, path, value):
    document_copy = deepcopy(document)
    *parent_keys, last_key = path
    parent = document_copy
    for key in parent_keys:
        parent = parent[key]
    if value is _DELETE:
        del parent[last_key]
    else:
        parent[last_key] = value
    return document_copy
