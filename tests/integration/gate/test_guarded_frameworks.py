"""`guarded` on the tools of the real pydantic-ai, LangGraph and OpenAI Agents SDK."""

import asyncio
import functools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Annotated

import pytest
from pydantic import BaseModel
lazy import pydantic_ai
lazy from agents import function_tool
lazy from fastmcp.client.transports import StdioTransport
lazy from langchain_core.runnables import RunnableConfig
lazy from langchain_core.tools import InjectedToolArg, InjectedToolCallId, tool
lazy from langgraph.prebuilt import InjectedState
lazy from pydantic_ai.mcp import MCPToolset

from support.frameworks import LangGraphRun, OpenAIAgentsRun, PydanticAIRun, require_frameworks
from support.manual import read_blocks
from support.mcp_gate import McpGateHarness
from support.paths import REPOSITORY_DIRECTORY
from support.polling import wait_until
from vera import AwaitingAssent, InputError, guarded, interrupt_when_pending
from vera.policy.config import GateConfig

pytestmark = pytest.mark.slow


class Release(BaseModel):
    version: str
    day: date


@dataclass
class Target:
    host: str


MODEL_ARGUMENTS = {"release": {"version": "1.4", "day": "2027-01-07"}, "target": {"host": "a"}}
EXPECTED_CALL = (Release(version="1.4", day=date(2027, 1, 7)), Target("a"), 1)


@pytest.fixture(autouse=True)
def installed_frameworks(monkeypatch):
    require_frameworks()
    for name in list(os.environ):
        if name.startswith(("LANGSMITH_", "LANGCHAIN_", "OPENAI_", "LOGFIRE_")):
            monkeypatch.delenv(name)


@pytest.fixture(params=[PydanticAIRun, LangGraphRun, OpenAIAgentsRun])
def run_class(request):
    return request.param


@pytest.fixture
def calls():
    return []


@pytest.fixture(params=["sync", "async"])
def deploy(request, run_class, calls):
    """An unguarded tool function that takes the framework's context."""
    context_type = run_class.get_context_type()

    def deploy_sync(context: context_type, release: Release, target: Target, count: int = 1) -> str:
        """Deploy a release."""
        assert context is not None
        calls.append((release, target, count))
        return "deployed"

    async def deploy_async(
        context: context_type, release: Release, target: Target, count: int = 1
    ) -> str:
        """Deploy a release."""
        return deploy_sync(context, release, target, count)

    return deploy_sync if request.param == "sync" else deploy_async


class Council:
    """The shared council, limited to the proposals of one test."""

    def __init__(self, ops, name):
        self.ops = ops
        self.name = name

    def guard(self, function, wait_seconds=0, **options):
        config = GateConfig(self.ops.id, {self.name: "deploy"}, wait_seconds, max_pending=100)
        return guarded(self.ops.gate, config=config, name=self.name, **options)(function)

    def list_decisions(self):
        decisions = self.ops.ana.proposals()
        return [item for item in decisions if item.proposal.title.endswith(self.name)]

    def approve_call(self):
        """Approve the only open proposal, and return the arguments that voters saw."""
        [decision] = self.list_decisions()
        self.ops.approve_proposal(decision.proposal.digest)
        return self.ops.ana.councils.action(decision)["value"]["arguments"]

    def refuse_call(self, reason):
        [decision] = self.list_decisions()
        for voter in (self.ops.ana, self.ops.ci, self.ops.bot):
            voter.vote(decision.proposal.digest, "no", reason=reason)


@pytest.fixture
def council(shared_ops, tmp_path):
    return Council(shared_ops, tmp_path.name)


def test_tool_schema_is_unchanged(run_class, deploy, council):
    assert run_class.get_schema(council.guard(deploy)) == run_class.get_schema(deploy)


def test_waiting_call_runs_with_the_values_that_voters_saw(run_class, deploy, council, calls):
    run = run_class(council.guard(deploy, wait_seconds=60), MODEL_ARGUMENTS)
    with ThreadPoolExecutor() as executor:
        future = executor.submit(run.start)
        wait_until(lambda: future.done() or council.list_decisions())
        assert calls == []
        assert council.approve_call() == MODEL_ARGUMENTS | {"count": 1}
        assert future.result() == ["deployed"]
    assert calls == [EXPECTED_CALL]


def test_pending_and_refused_calls_reach_the_model_as_text(run_class, deploy, council, calls):
    function = council.guard(deploy)
    [pending_text] = run_class(function, MODEL_ARGUMENTS).start()
    assert pending_text.startswith("pending")
    assert "make the same call again" in pending_text
    council.refuse_call("the freeze lasts until Monday")
    [refusal_text] = run_class(function, MODEL_ARGUMENTS).start()
    assert "the freeze lasts until Monday" in refusal_text
    assert calls == []


