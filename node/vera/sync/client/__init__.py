"""HTTP clients for one relay, and the checks on what it returns."""
