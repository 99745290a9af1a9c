"""The `vera` command: a thin layer over the library."""
