"""Two-dimensional convolutions."""
