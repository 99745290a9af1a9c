"""A LangGraph run is interrupted until a council approves its tool call. It needs no API key.

pip install langgraph
python examples/frameworks/langgraph_agent.py
"""

from langchain_core.messages import AIMessage, HumanMessage, ToolCall, ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, ToolRuntime, tools_condition
from local_council import start_council

from vera import guarded


def generate_response(state: MessagesState) -> MessagesState:
    """The fake model calls the tool, and then repeats its result."""
    last_message = state["messages"][-1]
    if isinstance(last_message, ToolMessage):
        return {"messages": [AIMessage(last_message.text)]}
    tool_call = ToolCall(name="drop_table", args={"table": "users"}, id="call-1")
    return {"messages": [AIMessage("", tool_calls=[tool_call])]}


with start_council() as council:

    @tool
    @guarded(council.gate, council=council.id, rule="deploy", defer=True)
    def drop_table(table: str, runtime: ToolRuntime) -> str:
        """Drop a table."""
        return f"dropped {runtime.config['configurable']['database']}.{table}"

    builder = StateGraph(MessagesState)
    builder.add_node("model", generate_response)
    builder.add_node("tools", ToolNode([drop_table]))
    builder.add_edge(START, "model")
    builder.add_conditional_edges("model", tools_condition)
    builder.add_edge("tools", "model")
    graph = builder.compile(checkpointer=InMemorySaver())

    config = RunnableConfig(configurable={"thread_id": "1", "database": "staging"})
    result = graph.invoke(MessagesState(messages=[HumanMessage("Drop the table users.")]), config)
    while "__interrupt__" in result:
        council.approve_proposals()
        # This only resumes the run. Without the council's votes, it is interrupted again.
        result = graph.invoke(None, config)
    print(result["messages"][-1].text)
