"""The formats that are signed and transmitted: canonical JSON, keys, envelopes and notes."""
