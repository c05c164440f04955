"""Runs compiled kernels on the CPU, and on a pool of threads where that pays."""
