"""Charters, proposals, ballots and their count, with no IO. See `spec/council.md`."""
