"""`vera console`: a local web interface for voting, messages, membership and health."""
