"""The state in a relay's directory that records which store has its log."""

from pathlib import Path

from vera.directory.node_directory import NodeDirectory
from vera.errors import Refused
from vera.system import files
from vera_relay.storage.embedded import EmbeddedLog

# While this file exists, the directory's own log must not be served: one key would sign two logs.
_DATABASE_MARKER = "in-database"


def has_database_marker(relay_directory: Path) -> bool:
    return (relay_directory / _DATABASE_MARKER).exists()


def create_database_marker(relay_directory: Path) -> None:
    files.replace_file(relay_directory / _DATABASE_MARKER, b"")


def delete_database_marker(relay_directory: Path) -> None:
    (relay_directory / _DATABASE_MARKER).unlink()


def has_embedded_lines(relay_directory: Path) -> bool:
    log_path = relay_directory / "log.jsonl"
    return log_path.exists() and log_path.stat().st_size > 0


def open_embedded_log(relay_directory: Path) -> EmbeddedLog:
    if has_database_marker(relay_directory):
        hint = "add --database URL, or bring it back with `vera move-relay --from-database URL`"
        raise Refused("this relay's log is in a database", hint, kind="moved")
    return EmbeddedLog(relay_directory)


def adopt_database_roots(
    node_directory: NodeDirectory, database_roots: list[str], *, allow_mismatch: bool = False
) -> None:
    """Make a directory without trust anchors trust `database_roots`, as all processes must.

    Unless `allow_mismatch` is set, raises `Refused` if the directory trusts other roots instead.
    """
    local_roots = node_directory.trust_files.anchors.read().roots
    if not local_roots:
        for key in database_roots:
            node_directory.trust_files.add_trust_anchor("roots", key)
    elif not allow_mismatch and not local_roots.issuperset(database_roots):
        raise Refused(
            f"the database's root is {database_roots[0]}, and this directory trusts another",
            "use another --dir; or, to change it for every process, add --root",
        )
