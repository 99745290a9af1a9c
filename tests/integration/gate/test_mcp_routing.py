"""What the proxy forwards, and to whom. One gate serves the callers `bot` and `ci` over HTTP."""

import json
from contextlib import ExitStack

import pytest

from support.polling import wait_until
from support.rpc_clients import STATELESS_META, HttpRpcClient, get_text
from support.scripted_gate import TOOLS_TOML, ScriptedGate, build_tool

pytestmark = pytest.mark.slow

TABLES = f"""{TOOLS_TOML}union = "allow"
nullable = "allow"
save = "allow"
absent = {{ rule = "deploy" }}
[resources]
"note://a/*" = "allow"
"""
LOG = {"method": "notifications/message", "params": {"level": "info", "data": "private"}}
PING = '{"jsonrpc": "2.0", "id": 1, "method": "ping"}'


@pytest.fixture(scope="module")
def proxy(shared_ops, tmp_path_factory):
    with ExitStack() as stack:
        proxy = ScriptedGate(shared_ops, tmp_path_factory.mktemp("routing"), stack)
        proxy.set_tools(
            {"name": "union", "inputSchema": {"anyOf": []}},
            "not an object",
            build_tool("nullable", description=None),
            *map(build_tool, ("look", "write", "hidden", "save")),
        )
        proxy.write_config(TABLES, 'wait_seconds = 60\norigins = ["https://app.example.com"]')
        proxy.start_http()
        yield proxy


@pytest.fixture
def bot(proxy):
    (proxy.directory / "received").unlink(missing_ok=True)
    return proxy.connect_http("bot")


@pytest.fixture
def ci(proxy):
    return proxy.connect_http("ci")


def build_update(uri):
    return {"method": "notifications/resources/updated", "params": {"uri": uri}}


def flush_streams(*clients):
    """Return once each client has read all that the gate has sent on its standalone stream."""
    method = "notifications/tools/list_changed"
    clients[0].call_tool("look", {"notify": [{"method": method}]})
    for client in clients:
        client.wait_for_method(method)


def test_only_served_capabilities_are_advertised(bot):
    capabilities = bot.messages[0]["result"]["capabilities"]
    assert set(capabilities) == {"tools", "logging", "resources", "completions", "tasks"}


def test_malformed_tool_costs_only_that_tool(proxy, bot):
    tools = bot.list_tools()
    assert list(tools) == ["nullable", "look", "write", "save"]
    assert tools["nullable"] == build_tool("nullable")
    proxy.wait_for_log('omitted "union"')


@pytest.mark.parametrize("name", ["absent", "Look"])
def test_unknown_tool_is_a_protocol_error(proxy, bot, name):
    assert bot.call_tool(name)["error"]["code"] == -32602
    assert proxy.ops.ana.proposals() == []


def test_unknown_method_is_not_forwarded(proxy, bot):
    assert bot.send_request("admin/reset")["error"]["code"] == -32601
    assert proxy.list_received("admin/reset") == []


def test_server_reads_only_the_name_that_was_judged(proxy, bot):
    params = '{"name": "write", "name": "look", "Name": "write", "arguments": {"n": 1%s}}'
    request = '{"jsonrpc": "2.0", "id": "x", "method": "tools/call", "params": %s}'
    bot.send_line(request % (params % ("0" * 30)))
    bot.wait_for_response("x")
    assert proxy.list_received("tools/call") == [{"name": "look", "arguments": {"n": 10**30}}]
    assert "write" not in proxy.read_lines("received")[-1]


def test_call_without_an_id_is_not_forwarded(proxy, bot):
    notification = {"jsonrpc": "2.0", "method": "tools/call", "params": {"name": "write"}}
    assert bot.get_status("POST", json.dumps(notification)) == 202
    bot.send_request("ping")
    assert proxy.list_received("tools/call") == []


def test_each_call_of_a_batch_is_decided(proxy, bot):
    batch = [
        {"jsonrpc": "2.0", "id": name, "method": "tools/call", "params": {"name": name}}
        for name in ("look", "hidden")
    ]
    replies = json.load(bot.open_response("POST", json.dumps(batch)))
    assert [reply["result"].get("isError") for reply in replies] == [None, True]
    assert proxy.list_received("tools/call") == [{"name": "look"}]


def test_malformed_response_costs_only_that_call(bot):
    response = bot.call_tool("look", {"output": 'noise\n{"id": ID, "result": 5}'})
    assert get_text(response).startswith("outcome_unknown")
    assert get_text(bot.call_tool("look")) == "done"


