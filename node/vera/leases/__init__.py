"""Exclusive leases on task names and paths. See `spec/leases.md`."""
