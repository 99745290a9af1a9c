"""The gate service: it obtains approvals for tool calls, and consumes each one once."""