def test_equal_ids_and_tokens_of_two_callers_stay_apart(proxy, bot, ci):
    meta = {"progressToken": "same"}
    bot_call = bot.start_call("look", {"progress": [1], "wait_for": "ids"}, _meta=meta)
    ci_call = ci.start_call("look", {"progress": [2], "wait_for": "ids"}, _meta=meta)
    assert bot_call == ci_call
    bot.wait_for_method("notifications/progress")
    ci.wait_for_method("notifications/progress")
    ci.send_message(method="notifications/cancelled", params={"requestId": ci_call, "reason": "x"})
    wait_until(lambda: proxy.list_received("notifications/cancelled"))
    proxy.create_file("ids")
    assert get_text(bot.wait_for_response(bot_call)) == "done"
    assert bot.list_params("notifications/progress") == [meta | {"progress": 1}]
    assert [params["reason"] for params in proxy.list_received("notifications/cancelled")] == ["x"]


def test_log_of_a_shared_server_reaches_no_caller(bot, ci):
    ci.call_tool("look")
    bot.call_tool("look", {"notify": [LOG]})
    flush_streams(bot, ci)
    assert "private" not in str(bot.messages + ci.messages)


def test_update_reaches_only_its_subscriber(proxy, bot, ci):
    for client in (bot, ci):
        client.send_request("resources/subscribe", uri="note://a/1")
    ci.send_request("resources/unsubscribe", uri="note://a/1")
    ci.call_tool("look", {"notify": [build_update("note://a/1"), build_update("note://a/2")]})
    flush_streams(bot, ci)
    assert bot.list_params("notifications/resources/updated") == [{"uri": "note://a/1"}]
    assert ci.list_params("notifications/resources/updated") == []
    assert proxy.list_received("resources/unsubscribe") == []


def test_stateless_client_subscribes_at_a_handshake_server(proxy, bot, cleanup):
    client = HttpRpcClient(proxy.url, proxy.sign_token("ci"))
    cleanup.callback(client.close)
    client.headers |= {"Mcp-Protocol-Version": "2026-07-28", "Mcp-Method": "subscriptions/listen"}
    requested = {"resourceSubscriptions": ["note://a/3", "note://b/3"], "promptsListChanged": True}
    client.start_request("subscriptions/listen", notifications=requested, _meta=STATELESS_META)
    acknowledgement = client.wait_for_method("notifications/subscriptions/acknowledged")
    assert acknowledgement["params"]["notifications"] == {"resourceSubscriptions": ["note://a/3"]}
    bot.call_tool("look", {"notify": [build_update("note://a/3")]})
    update = client.wait_for_method("notifications/resources/updated")
    assert update["params"]["_meta"] == {"io.modelcontextprotocol/subscriptionId": 1}


@pytest.mark.parametrize("method", ["resources/read", "resources/subscribe"])
def test_only_matching_resource_is_reached(proxy, bot, method):
    for uri in ("note://b/1", "note://a/../b/1", "note://a/9"):
        bot.send_request(method, uri=uri)
    assert proxy.list_received(method) == [{"uri": "note://a/9"}]


def test_only_matching_template_is_listed_and_completed(proxy, bot):
    [template] = bot.send_request("resources/templates/list")["result"]["resourceTemplates"]
    reference = {"type": "ref/resource", "uri": template["uriTemplate"]}
    for ref in (reference | {"uri": "note://b/{id}"}, {"type": "ref/prompt", "name": "a"}):
        assert "error" in bot.send_request("completion/complete", ref=ref, argument={})
    bot.send_request("completion/complete", ref=reference | {"URI": "note://b"}, argument={})
    assert proxy.list_received("completion/complete") == [{"ref": reference, "argument": {}}]


def test_task_belongs_to_its_caller(bot, ci):
    task_id = bot.call_tool("look", task={})["result"]["task"]["taskId"]
    for client, is_owner in ((bot, True), (ci, False)):
        assert ("result" in client.send_request("tasks/result", taskId=task_id)) == is_owner
        assert (task_id in str(client.send_request("tasks/list"))) == is_owner
    status = {"method": "notifications/tasks/status", "params": {"taskId": task_id}}
    ci.call_tool("look", {"notify": [status]})
    flush_streams(bot, ci)
    assert bot.list_params(status["method"]) == [status["params"]]
    assert ci.list_params(status["method"]) == []


@pytest.mark.parametrize("method", ["roots/list", "sampling/createMessage", "elicitation/create"])
def test_server_request_is_refused_by_default(proxy, method):
    client = proxy.connect_http(roots={}, sampling={}, elicitation={})
    assert "does not forward" in get_text(client.call_tool("look", {"ask": method}))


