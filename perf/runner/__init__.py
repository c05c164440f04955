"""Runs the benchmarks, stores their figures and compares them. Only `child` imports actop."""
