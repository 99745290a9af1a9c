"""Operating system access: files, SQLite, the clock, cancellation and retry delays."""
