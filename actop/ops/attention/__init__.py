"""Attention as an operation: its shapes, its score, its steps, and its forms in torch."""
