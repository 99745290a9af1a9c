"""Tamper evidence for logs: sender chains, Merkle trees, checkpoints and offline proofs."""
