"""A stub MCP server to put behind a gate. Each call appends a line to the file `sys.argv[1]`."""

import json
import os
import signal
import sys
import time
from pathlib import Path

TOOLS = [{"name": name, "inputSchema": {"type": "object"}} for name in ("look", "write", "hidden")]


def list_tools(params):
    """Block while the file `sys.argv[1] + ".paused"` exists, to simulate a suspended server."""
    pause_file = Path(sys.argv[1] + ".paused")
    if pause_file.exists():
        pause_file.write_text("blocked")
    while pause_file.exists():
        time.sleep(0.01)
    if params.get("cursor"):
        return {"tools": TOOLS[1:]}
    return {"tools": TOOLS[:1], "nextCursor": "2"}


def call_tool(params):
    """The arguments `hang`, `crash`, `sleep`, `surrogate` and `fail` each simulate a fault."""
    arguments = params.get("arguments") or {}
    with open(sys.argv[1], "a") as file:
        print(json.dumps([params["name"], arguments]), file=file)
    if arguments.get("hang"):
        sys.stdin.read()
    if arguments.get("crash"):
        os._exit(1)
    time.sleep(arguments.get("sleep", 0))
    text = os.environ.get("TOOL_SECRET", "done")
    if arguments.get("surrogate"):
        text += "\ud83d"
    return {"content": [{"type": "text", "text": text}], "isError": bool(arguments.get("fail"))}


HANDLERS = {
    "initialize": lambda params: {
        "protocolVersion": "2025-06-18",
        "capabilities": {"tools": {}, "resources": {}, "prompts": {}},
        "serverInfo": {"name": "upstream", "version": "1"},
    },
    "tools/list": list_tools,
    "tools/call": call_tool,
    "resources/list": lambda params: {
        "resources": [{"uri": f"note://{name}", "name": name} for name in "ab"]
    },
    "resources/read": lambda params: {"contents": [{"uri": params["uri"], "text": "a note"}]},
    "prompts/list": lambda params: {"prompts": [{"name": "a"}, {"name": "b"}]},
    "prompts/get": lambda params: {"messages": []},
}


def handle_request(request):
    handler = HANDLERS.get(request["method"])
    if handler is None:
        return {"error": {"code": -32601, "message": "no such method"}}
    params = request.get("params") or {}
    result = handler(params)
    arguments = params.get("arguments") or {}
    if "error_code" in arguments:
        return {"error": {"code": arguments["error_code"], "message": "as requested"}}
    return {"result": result}


# If the gate is killed, exit without a traceback in the stderr that this process shares with it.
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
for line in sys.stdin:
    message = json.loads(line)
    if "id" in message:
        response = {"jsonrpc": "2.0", "id": message["id"], **handle_request(message)}
        print(json.dumps(response), flush=True)