def test_progress_increases_from_the_wait_through_the_call(proxy, bot):
    call = bot.start_call("write", {"progress": [0, 1]}, _meta={"progressToken": 7})
    proposal = proxy.wait_for_proposal()
    bot.wait_for_message(lambda message: proposal in message.get("params", {}).get("message", ""))
    proxy.ops.approve_proposal(proposal)
    assert get_text(bot.wait_for_response(call)) == "done"
    values = [params["progress"] for params in bot.list_params("notifications/progress")]
    assert values == sorted(set(values))
    assert values[-1] == 1


def test_only_allowed_call_keeps_its_meta(proxy, bot):
    meta = {"example.com/database": "production"}
    bot.call_tool("look", _meta=meta)
    call = bot.start_call("write", {"n": "meta"}, _meta=meta)
    proxy.approve_next_proposal()
    bot.wait_for_response(call)
    assert [params.get("_meta") for params in proxy.list_received("tools/call")] == [meta, None]


@pytest.mark.parametrize("params", [{"requestState": "x"}, {"inputResponses": {"a": {}}}])
def test_guarded_call_cannot_begin_with_input(proxy, bot, params):
    assert bot.call_tool("write", **params)["error"]["code"] == -32602
    assert proxy.ops.ana.proposals() == []


@pytest.mark.parametrize(("arguments", "expected"), [({}, "succeeded"), ({"fail": 1}, "failed")])
def test_guarded_task_has_its_outcome_without_a_poll(proxy, bot, arguments, expected):
    call = bot.start_call("write", arguments | {"wait_for": expected}, task={"ttl": 9, "x": 1})
    proposal = proxy.approve_next_proposal()
    assert bot.wait_for_response(call)["result"]["task"]["status"] == "working"
    assert proxy.list_received("tools/call")[0]["task"] == {"ttl": 9}
    assert proxy.list_outcomes(proposal) == ["unknown"]
    proxy.create_file(expected)
    proxy.wait_for_log(f'outcome={expected} tool="write" proposal={proposal}')
    assert proxy.list_outcomes(proposal) == [expected]


def test_refusal_reaches_the_caller_with_its_reason(proxy, bot):
    call = bot.start_call("write", {"n": "refused"})
    proposal = proxy.wait_for_proposal()
    proxy.ops.ana.vote(proposal, "no", reason="use the staging bucket")
    proxy.ops.ci.vote(proposal, "no")
    text = get_text(bot.wait_for_response(call))
    assert text.index("<<<UNTRUSTED") < text.index("use the staging bucket")


def test_cancelled_call_leaves_the_queue(proxy, bot):
    call = bot.start_call("write", {"n": "cancelled"})
    proxy.wait_for_proposal()
    bot.send_message(method="notifications/cancelled", params={"requestId": call})
    wait_until(lambda: not proxy.ops.ana.proposals())


def test_allowed_tool_cannot_name_the_configuration(proxy, bot):
    assert get_text(bot.call_tool("save", {"path": str(proxy.directory / "x")})) == "done"
    response = bot.call_tool("save", {"path": str(proxy.config_path)})
    assert get_text(response).startswith("policy_denied")


@pytest.mark.parametrize(
    ("origin", "expected"),
    [("https://app.example.com", 200), ("https://example.com", 403), ("null", 403)],
)
def test_only_listed_origin_is_served(bot, origin, expected):
    assert bot.get_status("POST", PING, Origin=origin) == expected


def test_session_serves_only_its_caller_until_deleted(bot, ci):
    assert ci.get_status("POST", PING, **{"Mcp-Session-Id": bot.headers["Mcp-Session-Id"]}) == 404
    assert bot.get_status("DELETE") == 200
    assert bot.get_status("POST", PING) == 404


def test_header_that_contradicts_the_body_is_rejected(bot):
    params = {"name": "look", "_meta": STATELESS_META}
    body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params})
    headers = {"Mcp-Protocol-Version": "2026-07-28", "Mcp-Method": "tools/call"}
    assert bot.get_status("POST", body, **headers, **{"Mcp-Name": "look"}) == 200
    assert bot.get_status("POST", body, **headers, **{"Mcp-Name": "write"}) == 400


def test_decision_is_logged_and_counted_without_arguments(proxy, bot):
    bot.call_tool("look", {"path": "confidential"})
    proxy.wait_for_log('decision=allow tool="look" caller="bot"')
    assert "confidential" not in proxy.log_path.read_text()
    metrics = bot.open_response("GET", path="/metrics", Authorization="").read().decode()
    assert 'vera_gate_decisions_total{decision="allow"}' in metrics
    assert "vera_gate_server_up 1.0" in metrics


def test_forwarded_request_for_metrics_needs_a_token(bot):
    assert bot.get_status("GET", path="/metrics", Via="proxy") == 200
    assert bot.get_status("GET", path="/metrics", Via="proxy", Authorization="") == 401
