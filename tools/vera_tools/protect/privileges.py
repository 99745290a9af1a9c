"""Lets `sudo vera protect` write managed settings, and leave all other files to their user."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
lazy import pwd

from vera.errors import InputError

_ROOT_ID = 0


@contextmanager
def act_as_owner(directory: Path) -> Iterator[dict[str, str]]:
    """As root, take the effective ids of the owner of `directory`. Yield that user's environment.

    The hook runs as that user, and could not read an agent's key that root had created.
    """
    if os.geteuid() != _ROOT_ID or not directory.exists() or directory.stat().st_uid == _ROOT_ID:
        yield dict(os.environ)
        return
    status = directory.stat()
    variables = dict(os.environ)
    if "SUDO_UID" in variables:
        variables["HOME"] = pwd.getpwuid(status.st_uid).pw_dir
    with _use_effective_ids(status.st_uid, status.st_gid):
        for path in (os.__file__, __file__):
            if not os.access(path, os.R_OK, effective_ids=True):
                message = f"the owner of {directory} cannot read {path}, which the hook needs"
                raise InputError(message, "use an installation of vera that this user can run")
        yield variables


@contextmanager
def use_original_privileges(*, is_enabled: bool) -> Iterator[None]:
    """If `is_enabled`, suspend the effect of `act_as_owner`."""
    if not is_enabled or os.getuid() != _ROOT_ID or os.geteuid() == _ROOT_ID:
        yield
        return
    with _use_effective_ids(_ROOT_ID, os.getgid()):
        yield


@contextmanager
def _use_effective_ids(user_id: int, group_id: int) -> Iterator[None]:
    previous_ids = os.geteuid(), os.getegid()
    _set_effective_ids(user_id, group_id)
    try:
        yield
    finally:
        _set_effective_ids(*previous_ids)


def _set_effective_ids(user_id: int, group_id: int) -> None:
    os.seteuid(_ROOT_ID)  # Only root may change the group.
    os.setegid(group_id)
    os.seteuid(user_id)
