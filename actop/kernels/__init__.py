"""Kernels that make sums of their own, and end in a formula."""
