"""A stub MCP server that does what a call's arguments say. `sys.argv[1]` is its directory.

It appends each line that it reads to `received`, and its process id to `pids`. It lists the tools
in `tools.json`. It exits at once if the file `broken` exists, and on `server/discover` if
`no-discover` does. If `stateless` exists, it has that revision, and every call creates a task.
"""

import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

DIRECTORY = Path(sys.argv[1])
IS_STATELESS = (DIRECTORY / "stateless").exists()
CAPABILITIES = {
    "tools": {},
    "logging": {},
    "prompts": {},
    "completions": {},
    "resources": {"subscribe": True},
    "experimental": {"unserved": {}},
    "tasks": {"list": {}, "requests": {"tools": {"call": {}}}},
}
output_lock = threading.Lock()
client_responses = {}
tasks = {}


def append_line(file_name, line):
    with open(DIRECTORY / file_name, "a") as file:
        file.write(f"{line}\n")


def write_line(line):
    with output_lock:
        print(line, flush=True)


def send_message(**message):
    write_line(json.dumps({"jsonrpc": "2.0", **message}))


def wait_until(condition):
    while not condition():
        time.sleep(0.01)


def call_tool(request, params):
    arguments = params.get("arguments", {})
    text = "done"
    if IS_STATELESS:
        tasks["task"] = arguments
        return {"resultType": "task", "taskId": "task", "status": "working"}
    if "task" in params:
        task_id = f"task-{len(tasks)}"
        tasks[task_id] = arguments
        return {"task": {"taskId": task_id, "status": "working"}}
    for progress in arguments.get("progress", []):
        token = params["_meta"]["progressToken"]
        report = {"progressToken": token, "progress": progress}
        send_message(method="notifications/progress", params=report)
    for notification in arguments.get("notify", []):
        send_message(**notification)
    if "ask" in arguments:
        server_request_id = f"ask-{request['id']}"
        send_message(id=server_request_id, method=arguments["ask"], params={})
        wait_until(lambda: server_request_id in client_responses)
        text = json.dumps(client_responses[server_request_id])
    if "spawn" in arguments:
        script = "import signal; signal.signal(15, signal.SIG_IGN); signal.pause()"
        append_line("pids", subprocess.Popen([sys.executable, "-c", script]).pid)
    if "wait_for" in arguments:
        wait_until((DIRECTORY / arguments["wait_for"]).exists)
    if "copy" in arguments:
        source, destination = arguments["copy"]
        (DIRECTORY / destination).write_text((DIRECTORY / source).read_text())
    if "crash" in arguments:
        os._exit(1)
    if "output" in arguments:
        write_line(arguments["output"].replace("ID", str(request["id"])))
        return None
    return {"content": [{"type": "text", "text": text}]}


def get_task(task_id):
    is_finished = (DIRECTORY / tasks[task_id].get("wait_for", "pids")).exists()
    task = {"taskId": task_id, "status": "completed" if is_finished else "working"}
    return task | {"result": {"content": []}} if IS_STATELESS and is_finished else task


def handle_request(request):
    params = request.get("params", {})
    match request["method"]:
        case "initialize":
            info = {"name": "scripted", "version": "1"}
            version = params["protocolVersion"]
            result = {"protocolVersion": version, "capabilities": CAPABILITIES, "serverInfo": info}
        case "server/discover" if IS_STATELESS:
            result = {"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}}
        case "server/discover":
            if (DIRECTORY / "no-discover").exists():
                os._exit(1)
            send_message(id=request["id"], error={"code": -32601, "message": "no such method"})
            return
        case "tools/list":
            result = {"tools": json.loads((DIRECTORY / "tools.json").read_text())}
        case "tools/call":
            result = call_tool(request, params)
        case "resources/templates/list":
            templates = [{"name": name, "uriTemplate": f"note://{name}/{{id}}"} for name in "ab"]
            result = {"resourceTemplates": [*templates, {"name": "malformed"}]}
        case "tasks/list":
            result = {"tasks": list(map(get_task, tasks))}
        case "tasks/get":
            result = get_task(params["taskId"])
        case "tasks/result":
            result = {"content": [], "isError": "fail" in tasks[params["taskId"]]}
        case _:
            result = {}
    if result is not None:
        send_message(id=request["id"], result=result)


if (DIRECTORY / "broken").exists():
    sys.exit(3)
append_line("pids", os.getpid())
for line in sys.stdin:
    append_line("received", line.strip())
    message = json.loads(line)
    if "method" not in message:
        client_responses[message["id"]] = message
    elif "id" in message:
        threading.Thread(target=handle_request, args=[message], daemon=True).start()
