"""The files and databases in a node's directory."""
