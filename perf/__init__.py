"""Benchmarks and the accuracy sweep. Run them from the root of a checkout."""
