"""Layers: a sum of products, then one fused pass for the bias, the residual and the activation."""
