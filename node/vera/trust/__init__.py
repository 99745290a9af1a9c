"""Determines the access level of each key from trust roots, permits and the local allow-list."""
