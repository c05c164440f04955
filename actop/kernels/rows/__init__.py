"""Kernels for a formula with reductions, which take each row through all its passes."""
