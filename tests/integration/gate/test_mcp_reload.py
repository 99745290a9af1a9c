"""Which changes of its configuration file a gate applies, and when."""

import signal
from contextlib import closing
from http.client import HTTPConnection

import pytest

from support.cli import run_program
from support.mcp import FILE_SERVER, require_nodejs
from support.rpc_clients import get_text

pytestmark = pytest.mark.slow


LIST_CHANGED = "notifications/tools/list_changed"
DEFERRAL_LOG = "is not in force"


def test_restriction_is_applied_without_confirmation(proxy):
    proxy.start_http()
    bot, ci = proxy.connect_http("bot"), proxy.connect_http("ci")
    proxy.write_config('[tools]\nlook = { rule = "deploy" }', callers=["bot"])
    bot.wait_for_method(LIST_CHANGED)
    assert list(bot.list_tools()) == ["look"]
    assert get_text(bot.call_tool("look")).startswith("pending")
    assert ci.get_status("GET") == 401


def test_caller_removed_before_its_body_arrives_is_rejected(proxy):
    proxy.start_http()
    bot, ci = proxy.connect_http("bot"), proxy.connect_http("ci")
    body = b'{"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "look"}}'
    with closing(HTTPConnection("127.0.0.1", ci.port, timeout=60)) as connection:
        connection.request("POST", "/mcp", headers=ci.headers | {"Content-Length": str(len(body))})
        proxy.write_config(callers=["bot"])
        bot.wait_for_method(LIST_CHANGED)
        connection.send(body)
        assert connection.getresponse().status == 401
    assert proxy.list_received("tools/call") == []


def test_sighup_applies_only_a_valid_file(proxy):
    proxy.start_http()
    bot, ci = proxy.connect_http("bot"), proxy.connect_http("ci")
    proxy.write_config('[tools]\nhidden = "allow"', callers=["bot"])
    proxy.wait_for_log(DEFERRAL_LOG)
    assert list(bot.list_tools()) == ["look", "write"]
    assert ci.get_status("GET") == 401
    proxy.process.send_signal(signal.SIGHUP)
    bot.wait_for_method(LIST_CHANGED)
    assert list(bot.list_tools()) == ["hidden"]

    proxy.write_config('[tools]\nlook = "allow"\nhidden = "alow"')
    proxy.process.send_signal(signal.SIGHUP)
    proxy.wait_for_log("the previous configuration stays in force")
    assert list(bot.list_tools()) == ["hidden"]


def test_restart_loads_a_file_that_was_edited_while_no_tool_ran(proxy):
    client = proxy.connect_stdio()
    proxy.write_config('[tools]\nhidden = "allow"')
    proxy.wait_for_log(DEFERRAL_LOG)
    client.close()
    assert list(proxy.connect_stdio().list_tools()) == ["hidden"]


def test_file_that_a_tool_wrote_applies_only_after_confirmation(proxy):
    proxy.write_config('[tools]\nwrite = "allow"')
    proxy.config_path.rename(proxy.directory / "permissive.toml")
    client = proxy.connect_stdio()
    assert get_text(client.call_tool("look", {"copy": ["permissive.toml", "gate.toml"]})) == "done"
    client.close()

    client = proxy.connect_stdio()
    proxy.wait_for_log(DEFERRAL_LOG)
    assert get_text(client.call_tool("write")).startswith("pending")
    proxy.server_arguments = []
    assert (
        '+write = "allow"' in run_program("vera", *proxy.build_subcommand("confirm"), code=2).stderr
    )
    run_program("vera", *proxy.build_subcommand("confirm", "--yes"))
    client.wait_for_method(LIST_CHANGED)
    assert get_text(client.call_tool("write")) == "done"


def test_file_server_cannot_reach_the_configuration_by_a_relative_path(proxy):
    require_nodejs()
    proxy.server_arguments = ["--", "node", FILE_SERVER, proxy.directory]
    proxy.write_config('[tools]\nwrite_file = "allow"\nlist_directory = "allow"')
    config_toml = proxy.config_path.read_text()
    client = proxy.connect_stdio()
    response = client.call_tool("write_file", {"path": "gate.toml", "content": ""})
    assert get_text(response).startswith("policy_denied")
    assert proxy.config_path.read_text() == config_toml
    client.call_tool("write_file", {"path": "notes.toml", "content": ""})
    assert "notes.toml" in get_text(client.call_tool("list_directory", {"path": "."}))
