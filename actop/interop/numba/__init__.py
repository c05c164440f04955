"""Operators inside the user's own `@njit` and `@cuda.jit` functions."""
