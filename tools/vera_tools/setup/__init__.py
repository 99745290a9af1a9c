"""`vera init`, `vera service` and `vera doctor`."""
