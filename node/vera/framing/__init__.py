"""Marks a peer's text as untrusted data, so that a model does not treat it as instructions."""
