"""Reads a shell line, and lists what each of its commands would do. Nothing is executed."""
