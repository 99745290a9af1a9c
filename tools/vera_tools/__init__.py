"""User-facing tools: the CLI, the console, the MCP server, the gate's proxy and the demo."""
