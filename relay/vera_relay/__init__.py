"""The relay, which orders and serves envelopes. It is trusted only to be available."""
