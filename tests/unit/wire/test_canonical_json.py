import random
from itertools import combinations

import rfc8785
from hypothesis import given

from support.fuzzing import json_values
from vera.wire.canonical import encode_canonical


@given(json_values)
def test_encoding_matches_rfc_8785(value):
    assert encode_canonical(value) == rfc8785.dumps(value)


def test_float_encoding_matches_rfc_8785():
    rng = random.Random(8785)
    random_floats = [rng.uniform(-10, 10) * 10.0 ** rng.randint(-8, 18) for _ in range(20_000)]
    rounded_floats = [round(number, 2) for number in random_floats[:2000]]
    boundary_floats = [1e-4, 1e-5, 1e15 - 0.125, -0.0]
    for number in random_floats + rounded_floats + boundary_floats:
        assert encode_canonical(number) == rfc8785.dumps(number)


def test_key_order_matches_rfc_8785():
    object_keys = ["z", "é", "\ud7ff", "\ue000", "\uff01", "😀", "٣", "a😀", "a\uff01"]
    for key_pair in combinations(object_keys, 2):
        value = dict.fromkeys(key_pair)
        assert encode_canonical(value) == rfc8785.dumps(value)
