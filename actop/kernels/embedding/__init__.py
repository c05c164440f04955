"""Kernels that look up quantized rows, pool them in bags, and end in a formula."""
