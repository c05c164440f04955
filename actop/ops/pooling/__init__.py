"""Pooling as an operation."""
