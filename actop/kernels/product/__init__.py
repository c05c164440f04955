"""The kernel for matrix products."""
