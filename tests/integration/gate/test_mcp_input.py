"""Requests from a server to a client, and what they can add to an approved call."""

import sys

import pytest

from support.paths import TEST_DIRECTORY
from support.rpc_clients import STATELESS_META, get_text
from support.scripted_gate import TOOLS_TOML

pytestmark = pytest.mark.slow

ELICITATION_TOML = '[server_requests]\nelicitation = "allow"\n'
GUARDED_INPUT_TOML = ELICITATION_TOML + "during_guarded_calls = true\n"
SDK_TOOLS_TOML = '[tools]\ntouch = "allow"\ngreet = { rule = "deploy" }\n'
SDK_SERVER = ["--", sys.executable, "-P", TEST_DIRECTORY / "support" / "sdk_upstream.py"]
ANSWER = {"action": "accept", "content": {"name": "Ana"}}


def answer_elicitation(client):
    client.send_message(id=client.wait_for_method("elicitation/create")["id"], result=ANSWER)


def test_server_request_reaches_only_its_session(proxy):
    proxy.write_config(TOOLS_TOML + ELICITATION_TOML)
    proxy.start_http()
    ci = proxy.connect_http("ci", elicitation={})
    bot = proxy.connect_http("bot", elicitation={}, sampling={})
    assert proxy.list_received("initialize")[-1]["capabilities"] == {"elicitation": {}}
    call = bot.start_call("look", {"ask": "elicitation/create"})
    answer_elicitation(bot)
    assert "Ana" in get_text(bot.wait_for_response(call))
    assert ci.list_params("elicitation/create") == []
    assert "does not forward" in get_text(bot.call_tool("look", {"ask": "sampling/createMessage"}))


@pytest.mark.parametrize("is_allowed", [False, True])
def test_guarded_call_gets_input_only_if_configured(proxy, is_allowed):
    tables = TOOLS_TOML + (GUARDED_INPUT_TOML if is_allowed else ELICITATION_TOML)
    proxy.write_config(tables, "wait_seconds = 60")
    client = proxy.connect_stdio(elicitation={})
    call = client.start_call("write", {"ask": "elicitation/create"})
    proxy.approve_next_proposal()
    if is_allowed:
        answer_elicitation(client)
    expected = "Ana" if is_allowed else "forwards no input"
    assert expected in get_text(client.wait_for_response(call))


def test_input_continues_only_the_approved_call_once(proxy):
    proxy.server_arguments = SDK_SERVER
    proxy.write_config(SDK_TOOLS_TOML + GUARDED_INPUT_TOML, "wait_seconds = 60")
    client = proxy.start_stdio()
    meta = STATELESS_META | {"io.modelcontextprotocol/clientCapabilities": {"elicitation": {}}}
    call = client.start_call("greet", _meta=meta)
    proposal = proxy.approve_next_proposal()
    result = client.wait_for_response(call)["result"]
    retry = {
        "requestState": result["requestState"],
        "inputResponses": dict.fromkeys(result["inputRequests"], ANSWER),
        "_meta": meta,
    }
    assert "error" in client.call_tool("greet", {"other": 1}, **retry)
    assert get_text(client.call_tool("greet", **retry)) == "Hello, Ana"
    assert "error" in client.call_tool("greet", **retry)
    assert proxy.list_outcomes(proposal) == ["succeeded"]


def test_handshake_client_gets_input_requests_and_updates_of_a_stateless_server(proxy):
    proxy.server_arguments = SDK_SERVER
    tables = f'{SDK_TOOLS_TOML}{GUARDED_INPUT_TOML}[resources]\n"note://a" = "allow"'
    proxy.write_config(tables, "wait_seconds = 60")
    client = proxy.start_stdio()
    client.send_request("server/discover", _meta=STATELESS_META)
    client.initialize_session(elicitation={})
    client.send_request("resources/subscribe", uri="note://a")
    client.call_tool("touch", {"uri": "note://a"})
    assert client.wait_for_method("notifications/resources/updated")["params"] == {
        "uri": "note://a"
    }

    call = client.start_call("greet")
    proposal = proxy.approve_next_proposal()
    answer_elicitation(client)
    assert get_text(client.wait_for_response(call)) == "Hello, Ana"
    assert proxy.list_outcomes(proposal) == ["succeeded"]


def test_stateless_task_has_its_outcome_and_takes_no_input(proxy):
    proxy.create_file("stateless")
    proxy.write_config(TOOLS_TOML + ELICITATION_TOML, "wait_seconds = 60")
    client = proxy.start_stdio()
    call = client.start_call("write", {"wait_for": "release"}, _meta=STATELESS_META)
    proposal = proxy.approve_next_proposal()
    params = {"taskId": client.wait_for_response(call)["result"]["taskId"], "_meta": STATELESS_META}
    assert client.send_request("tasks/get", **params)["result"]["status"] == "working"
    assert "error" in client.send_request("tasks/update", inputResponses={"a": ANSWER}, **params)
    proxy.create_file("release")
    proxy.wait_for_log("outcome=succeeded")
    assert proxy.list_outcomes(proposal) == ["succeeded"]
