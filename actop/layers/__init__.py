"""The layers as users call them. Each turns its arguments into an `Op`, and runs that."""
