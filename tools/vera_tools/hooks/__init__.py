"""The hook that a coding agent's client runs for each tool call, and the daemon behind it."""
