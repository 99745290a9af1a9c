"""One interface to the agent frameworks. Each run has a fake model that makes scripted calls."""

import asyncio
from importlib.util import find_spec

lazy import agents
lazy import pydantic_ai
lazy from agents.testing import ScriptedModel, assistant_message, function_call
lazy from langchain_core.messages import AIMessage, ToolMessage
lazy from langchain_core.tools import tool
lazy from langgraph.checkpoint.memory import InMemorySaver
lazy from langgraph.graph import START, MessagesState, StateGraph
lazy from langgraph.prebuilt import ToolNode, ToolRuntime
lazy from langgraph.types import Command, Send
lazy from pydantic_ai.models.function import FunctionModel

from support.requirements import require_dependency
from vera import interrupt_when_pending, resolve_interruptions


def require_frameworks():
    for module in ("agents", "langgraph", "pydantic_ai"):
        require_dependency(find_spec(module), f"the Python package {module}")


class PydanticAIRun:
    """`start` and `resume` return the tool results that the model received, or None if deferred.

    With `toolset`, the model calls the tool `write` of the stub MCP server.
    """

    @staticmethod
    def get_context_type():
        return pydantic_ai.RunContext[None]

    @staticmethod
    def build_tool(function):
        return pydantic_ai.Tool(function)

    @classmethod
    def get_schema(cls, function):
        return cls.build_tool(function).tool_def

    def __init__(self, function, *calls, defer=False, toolset=None):
        self._results = None

        def generate_response(messages, info):
            if len(messages) == 1:
                name = "write" if toolset else function.__name__
                return pydantic_ai.ModelResponse([pydantic_ai.ToolCallPart(name, c) for c in calls])
            parts = messages[-1].parts
            assert toolset or all(part.outcome == "success" for part in parts)
            self._results = [part.content for part in parts]
            return pydantic_ai.ModelResponse([pydantic_ai.TextPart("done")])

        self._agent = pydantic_ai.Agent(
            FunctionModel(generate_response),
            tools=[function] if function else [],
            toolsets=[toolset] if toolset else [],
            output_type=[str, pydantic_ai.DeferredToolRequests] if defer else str,
        )

    def start(self):
        self.result = asyncio.run(self._agent.run("go"))
        return self._results

    def resume(self):
        results = self.result.output.build_results(approve_all=True)
        history = self.result.all_messages()
        run = self._agent.run(message_history=history, deferred_tool_results=results)
        self.result = asyncio.run(run)
        return self._results


class LangGraphRun:
    @staticmethod
    def get_context_type():
        return ToolRuntime

    @staticmethod
    def build_tool(function):
        return tool(function)

    @classmethod
    def get_schema(cls, function):
        return cls.build_tool(function).tool_call_schema.model_json_schema()

    def __init__(self, function, *calls, defer=False, use_send=False, **tool_options):
        self._tool = tool(function, **tool_options)
        self._calls = [
            {"name": self._tool.name, "args": arguments, "id": str(index), "type": "tool_call"}
            for index, arguments in enumerate(calls)
        ]
        builder = StateGraph(MessagesState).add_node("tools", ToolNode([self._tool]))
        if use_send:
            sends = [Send("tools", [call]) for call in self._calls]
            builder.add_conditional_edges(START, lambda state: sends)
        else:
            builder.add_edge(START, "tools")
        self._graph = builder.compile(checkpointer=InMemorySaver() if defer else None)

    def start(self):
        return self._invoke_graph({"messages": [AIMessage("", tool_calls=self._calls)]})

    def resume(self, value=True):
        return self._invoke_graph(None if value is None else Command(resume=value))

    def _invoke_graph(self, graph_input):
        config = {"configurable": {"thread_id": "1"}}
        if self._tool.coroutine:
            self.result = asyncio.run(self._graph.ainvoke(graph_input, config))
        else:
            self.result = self._graph.invoke(graph_input, config)
        if "__interrupt__" in self.result:
            return None
        messages = [item for item in self.result["messages"] if isinstance(item, ToolMessage)]
        assert all(message.status == "success" for message in messages)
        return [message.content for message in messages]


class OpenAIAgentsRun:
    @staticmethod
    def get_context_type():
        return agents.RunContextWrapper[None]

    @staticmethod
    def build_tool(function, **options):
        return agents.function_tool(function, failure_error_function=None, **options)

    @classmethod
    def get_schema(cls, function):
        return cls.build_tool(function).params_json_schema

    def __init__(self, function, *calls, defer=False, **tool_options):
        agents.set_tracing_disabled(True)
        function_tool = self.build_tool(function, **tool_options)
        if defer:
            function_tool = interrupt_when_pending(function_tool)
        tool_calls = [
            function_call(function_tool.name, arguments, call_id=f"call-{index}")
            for index, arguments in enumerate(calls)
        ]
        self._model = ScriptedModel([tool_calls, [assistant_message("done")]])
        self._agent = agents.Agent(name="test", model=self._model, tools=[function_tool])

    def start(self):
        return self._run_agent("go")

    def resume(self, approve=False):
        saved_state = self.result.to_state().to_string()
        state = asyncio.run(agents.RunState.from_string(self._agent, saved_state))
        self.open_proposals = asyncio.run(resolve_interruptions(state))
        if approve:
            for interruption in state.get_interruptions():
                state.approve(interruption)
        return self._run_agent(state)

    def _run_agent(self, run_input):
        self.result = asyncio.run(agents.Runner.run(self._agent, run_input))
        if self.result.interruptions:
            return None
        return [item["output"] for item in self._model.last_call.input if "output" in item]
