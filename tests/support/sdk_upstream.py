"""A server of the Python SDK, which speaks every revision.

With `--http` it serves on a free loopback port, and prints its URL.
"""

import asyncio
import socket
import sys
from typing import Annotated

import uvicorn
from mcp.server.mcpserver import Context, Elicit, MCPServer, Resolve
from mcp.types import ToolAnnotations
from pydantic import BaseModel, Field

server = MCPServer("sdk-upstream", instructions="Add numbers.")


class Answer(BaseModel):
    name: str


def ask_name() -> Elicit[Answer]:
    return Elicit("Who?", Answer)


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def add(a: int, b: int) -> int:
    return a + b


@server.tool()
def locate(region: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Region"})]) -> str:
    return region


@server.tool()
async def count(context: Context) -> str:
    for step in range(3):
        await context.report_progress(step, 3, f"step {step}")
    await asyncio.sleep(0.1)  # The TypeScript client drops progress that arrives with the result.
    return "counted"


@server.tool()
def greet(answer: Annotated[Answer, Resolve(ask_name)]) -> str:
    return f"Hello, {answer.name}"


@server.tool()
async def touch(uri: str, context: Context) -> str:
    await context.notify_resource_updated(uri)
    return uri


@server.resource("note://a")
def read_note() -> str:
    return "a note"


@server.prompt()
def review(code: str) -> str:
    return f"Review {code}"


if "--http" in sys.argv:
    listener = socket.create_server(("127.0.0.1", 0))
    print(f"http://127.0.0.1:{listener.getsockname()[1]}/mcp", flush=True)
    config = uvicorn.Config(
        server.streamable_http_app(), log_level="error", timeout_graceful_shutdown=1
    )
    uvicorn.Server(config).run([listener])
else:
    server.run()
