"""The envelope store that nodes and relays share: an append-only file, its head and its index.

An envelope is parsed and authenticated (`ingest`), classified as new, duplicate or fork
(`staging`), written and synced to disk (`journal.Journal.append_lines`), and then indexed
(`indexing`). `store.Store` runs the last three steps under the write lock.
"""
