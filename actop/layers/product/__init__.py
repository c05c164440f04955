"""`matmul` and `linear`."""
