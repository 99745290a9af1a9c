"""`vera mcp`: serve a node to a model, and set up a model's client."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal
lazy import asyncio

from vera.directory.node_directory import resolve_directory
from vera.errors import InputError, Refused
from vera.wire.url import normalize_relay_url
from vera.wire.validators import is_digest
from vera_tools.cli.context import CommandContext
from vera_tools.cli.declaration import (
    add_group,
    create_app,
    register_command,
    register_default_action,
)
from vera_tools.cli.options import make_argument, make_flag, make_option
from vera_tools.mcp.agent_setup import set_up_agent, validate_agent_name
from vera_tools.mcp.client_config import (
    AGENTS_PARAGRAPH,
    CLIENTS,
    build_server_command,
    find_program,
    format_claude_hooks,
    format_command_line,
)
lazy from vera import AsyncNode
lazy from vera.meok import parse_issuer_key
lazy from vera_tools.mcp.server import ToolMethod, serve_tools
lazy from vera_tools.mcp.toolsets.activity import ActivityTools
lazy from vera_tools.mcp.toolsets.admin import AdminTools
lazy from vera_tools.mcp.toolsets.attachments import AttachmentDirectory, AttachmentTools
lazy from vera_tools.mcp.toolsets.councils import CouncilTools
lazy from vera_tools.mcp.toolsets.leases import LeaseTools
lazy from vera_tools.mcp.toolsets.messages import MessageTools

ClientName = Literal["claude-code", "claude-desktop", "cursor", "vscode", "codex"]
VotingCouncilsOption = Annotated[
    tuple[str, ...],
    make_option("--vote", "COUNCIL", "Let the model vote in this council; repeatable."),
]
AttachDirectoryOption = Annotated[
    str | None,
    make_option("--attach-dir", "DIRECTORY", "The model may attach its files, and save to it."),
]

app = create_app()
mcp_app = add_group(
    app,
    "mcp",
    "Serve this node to a model, as MCP tools over stdio.",
    "vera mcp config claude-code --invite",
    "vera mcp --dir ./agent --vote ops",
)


@register_default_action(mcp_app)
def serve_mcp(
    context: CommandContext,
    *,
    voting_councils: VotingCouncilsOption = (),
    sov3_urls: Annotated[
        tuple[str, ...], make_option("--sov3-url", "URL", "A server for collect_votes; repeatable.")
    ] = (),
    issuers: Annotated[
        tuple[str, ...], make_option("--issuer", "KEY", "Trust its MEOK attestations; repeatable.")
    ] = (),
    lease_relay: Annotated[
        str | None, make_option("--lease-relay", "URL", "The relay for leases, among several.")
    ] = None,
    admin: Annotated[
        bool, make_flag("--admin", "Add the tools allow, export, import and demo.")
    ] = False,
    files_directory: Annotated[
        str | None,
        make_option("--files", "DIRECTORY", "For export and import. Default: DIR/exchange."),
    ] = None,
    attach_directory: AttachDirectoryOption = None,
) -> None:
    async_node = AsyncNode(context.directory)
    node = async_node.blocking
    if node.identity.is_locked:
        hint = "`vera mcp config CLIENT` gives the agent a key of its own"
        raise Refused("this key is locked, so it is a person's", hint, kind="key_locked")
    council_ids = [_resolve_council_id(context, council) for council in voting_councils]
    attachment_directory = AttachmentDirectory(attach_directory)
    tools = _list_message_tools(MessageTools(node, council_ids, attachment_directory))
    tools.append(AttachmentTools(node, attachment_directory).read_attachment)
    server_urls = [normalize_relay_url(url) for url in sov3_urls]
    issuer_keys = [parse_issuer_key(issuer) for issuer in issuers]
    tools += _list_council_tools(CouncilTools(node, council_ids, server_urls, issuer_keys))
    tools.append(LeaseTools(node, lease_relay).manage_lease)
    tools.append(ActivityTools(node).list_calls)
    if admin:
        exchange_directory = node.directory / "exchange"
        if files_directory:
            exchange_directory = resolve_directory(files_directory)
        tools += _list_admin_tools(AdminTools(node, exchange_directory))
    for council_id in council_ids:
        node.councils.trust(council_id)
    asyncio.run(serve_tools(async_node, tools))


def _list_message_tools(toolset: MessageTools) -> list[ToolMethod]:
    return [
        toolset.get_identity,
        toolset.post_message,
        toolset.send_request,
        toolset.list_messages,
        toolset.mark_read,
        toolset.read_thread,
        toolset.read_envelope,
        toolset.search_messages,
        toolset.erase_message,
        toolset.list_peers,
        toolset.set_profile,
        toolset.verify_log,
    ]


def _list_council_tools(toolset: CouncilTools) -> list[ToolMethod]:
    return [
        toolset.propose_action,
        toolset.list_proposals,
        toolset.cast_vote,
        toolset.collect_votes,
        toolset.verify_attestation,
    ]


def _list_admin_tools(toolset: AdminTools) -> list[ToolMethod]:
    return [toolset.allow_key, toolset.export_log, toolset.import_log, toolset.run_demo]


@register_command(
    mcp_app,
    "config",
    "vera mcp config claude-code --invite",
    "vera mcp config codex --name reviewer --url LINK",
)
def configure_agent(
    context: CommandContext,
    *,
    client_name: Annotated[
        ClientName, make_argument("CLIENT", "The agent's MCP client.", case_sensitive=False)
    ],
    name: Annotated[
        str | None,
        make_option("--name", "NAME", "The name of the agent and its directory. Default: CLIENT."),
    ] = None,
    agent_directory: Annotated[
        str | None, make_option("--agent-dir", "DIRECTORY", "Default: beside your own directory.")
    ] = None,
    invite: Annotated[
        bool, make_flag("--invite", "As an admin, also let the agent into your commons.")
    ] = False,
    url: Annotated[
        str | None, make_option("--url", "LINK", "Also join the agent, with this invite or relay.")
    ] = None,
    voting_councils: VotingCouncilsOption = (),
    attach_directory: AttachDirectoryOption = None,
) -> None:
    """Give an agent its own directory and key, and print its client's setup."""
    if invite and url:
        raise InputError("give --invite or --url, not both", kind="usage")
    name = name or client_name
    directory = _resolve_agent_directory(context, name, agent_directory)
    council_ids = [_resolve_council_id(context, council) for council in voting_councils]
    attach_arguments = []
    if attach_directory is not None:
        attach_arguments = [
            "--attach-dir",
            str(AttachmentDirectory(attach_directory).require_path()),
        ]
    inviter = context.get_node() if invite else None
    agent = set_up_agent(directory, name, council_ids, inviter=inviter, link=url)

    server_command = build_server_command(directory, council_ids) + attach_arguments
    hook_command = [*find_program(), "hook", "--dir", str(directory)]
    client = CLIENTS[client_name]
    result = {
        "agentId": agent.key,
        "dir": str(directory),
        "joined": agent.has_joined,
        "command": server_command,
        "hook": hook_command,
        "file": client.config_path,
        "config": client.format_configuration(server_command),
    }
    lines = [f"The agent's key is {agent.key}\nIts directory is {directory}\n"]
    if not agent.has_joined:
        join_command = format_command_line(["vera", "join", "--dir", str(directory), "--url"])
        lines.append(f"To let it in:\n  {join_command} LINK\n")
    lines += _format_client_setup(client_name, server_command, hook_command)
    context.print_result(result, lines)


def _resolve_agent_directory(context: CommandContext, name: str, override: str | None) -> Path:
    validate_agent_name(name)
    own_directory = context.resolve_directory()
    directory = resolve_directory(
        override or own_directory.with_name(f"{own_directory.name}-agents") / name
    )
    if directory.resolve() == own_directory.resolve():
        raise InputError("the agent would sign with your key", "choose another --agent-dir")
    return directory


def _format_client_setup(
    client_name: str, server_command: list[str], hook_command: list[str]
) -> Iterator[str]:
    client = CLIENTS[client_name]
    if client.add_command:
        yield f"Run:\n  {client.add_command} {format_command_line(server_command)}\n"
        yield f"Or add to {client.config_path}:"
    else:
        yield f"Add to {client.config_path}:"
    yield client.format_configuration(server_command) + "\n"
    if client_name == "claude-code":
        yield "So that it notices new messages, add to .claude/settings.local.json:"
        yield format_claude_hooks(hook_command) + "\n"
    yield f"For AGENTS.md:\n{AGENTS_PARAGRAPH}"


def _resolve_council_id(context: CommandContext, council: str) -> str:
    if is_digest(council.lower()):
        return council.lower()
    return context.get_node().councils.find_council(council).id
