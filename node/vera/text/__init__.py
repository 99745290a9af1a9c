"""Escaping and formatting of text for display."""
