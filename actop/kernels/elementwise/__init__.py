"""Kernels that map a formula over arrays, and may sum an output over some axes."""
