"""A formula as an operation, element-wise or along an axis."""
