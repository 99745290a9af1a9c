"""CLI commands by topic. Each module registers them on its `app`, and imports no sibling."""
