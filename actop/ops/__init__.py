"""The operations. Each is an `Op`: it checks a call, and says which steps compute it."""
