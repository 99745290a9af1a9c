"""Benchmarks. They are not part of the wheel."""
