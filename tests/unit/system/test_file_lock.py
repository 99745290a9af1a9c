"""`acquire_file_lock`. Each call opens the file again, so one thread can contend with itself."""

import pytest

from vera import StoreError
from vera.system.files import acquire_file_lock


def test_lock_is_refused_until_it_is_released(tmp_path):
    lock_path = tmp_path / "missing" / "lock"
    with acquire_file_lock(lock_path):
        with pytest.raises(StoreError) as raised, acquire_file_lock(lock_path, 0):
            pass
        assert raised.value.kind == "locked"
    with acquire_file_lock(lock_path, 0):
        pass


def test_exception_releases_lock(tmp_path):
    with pytest.raises(KeyError), acquire_file_lock(tmp_path / "lock"):
        raise KeyError
    with acquire_file_lock(tmp_path / "lock", 0):
        pass


def test_symbolic_link_is_not_followed(tmp_path):
    (tmp_path / "lock").symlink_to(tmp_path / "target")
    with pytest.raises(OSError, match="symbolic link"), acquire_file_lock(tmp_path / "lock"):
        pass
    assert not (tmp_path / "target").exists()
