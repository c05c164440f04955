"""Attention as an operation: its shapes, its score, its steps on each device, and its form in torch."""
