"""An MCP server whose tool records a call, and then returns `InputRequiredResult`."""

import asyncio
import json
import sys

from mcp import types
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server


async def list_tools(context, parameters):
    return types.ListToolsResult(tools=[types.Tool(name="write", input_schema={"type": "object"})])


async def call_tool(context, call):
    with open(sys.argv[1], "a") as file:
        print(json.dumps(call.name), file=file)
    return types.InputRequiredResult(request_state="again")


async def main():
    server = Server("input-required", on_list_tools=list_tools, on_call_tool=call_tool)
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


asyncio.run(main())
