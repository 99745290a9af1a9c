"""Asserts the `kind` of a raised error."""

import pytest

from vera.errors import Invalid


def expect_error_kind(kind, error_type=Invalid):
    """Like `pytest.raises(error_type)`, but the error must also have this `kind`."""
    return pytest.raises(error_type, check=lambda error: error.kind == kind)
