"""One module for each client that `vera protect` supports."""
