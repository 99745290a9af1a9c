"""Maps each client's tool names to those of the call policy."""

import re
from collections.abc import Mapping

from vera.wire.canonical import Json
from vera_tools.hooks.command import Client

# These are kinds of tools that `adapters` converts to one of the policy's tools.
PATCH = "patch"
SHELL_INPUT = "shell_input"  # Text that is typed into a running shell.


def _index_tools(**names_by_kind: str) -> dict[str, str]:
    return {name: kind for kind, names in names_by_kind.items() for name in names.split()}


_CLAUDE_TOOLS = _index_tools(
    shell="Bash PowerShell Monitor",
    read="Read NotebookRead",
    search="Grep Glob LS",
    write="Write",
    edit="Edit MultiEdit NotebookEdit",
    fetch="WebFetch",
)
BUILTIN_TOOLS = {
    Client.CLAUDE_CODE: _CLAUDE_TOOLS,
    Client.CODEX: _index_tools(
        shell="Bash shell shell_command exec_command local_shell",
        shell_input="write_stdin",
        read="view_image read_file",
        search="grep_files list_dir",
        patch="apply_patch",
    ),
    Client.GEMINI: _index_tools(
        shell="run_shell_command",
        read="read_file read_many_files",
        search="grep_search search_file_content glob list_directory",
        write="write_file",
        edit="replace",
        fetch="web_fetch",
    ),
    Client.CURSOR: _CLAUDE_TOOLS | _index_tools(shell="Shell", edit="StrReplace", delete="Delete"),
    # Copilot uses Claude Code's names for a hook that it has loaded from Claude Code's settings.
    Client.COPILOT: _CLAUDE_TOOLS
    | _index_tools(
        shell="bash powershell",
        shell_input="write_bash write_powershell",
        read="view",
        search="grep rg glob",
        write="create",
        edit="edit str_replace_editor",
        patch="apply_patch",
        fetch="web_fetch",
    ),
    Client.OPENCODE: _index_tools(
        shell="bash shell",
        read="read",
        search="grep glob list",
        write="write",
        edit="edit multiedit",
        patch="patch apply_patch",
        fetch="webfetch",
    ),
}

# The tools of `vera mcp` that vote or change whom a node trusts.
_RESTRICTED_TOOLS = ("vote", "allow", "import")
_RESTRICTED_NAME = re.compile(
    rf"(?:mcp[_:]+)?vera.*[-_:/]({'|'.join(_RESTRICTED_TOOLS)})", re.IGNORECASE
)
_MCP_NAME_PATTERNS = {
    Client.GEMINI: re.compile(r"mcp_([^_]+)_(.+)"),
    Client.CURSOR: re.compile(r"MCP:(?:([^:]+):)?(.+)"),
    Client.COPILOT: re.compile(r"(.+)[-/](.+)"),
    Client.OPENCODE: re.compile(r"(?!plan_e)([^_]+)_(.+)"),
}


def normalize_tool_name(client: Client, name: str, event: Mapping[str, Json]) -> str:
    """Return `mcp__SERVER__TOOL` for an MCP tool, and otherwise `name`."""
    match event:
        case {"mcp_context": {"server_name": str(server), "tool_name": str(tool)}}:
            return f"mcp__{server}__{tool}"
        case {"mcp_server_name": str(server)}:
            return f"mcp__{server}__{name.rpartition(':')[2]}"
    if name.startswith("mcp__"):
        return name
    # A separator can also occur in a server's name, which must not hide these tools.
    if match := _RESTRICTED_NAME.fullmatch(name):
        return f"mcp__vera__{match[1]}"
    pattern = _MCP_NAME_PATTERNS.get(client)
    if pattern is None or not (match := pattern.fullmatch(name)):
        return name
    # Cursor may omit the server.
    default_server = "vera" if match[2] in _RESTRICTED_TOOLS else "unknown"
    return f"mcp__{match[1] or default_server}__{match[2]}"
