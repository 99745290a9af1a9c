"""A real PgBouncer in front of a `LocalPostgres`."""

import os
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from bench.postgres import find_free_port
from support.polling import wait_until
from support.requirements import require_pgbouncer

# With round robin, consecutive transactions of one client use different sessions.
CONFIGURATION = """
[databases]
* = host=127.0.0.1 port={server_port} user=vera
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = any
pool_mode = {pool_mode}
server_round_robin = 1
"""


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def run_pgbouncer(postgres, database_url, pool_mode, port=None):
    """Yield the URL at which the pooler serves the database of `database_url`."""
    program = require_pgbouncer()
    port = port or find_free_port()
    with tempfile.TemporaryDirectory() as directory:
        Path(directory).chmod(0o755)
        path = Path(directory, "pgbouncer.ini")
        path.write_text(
            CONFIGURATION.format(server_port=postgres.port, port=port, pool_mode=pool_mode)
        )
        path.chmod(0o644)
        user = "postgres" if os.geteuid() == 0 else None  # PgBouncer refuses to run as root.
        with subprocess.Popen([program, "--quiet", path], user=user) as process:
            try:
                wait_until(lambda: is_listening(port))
                yield f"postgresql://vera@127.0.0.1:{port}/{database_url.rpartition('/')[2]}"
            finally:
                process.kill()
