"""The options of the server commands: `gate`, `mcp`, `relay` and `witness`."""

import json
import re
import shutil
import ssl
import subprocess
import sys
import tomllib
import urllib.error
import urllib.request
from itertools import takewhile

import pytest

from support.cli import PROGRAM_DIRECTORY
from support.mcp import launch_mcp_server
from support.paths import TEST_DIRECTORY
from support.peers import Sender
from support.requirements import require_dependency
from vera_tools.gate.server_target import ServerTarget
from vera_tools.local_relay import LocalRelay


class LocalWitness(LocalRelay):
    command = "witness"


@pytest.fixture
def upstream_argv(tmp_path):
    return sys.executable, TEST_DIRECTORY / "support" / "upstream.py", tmp_path / "effects"


@pytest.fixture
def config_path(council, tmp_path):
    path = tmp_path / "gate.toml"
    path.write_text(
        f'council = "{council.id}"\nwait_seconds = 0\n'
        f'[callers]\nbot = "{council.bot.key}"\n'
        '[tools]\nwrite = { rule = "deploy" }\n'
    )
    return path


@pytest.fixture
def tls_files(tmp_path):
    """The paths of a self-signed certificate for 127.0.0.1 and of its key."""
    require_dependency(shutil.which("openssl"), "openssl")
    certificate_path, key_path = tmp_path / "certificate.pem", tmp_path / "key.pem"
    argv = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=test"]
    argv += ["-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate_path]
    subprocess.run([*argv, "-keyout", key_path], check=True, capture_output=True)
    return certificate_path, key_path


def start_gate(cleanup, *arguments):
    """Start `vera gate`, and return the URL at which it listens."""
    argv = [PROGRAM_DIRECTORY / "vera", "gate", "--json", *arguments]
    process = cleanup.enter_context(subprocess.Popen(argv, stdout=subprocess.PIPE, text=True))
    cleanup.callback(process.terminate)
    lines = takewhile(lambda line: line != "}\n", process.stdout)
    return json.loads("".join(lines) + "}")["url"]


@pytest.mark.slow
def test_gate_serves_https_with_given_certificate(
    council, config_path, tls_files, upstream_argv, cleanup
):
    certificate_path, key_path = tls_files
    url = start_gate(
        cleanup,
        *("--dir", council.gate.directory, "--config", config_path, "--listen", "0"),
        *("--tls-cert", certificate_path, "--tls-key", key_path, "--", *upstream_argv),
    )
    assert url.startswith("https://")
    tls_context = ssl.create_default_context(cafile=certificate_path)
    with pytest.raises(urllib.error.HTTPError) as error_info:
        urllib.request.urlopen(url, context=tls_context)
    with error_info.value as response:
        assert response.code == 401


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ("--tls-cert gate.toml", "need --listen"),
        ("--tls-key gate.toml", "need --listen"),
        ("--listen 0 --tls-cert absent.pem", "does not exist"),
        ("--listen 0 --caller-dir bot", "conflicts with --listen"),
    ],
)
def test_gate_rejects_invalid_transport_options(
    config_path, upstream_argv, vera, monkeypatch, options, expected_message
):
    monkeypatch.chdir(config_path.parent)
    arguments = ("gate", "--config", config_path, *options.split(), "--", *upstream_argv)
    assert expected_message in vera("gate").run_text(*arguments, code=2).stderr


@pytest.mark.slow
def test_caller_directory_sets_caller_of_stdio_call(council, config_path, upstream_argv, vera):
    options = ("--dir", council.gate.directory, "--config", config_path)
    options += ("--caller-dir", council.bot.directory)
    with launch_mcp_server("gate", *options, "--", *upstream_argv) as client:
        proposal = re.search(r"[0-9a-f]{64}", client.call_failing_tool("write"))[0]
        council.approve_proposal(proposal)
        assert not client.call_tool("write").is_error
    [run] = vera("ci")("trail", proposal)["executed"]
    assert run["caller"] == council.bot.key


def test_gate_init_quotes_tool_names(council, vera, monkeypatch):
    tool_names = ["plain", "with.dot", 'x"="allow"#', "café"]

    async def fetch_tools(target):
        return {name: {} for name in [*tool_names, "not*a-name"]}

    monkeypatch.setattr(ServerTarget, "fetch_tools", fetch_tools)
    config_toml = vera("gate").run_text("gate", "init", "--out", "-", "--", "server").stdout
    assert tomllib.loads(config_toml)["tools"] == {name: {"rule": "deploy"} for name in tool_names}


@pytest.mark.slow
def test_files_option_sets_export_directory(tmp_path):
    options = ("--dir", tmp_path / "agent", "--admin", "--files", tmp_path / "exports")
    with launch_mcp_server("mcp", *options) as client:
        client("export", name="history.jsonl")
    assert (tmp_path / "exports" / "history.jsonl").exists()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux binds 127.0.0.2 by default")
@pytest.mark.parametrize(
    ("server_class", "option"), [(LocalRelay, "--open"), (LocalWitness, f"--log={Sender().key}")]
)
def test_host_sets_bound_address(tmp_path, server_class, option):
    with server_class(tmp_path / "server", option, "--host", "127.0.0.2") as server:
        assert server.url.startswith("http://127.0.0.2:")
