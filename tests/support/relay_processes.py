"""Relay and witness processes for the relay's own tests."""

from contextlib import contextmanager

from vera_tools.local_relay import LocalRelay


class LocalWitness(LocalRelay):
    command = "witness"


class RelayCluster:
    """Starts relay processes that share one new PostgreSQL database."""

    def __init__(self, postgres, start_relay):
        self.database_url = postgres.create_database()
        self._start_relay = start_relay

    def start_relay(self, *options, name="server"):
        return self._start_relay("--database", self.database_url, *options, name=name)


@contextmanager
def run_shared_relay(request, tmp_path_factory, *options):
    """Run a relay, on the store that `--store` selects, for a fixture that outlives one test."""
    if request.config.getoption("store") == "postgres":
        options += ("--database", request.getfixturevalue("postgres").create_database())
    with LocalRelay(tmp_path_factory.mktemp("relay") / "server", *options) as relay:
        yield relay


def kill_server(server):
    server.process.kill()
    server.process.wait()
