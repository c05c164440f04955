"""The accuracy contract, its references, and the sweep that proves it."""
