"""Formulas as expression graphs: tracing, derivatives and elementary functions. No arrays here.

A formula is run on symbols. Handing it to `@njit` instead would mean scalar calls to libm, float32
promoted by any constant, no 16-bit floats, and gradients by hand. One graph serves all dtypes:
whatever depends on the dtype is a choice in the graph, which lowering decides.
"""
