"""`vera mcp`: serves a node to a model as MCP tools."""
