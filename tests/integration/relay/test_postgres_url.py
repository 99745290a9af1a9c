"""libpq's connection parameters, against a real server."""

import asyncio
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from bench.postgres import LocalPostgres
from support.peers import Sender, upload_envelopes
from support.requirements import require_dependency
from vera import InputError, VeraError
from vera_relay.storage.postgres import connect_to_database
from vera_relay.storage.postgres_url import Server, parse_connection_url


def query_value(url, query="SELECT 1"):
    async def fetch_value():
        async with connect_to_database(url) as database:
            [(value,)] = await database.fetch_rows(query)
            return value

    return asyncio.run(fetch_value())


@pytest.fixture(scope="module")
def url(postgres):
    return postgres.create_database()


@pytest.fixture(scope="module")
def tls_server():
    """The URL of a server with a self-signed certificate, and that certificate's path."""
    require_dependency(
        LocalPostgres.find_program_directory() and shutil.which("openssl"),
        "PostgreSQL with openssl",
    )
    with LocalPostgres() as server:
        url = server.create_database()
        data_directory = Path(query_value(url, "SHOW data_directory"))
        key_path = data_directory / "server.key"
        certificate_path = data_directory / "server.crt"
        command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes"]
        command += ["-subj", "/CN=database", "-addext", "subjectAltName=IP:127.0.0.1"]
        command += ["-keyout", key_path, "-out", certificate_path]
        subprocess.run(command, check=True, capture_output=True)
        shutil.chown(key_path, data_directory.owner())
        server.execute_sql(url, "ALTER SYSTEM SET ssl = on")
        server.stop()
        server.start()
        yield url, certificate_path


@pytest.mark.slow
@pytest.mark.parametrize(
    "query",
    [
        "connect_timeout=10",
        "connect_timeout=0",
        "channel_binding=prefer",
        "channel_binding=disable",
        "keepalives=0",
        "keepalives=1&keepalives_idle=30&keepalives_interval=5&keepalives_count=3",
        "tcp_user_timeout=9000",
        "gssencmode=disable&sslcompression=0&sslsni=1&sslmode=prefer",
        "host=ignored.invalid&hostaddr=127.0.0.1",
        "target_session_attrs=read-write",
        "client_encoding=auto",
        "application_name=a+b%20c",
        "fallback_application_name=fallback",
        "options=-c%20work_mem%3D7MB",
        "dbname=postgres",
    ],
)
def test_parameter_gives_same_session_as_psql(url, postgres, query):
    session_query = """SELECT concat_ws(' ', current_database(), current_setting('work_mem'),
        nullif(nullif(current_setting('application_name'), ''), 'psql'))"""
    command = [
        postgres.find_program_directory() / "psql",
        "-XAt",
        "-d",
        f"{url}?{query}",
        "-c",
        session_query,
    ]
    expected = subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()
    if query.startswith("fallback"):
        expected += " fallback"  # psql overrides `fallback_application_name` with "psql".
    assert query_value(f"{url}?{query}", session_query) == expected


@pytest.mark.slow
def test_relay_runs_with_connection_parameters(postgres, start_relay):
    query = "connect_timeout=10&channel_binding=prefer&keepalives=1&keepalives_idle=30"
    relay = start_relay("--open", "--database", f"{postgres.create_database()}?{query}")
    assert upload_envelopes(relay, [Sender().sign_message()]) == [None]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="TCP_KEEPIDLE is Linux's name")
def test_keepalive_parameters_reach_socket(url):
    async def read_socket_options():
        async with (
            connect_to_database(f"{url}?keepalives_idle=37") as database,
            database.listen_for_appends(print) as connection,
        ):
            server_socket = connection._transport.get_extra_info("socket")
            assert server_socket.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
            return server_socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE)

    assert asyncio.run(read_socket_options()) == 37


@pytest.mark.slow
def test_connect_timeout_moves_on_to_next_host(url):
    with socket.create_server(("127.0.0.1", 0)) as silent_server:
        first_host = f"127.0.0.1:{silent_server.getsockname()[1]}"
        assert query_value(url.replace("@", f"@{first_host},") + "?connect_timeout=1") == 1


@pytest.mark.slow
def test_required_channel_binding_accepts_verified_server(tls_server):
    url, certificate_path = tls_server
    query = f"sslmode=require&channel_binding=require&sslrootcert={certificate_path}"
    assert query_value(f"{url}?{query}", "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()")


@pytest.mark.slow
def test_required_channel_binding_refuses_unverified_server(tls_server):
    url, _ = tls_server
    assert query_value(f"{url}?sslmode=require") == 1
    with pytest.raises(VeraError, match="certificate verify failed") as raised:
        query_value(f"{url}?sslmode=require&channel_binding=require")
    assert "sslrootcert" in raised.value.hint


@pytest.mark.slow
def test_required_channel_binding_refuses_server_without_tls(url):
    with pytest.raises(VeraError, match="SSL"):
        query_value(f"{url}?channel_binding=require")


@pytest.mark.parametrize(
    "query",
    [
        "gssencmode=require",
        "require_auth=scram-sha-256",
        "connect_timeout=soon",
        "channel_binding=maybe",
        "channel_binding=require&sslmode=disable",
        "sslrootcert=system&sslmode=require",
        "sslmode=maybe",
        "port=70000",
    ],
)
def test_unusable_parameter_is_refused_by_name(query):
    with pytest.raises(InputError, match=query.partition("=")[0]) as raised:
        query_value(f"postgresql://vera:hunter2@127.0.0.1:1/vera?{query}")
    assert "hunter2" not in raised.value.message


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("postgresql://", [Server(None, None)]),
        ("postgres://u:p@a:1,[::1]:2,b/db", [Server("a", 1), Server("::1", 2), Server("b", None)]),
        ("postgresql://a/db?port=5433", [Server("a", 5433)]),
        ("postgresql://a:1/db?host=b,c", [Server("b", 1), Server("c", 1)]),
        ("postgresql://%2Frun%2Fpostgresql/db", [Server("/run/postgresql", None)]),
    ],
)
def test_servers_are_parsed_as_in_libpq(url, expected):
    assert parse_connection_url(url).servers == expected
