"""Recovery codes, and the replacement of a node's key by a rotation or a recovery."""
