"""Attention's kernels: tiled ones for the CPU, and one that mends a library's result on a GPU."""
