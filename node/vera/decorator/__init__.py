"""`guarded`, and its adapters for agent frameworks. It imports none that is not in use."""
