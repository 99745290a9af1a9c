"""The call policy: which tool calls are allowed, are denied, or need a council's approval."""
