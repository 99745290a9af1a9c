"""The background service that keeps the relay of a node directory running."""
