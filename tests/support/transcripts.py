"""Performs a list of steps with a client of an MCP SDK, and returns all that the client observed.

A target is `{"argv": [...]}`, or `{"url": ..., "token": ...}`.
"""

import asyncio
import json
import subprocess

import httpx2
from mcp import Client, MCPError, StdioServerParameters, types
from mcp.client.streamable_http import streamable_http_client

from support.mcp import JS_DIRECTORY

ROOT_URI = "file:///vera-tests"
_CLIENT_TIMEOUT_SECONDS = 100


def record_transcript(client_name, target, steps, *, is_interactive):
    """With `is_interactive`, the client offers roots, sampling and elicitation."""
    language, _, variant = client_name.partition("-")
    if language == "python":
        return asyncio.run(_record_python(variant, target, steps, is_interactive))
    capabilities = {"roots": {}, "sampling": {}, "elicitation": {"form": {}}}
    options = target | {
        "sdk": int(variant),
        "steps": steps,
        "root": ROOT_URI,
        "capabilities": capabilities if is_interactive else {},
    }
    argv = ["node", JS_DIRECTORY / "transcript-client.js", json.dumps(options, default=str)]
    process = subprocess.run(argv, capture_output=True, text=True, timeout=_CLIENT_TIMEOUT_SECONDS)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def _dump_model(model):
    return model.model_dump(mode="json", by_alias=True, exclude_none=True)


async def _record_python(mode, target, steps, is_interactive):
    events = []

    async def list_roots(context):
        return types.ListRootsResult(roots=[types.Root(uri=ROOT_URI, name="root")])

    async def create_message(context, params):
        events.append(_dump_model(params))
        content = types.TextContent(type="text", text="sampled")
        return types.CreateMessageResult(role="assistant", model="stub", content=content)

    async def elicit_input(context, params):
        events.append(_dump_model(params))
        return types.ElicitResult(action="accept", content={"name": "Ana"})

    async def record_progress(*progress):
        events.append(progress)

    def complete_argument(ref, argument):
        is_prompt = ref["type"] == "ref/prompt"
        reference_class = types.PromptReference if is_prompt else types.ResourceTemplateReference
        return client.complete(reference_class(**ref), argument)

    if "argv" in target:
        command, *arguments = map(str, target["argv"])
        server = StdioServerParameters(command=command, args=arguments)
    else:
        headers = {"Authorization": f"Bearer {target['token']}"}
        http_client = httpx2.AsyncClient(headers=headers, timeout=_CLIENT_TIMEOUT_SECONDS)
        server = streamable_http_client(target["url"], http_client=http_client)
    callbacks = {
        "list_roots_callback": list_roots,
        "sampling_callback": create_message,
        "elicitation_callback": elicit_input,
    }
    async with Client(server, mode=mode, **(callbacks if is_interactive else {})) as client:
        actions = {
            "tools/list": client.list_tools,
            "tools/call": lambda **call: client.call_tool(
                **call, progress_callback=record_progress
            ),
            "prompts/list": client.list_prompts,
            "prompts/get": client.get_prompt,
            "resources/list": client.list_resources,
            "resources/templates/list": client.list_resource_templates,
            "resources/read": client.read_resource,
            "resources/subscribe": client.subscribe_resource,
            "resources/unsubscribe": client.unsubscribe_resource,
            "completion/complete": complete_argument,
            "logging/setLevel": client.set_logging_level,
            "ping": client.send_ping,
        }
        description = {
            "server": _dump_model(client.server_info),
            "capabilities": _dump_model(client.server_capabilities),
            "instructions": client.instructions,
        }
        transcript = [description]
        for action, params in steps:
            if action not in actions:
                continue
            try:
                result = _dump_model(await actions[action](**params))
            except MCPError as error:
                result = {"code": error.code, "message": error.message}
            transcript.append({"action": action, "result": result, "events": events.copy()})
            events.clear()
    return transcript