def test_deferred_call_runs_once_and_only_after_the_vote(run_class, deploy, council, calls):
    run = run_class(council.guard(deploy, defer=True), MODEL_ARGUMENTS, defer=True)
    assert run.start() is None
    assert run.resume() is None
    assert run.resume() is None
    assert calls == []
    council.approve_call()
    assert run.resume() == ["deployed"]
    assert calls == [EXPECTED_CALL]
    assert council.list_decisions() == []


def test_deferred_call_resumes_with_its_refusal(run_class, deploy, council, calls):
    run = run_class(council.guard(deploy, defer=True), MODEL_ARGUMENTS, defer=True)
    assert run.start() is None
    council.refuse_call("the freeze lasts until Monday")
    [text] = run.resume()
    assert "the freeze lasts until Monday" in text
    assert calls == []


def test_out_of_range_integer_reaches_the_model_as_text(run_class, deploy, council):
    [text] = run_class(council.guard(deploy), MODEL_ARGUMENTS | {"count": 2**60}).start()
    assert "$.count" in text
    assert council.list_decisions() == []


def drop_table(table: str) -> str:
    """Drop a table."""
    return f"dropped {table}"


def test_guarded_helper_raises_inside_a_tool(run_class, council):
    helper = council.guard(drop_table)

    def clean_database(table: str) -> str:
        """Clean the database."""
        with pytest.raises(AwaitingAssent):
            helper(table)
        return "raised"

    assert run_class(clean_database, {"table": "users"}).start() == ["raised"]


def test_guarded_helper_raises_on_a_worker_thread(run_class, council):
    helper = council.guard(drop_table)

    async def clean_database(table: str) -> str:
        """Clean the database."""
        with pytest.raises(AwaitingAssent):
            await asyncio.to_thread(helper, table)
        return "raised"

    clean_database.__name__ = helper.__name__
    assert run_class(clean_database, {"table": "users"}).start() == ["raised"]


def test_renamed_agents_sdk_tool_is_detected(council):
    [text] = OpenAIAgentsRun(council.guard(drop_table), {"table": "a"}, name_override="x").start()
    assert text.startswith("pending")


def test_framework_is_detected_through_another_decorator(run_class, council):
    function = council.guard(drop_table)

    @functools.wraps(function)
    def log_call(*args, **kwargs):
        return function(*args, **kwargs)

    [text] = run_class(log_call, {"table": "users"}).start()
    assert text.startswith("pending")


def test_tool_object_is_rejected(run_class, council):
    with pytest.raises(InputError, match="would call the unguarded function"):
        council.guard(run_class.build_tool(drop_table))


def test_registered_pydantic_ai_function_is_rejected_and_disabled(council, calls):
    agent = pydantic_ai.Agent("test")

    @agent.tool_plain
    def restart_host(host: str) -> None:
        calls.append(host)

    with pytest.raises(InputError, match="registered tool 'restart_host'"):
        council.guard(restart_host)
    with pytest.raises(InputError, match="registered tool 'restart_host'"):
        agent.run_sync("go")
    assert calls == []


def test_agents_sdk_approval_is_not_a_vote(council):
    run = OpenAIAgentsRun(council.guard(drop_table), {"table": "users"}, defer=True)
    assert run.start() is None
    [text] = run.resume(approve=True)
    assert run.open_proposals == [item.proposal.digest for item in council.list_decisions()]
    assert text.startswith("pending")


def test_observed_call_is_not_deferred_and_is_recorded_once(run_class, node):
    text = f'council = "{"a" * 64}"\n[tools]\ndrop_table = {{ rule = "deploy" }}'
    config = GateConfig.from_toml(f'{text}\n[policy]\nmode = "observe"')
    gate_node = node()
    function = guarded(gate_node, config=config, defer=True)(drop_table)
    assert run_class(function, {"table": "a"}, defer=True).start() == ["dropped a"]
    assert len(gate_node.activity.list_calls(decision="observed").calls) == 1


def test_interrupt_when_pending_rejects_other_tools(council):
    with pytest.raises(InputError, match="guarded function"):
        interrupt_when_pending(function_tool(drop_table))
    with pytest.raises(InputError, match="guarded function"):
        interrupt_when_pending(council.guard(drop_table))
    with pytest.raises(InputError, match="needs_approval"):
        interrupt_when_pending(function_tool(council.guard(drop_table), needs_approval=True))


