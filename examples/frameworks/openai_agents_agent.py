"""An OpenAI Agents SDK run is interrupted until a council approves its call. It needs no API key.

pip install openai-agents
python examples/frameworks/openai_agents_agent.py
"""

import asyncio

from agents import Agent, RunContextWrapper, Runner, function_tool, set_tracing_disabled
from agents.items import ToolCallOutputItem
from agents.testing import ScriptedModel, assistant_message, function_call
from local_council import start_council

from vera import guarded, interrupt_when_pending, resolve_interruptions

set_tracing_disabled(True)
tool_call = function_call("drop_table", {"table": "users"}, call_id="call-1")
model = ScriptedModel([[tool_call], [assistant_message("Done.")]])

with start_council() as council:

    @interrupt_when_pending
    @function_tool
    @guarded(council.gate, council=council.id, rule="deploy", defer=True)
    def drop_table(context: RunContextWrapper[str], table: str) -> str:
        """Drop a table."""
        return f"dropped {context.context}.{table}"

    agent = Agent[str](name="operator", model=model, tools=[drop_table])
    result = asyncio.run(Runner.run(agent, "Drop the table users.", context="staging"))
    while result.interruptions:
        council.approve_proposals()
        state = result.to_state()
        # A call that the council has not decided stays interrupted.
        asyncio.run(resolve_interruptions(state))
        result = asyncio.run(Runner.run(agent, state))
    for item in result.new_items:
        if isinstance(item, ToolCallOutputItem):
            print(item.output)
