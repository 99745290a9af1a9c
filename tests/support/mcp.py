"""A blocking wrapper of the MCP SDK's client, connected to a `vera` subprocess."""

import json
import re
import shutil
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from anyio.from_thread import start_blocking_portal
from mcp import Client, StdioServerParameters

from support.cli import PROGRAM_DIRECTORY
from support.requirements import require_dependency

JS_DIRECTORY = Path(__file__).parents[1] / "js"
FILE_SERVER = JS_DIRECTORY / "node_modules/@modelcontextprotocol/server-filesystem/dist/index.js"
_CALL_TIMEOUT_SECONDS = 100


def require_nodejs():
    require_dependency(
        shutil.which("node") and (JS_DIRECTORY / "node_modules").is_dir(), "tests/js/node_modules"
    )


class McpTestClient:
    def __init__(self, portal, client):
        self.portal = portal
        self.client = client

    def call_method(self, method, *arguments):
        return self.portal.call(partial(getattr(self.client, method), *arguments))

    def start_call(self, tool, /, **arguments):
        """Start the call, and return a future of its result."""
        return self.portal.start_task_soon(self.client.call_tool, tool, arguments)

    def call_tool(self, tool, /, **arguments):
        return self.start_call(tool, **arguments).result(_CALL_TIMEOUT_SECONDS)

    def __call__(self, tool, /, **arguments):
        result = self.call_tool(tool, **arguments)
        assert not result.is_error, result.content
        return result.structured_content

    def call_failing_tool(self, tool, /, **arguments):
        result = self.call_tool(tool, **arguments)
        assert result.is_error, result.content
        return result.content[0].text

    def list_tools(self):
        return {tool.name: tool for tool in self.call_method("list_tools").tools}


@contextmanager
def connect_client(server, **options):
    with (
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(Client(server, **options)) as client,
    ):
        yield McpTestClient(portal, client)


def launch_mcp_server(*arguments, **options):
    program = str(PROGRAM_DIRECTORY / "vera")
    server = StdioServerParameters(command=program, args=[str(item) for item in arguments])
    return connect_client(server, **options)


def strip_frames(result):
    """Return `result` as JSON text, without the frames that enclose untrusted text."""
    if not isinstance(result, dict | str):
        result = result.model_dump(mode="json")
    text = json.dumps(result)
    return re.sub(r"<<<UNTRUSTED (\w+):.*?<<<END UNTRUSTED \1>>>", "", text)