def test_langgraph_injected_parameters_are_hidden_and_not_chosen_by_the_model(council):
    def count_messages(
        table: str,
        messages: Annotated[list, InjectedState("messages")],
        call_id: Annotated[str, InjectedToolCallId],
        config: RunnableConfig,
    ) -> str:
        """Count the messages."""
        return f"{len(messages)} {call_id} {config['configurable']['thread_id']}"

    arguments = {"table": "users", "messages": [], "call_id": "x", "config": {}}
    run = LangGraphRun(council.guard(count_messages, defer=True), arguments, defer=True)
    assert run.start() is None
    assert council.approve_call() == {"table": "users"}
    assert run.resume() == ["1 0 1"]


def test_langchain_parameter_that_the_model_can_supply_is_shown(council):
    def delete_user(
        state: Annotated[dict, InjectedState], user: Annotated[str, InjectedToolArg]
    ) -> None:
        """Delete a user."""

    arguments = {"state": {"tenant": "a"}, "user": "root"}
    assert tool(council.guard(delete_user)).invoke(arguments).startswith("pending")
    assert council.approve_call() == arguments


def test_langgraph_annotation_hides_nothing_in_another_framework(council):
    def delete_user(user: Annotated[str, InjectedState]) -> None: ...

    PydanticAIRun(council.guard(delete_user), {"user": "root"}).start()
    assert council.approve_call() == {"user": "root"}


@pytest.mark.parametrize("use_send", [False, True])
def test_langgraph_repeats_no_parallel_call(council, calls, use_send):
    def record_table(table: str) -> str:
        """Record a table."""
        calls.append(table)
        return table

    function = council.guard(record_table, defer=True)
    with pytest.raises(AwaitingAssent):
        function("a")
    council.approve_call()
    run = LangGraphRun(function, {"table": "a"}, {"table": "b"}, defer=True, use_send=use_send)
    results = run.start()
    assert council.approve_call() == {"table": "b"}
    if use_send:
        assert results is None
        assert run.resume(None) == ["a", "b"]
        assert calls == ["a", "b"]
    else:
        assert results[1].startswith("pending")
        assert calls == ["a"]


def test_langgraph_without_checkpointer_is_not_interrupted(council):
    function = council.guard(drop_table, defer=True)
    run = LangGraphRun(function, {"table": "a"}, response_format="content_and_artifact")
    [text] = run.start()
    assert text.startswith("pending")


def build_gate_transport(harness):
    arguments = ["gate", *harness.write_config(), "--", *harness.upstream_command]
    program = Path(sys.executable).with_name("vera")
    return StdioTransport(str(program), list(map(str, arguments)), keep_alive=False)


def test_pydantic_ai_reads_pending_mcp_calls_without_retrying(ops, tmp_path):
    transport = build_gate_transport(McpGateHarness(ops, tmp_path))
    toolset = MCPToolset(transport, tool_error_behavior="failed", max_retries=0)
    [text] = PydanticAIRun(None, {}, toolset=toolset).start()
    assert text.startswith("pending")


def test_documented_toolset_defers_pending_mcp_call(ops, tmp_path):
    harness = McpGateHarness(ops, tmp_path)
    namespace = {
        "ApprovalRequired": pydantic_ai.ApprovalRequired,
        "MCPToolset": MCPToolset,
        "ToolFailed": pydantic_ai.ToolFailed,
        "transport": build_gate_transport(harness),
    }
    exec(read_blocks("docs/frameworks.md", "python")[-1], namespace)
    run = PydanticAIRun(None, {}, defer=True, toolset=namespace["toolset"])
    assert run.start() is None
    assert harness.read_effects() == []
    harness.approve_next_proposal()
    assert run.resume() is not None
    assert harness.read_effects() == [["write", {}]]


@pytest.mark.parametrize("framework", ["pydantic_ai", "langgraph", "openai_agents"])
def test_framework_example_runs(framework):
    path = REPOSITORY_DIRECTORY / "examples" / "frameworks" / f"{framework}_agent.py"
    result = subprocess.run([sys.executable, path], capture_output=True, text=True, timeout=120)
    assert result.stdout == "approving: {'table': 'users'}\ndropped staging.users\n", result.stderr


def test_guarded_imports_no_framework(shared_ops):
    script = """
import sys, vera
node = vera.Node(sys.argv[1])
try:
    vera.guarded(node, council=sys.argv[2], rule="deploy", wait_seconds=0, name="x")(len)([])
except vera.Denied:
    print({"agents", "langchain_core", "langgraph", "pydantic_ai"} & sys.modules.keys())
"""
    command = [sys.executable, "-c", script, shared_ops.bot.directory, shared_ops.id]
    assert subprocess.check_output(command, text=True) == "set()\n"
