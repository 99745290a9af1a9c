import pytest

from vera.wire import keys


def test_signer_repr_omits_secret():
    signer = keys.Signer()
    assert repr(signer) == f"Signer({signer.key})"


@pytest.mark.parametrize(
    ("data", "text"), [(b"\xfb", "-w"), (b"\xff\xff", "__8"), (b"abc", "YWJj")]
)
def test_base64url_round_trips_without_padding(data, text):
    assert keys.encode_base64url(data) == text
    assert keys.decode_base64url(text) == data


def test_canonical_signature_is_decoded():
    assert keys.decode_signature("_" * 85 + "w") == b"\xff" * 64


@pytest.mark.parametrize(
    "value",
    [
        pytest.param("A" * 85 + "B", id="non-zero padding bits"),
        pytest.param("A" * 86 + "==", id="padded"),
        pytest.param("A" * 84 + "==", id="short with padding"),
        pytest.param("A" * 84, id="short"),
        pytest.param("/" + "A" * 85, id="standard alphabet"),
        pytest.param("\n" + "A" * 85, id="whitespace"),
        pytest.param("é" + "A" * 85, id="not ASCII"),
        pytest.param(b"A" * 86, id="bytes"),
    ],
)
def test_non_canonical_signature_is_rejected(value):
    assert keys.decode_signature(value) is None
