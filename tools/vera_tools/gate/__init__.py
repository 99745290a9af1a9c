"""Adapters that put the gate service in front of an MCP server or a command."""
