"""Exchanging envelopes with relays: joining, pulling, signing, pushing and waiting for changes."""
