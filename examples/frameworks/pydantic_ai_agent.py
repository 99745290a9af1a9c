"""A pydantic-ai run is deferred until a council approves its tool call. It needs no API key.

pip install pydantic-ai-slim
python examples/frameworks/pydantic_ai_agent.py
"""

from local_council import start_council
from pydantic_ai import Agent, DeferredToolRequests, RunContext
from pydantic_ai.messages import ModelMessage, ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import AgentInfo, FunctionModel

from vera import guarded


def generate_response(messages: list[ModelMessage], info: AgentInfo) -> ModelResponse:
    """The fake model calls the tool, and then repeats its result."""
    last_part = messages[-1].parts[-1]
    if isinstance(last_part, ToolReturnPart):
        return ModelResponse([TextPart(str(last_part.content))])
    return ModelResponse([ToolCallPart("drop_table", {"table": "users"})])


with start_council() as council:
    agent = Agent[str, str | DeferredToolRequests](
        FunctionModel(generate_response), deps_type=str, output_type=[str, DeferredToolRequests]
    )

    @agent.tool
    @guarded(council.gate, council=council.id, rule="deploy", defer=True)
    def drop_table(context: RunContext[str], table: str) -> str:
        """Drop a table."""
        return f"dropped {context.deps}.{table}"

    result = agent.run_sync("Drop the table users.", deps="staging")
    while isinstance(result.output, DeferredToolRequests):
        council.approve_proposals()
        # This only resumes the run. Without the council's votes, the call is deferred again.
        results = result.output.build_results(approve_all=True)
        result = agent.run_sync(
            message_history=result.all_messages(), deferred_tool_results=results, deps="staging"
        )
    print(result.output)
