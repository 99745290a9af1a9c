"""Councils on a node: reading them from the log, and signing charters, proposals and ballots."""
