"""Layers on host arrays that are cut into tiles, for GPUs and the CPU to take in turn."""
