"""Objects that hold arrays. Each module unwraps its own, calls again, and wraps the results."""
