"""Composing and reading messages: the inbox, read markers, threads, search and profiles."""
