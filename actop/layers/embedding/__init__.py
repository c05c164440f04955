"""Quantized embedding tables, and the lookup of bags in them."""
