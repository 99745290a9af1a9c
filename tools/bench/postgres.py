"""A PostgreSQL server in a temporary directory, for the benchmarks and the tests."""

import itertools
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path
from typing import Self

_DEBIAN_INSTALL_DIRECTORY = Path("/usr/lib/postgresql")


def find_free_port() -> int:
    """Return a loopback TCP port that is not in use."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        _, port = listener.getsockname()
    return int(port)


class LocalPostgres:
    """A server that starts when it is constructed, and is deleted when its context exits."""

    def __init__(self, primary: LocalPostgres | None = None) -> None:
        """With `primary`, the server is a streaming standby of it."""
        self.port = find_free_port()
        self._directory = Path(tempfile.mkdtemp(prefix="vera-postgres-"))
        self.data_directory = self._directory / "data"
        self._database_numbers = itertools.count()
        # PostgreSQL refuses to run as root.
        is_root = hasattr(os, "geteuid") and os.geteuid() == 0
        self._system_user = "postgres" if is_root else None
        if self._system_user is not None:
            shutil.chown(self._directory, self._system_user)
        if primary is None:
            self._run_program("initdb", "--no-sync", "--auth=trust", "--username=vera", "data")
        else:
            options = ("--no-sync", "--checkpoint=fast", "--write-recovery-conf")
            self._run_program("pg_basebackup", *primary._get_client_options(), *options, "-Ddata")
        self.start()

    @staticmethod
    def find_program_directory() -> Path | None:
        """Return the directory of PostgreSQL's programs, or None if it is not installed."""
        initdb_path: str | Path | None = shutil.which("initdb")
        if initdb_path is None:
            initdb_path = min(_DEBIAN_INSTALL_DIRECTORY.glob("*/bin/initdb"), default=None)
        if initdb_path is None:
            return None
        return Path(initdb_path).resolve().parent

    def start(self) -> None:
        options = f"-p {self.port} -h 127.0.0.1 -k ''"
        try:
            self._run_program("pg_ctl", "start", "-D", "data", "-l", "server.log", "-o", options)
        except subprocess.CalledProcessError as error:
            error.add_note((self._directory / "server.log").read_text())
            raise

    def stop(self) -> None:
        """Stop the server without a clean shutdown, as in a crash."""
        if (self.data_directory / "postmaster.pid").exists():
            self._run_program("pg_ctl", "stop", "-D", "data", "-m", "immediate")

    def promote_standby(self) -> None:
        self._run_program("pg_ctl", "promote", "-D", "data")

    def create_database(self) -> str:
        """Create an empty database, and return its URL."""
        name = f"relay{next(self._database_numbers)}"
        self.execute_sql("postgres", f"CREATE DATABASE {name}")
        return f"postgresql://vera@127.0.0.1:{self.port}/{name}"

    def execute_sql(self, database: str, statement: str) -> str:
        """Execute `statement` in `database`, which is a name or a URL, and return its rows."""
        options = (*self._get_client_options(), "-d", database)
        return self._run_program("psql", "-XAt", *options, "-c", statement).strip()

    def _get_client_options(self) -> tuple[str, ...]:
        return ("-h", "127.0.0.1", "-p", str(self.port), "-U", "vera")

    def _run_program(self, program: str, *arguments: str) -> str:
        program_directory = self.find_program_directory()
        if program_directory is None:
            raise FileNotFoundError(f"cannot run {program}: PostgreSQL is not installed")
        return subprocess.run(
            [program_directory / program, *arguments],
            cwd=self._directory,
            user=self._system_user,
            check=True,
            stdout=subprocess.PIPE,
            text=True,
        ).stdout

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.stop()
        shutil.rmtree(self._directory)
