"""The functions that formulas are made of, each with its `Record`.

A lowering writes a function in arithmetic and bit operations, once for every target. It takes the
precision first. None branches, except to the C library for a huge angle or quotient.
"""

from actop.functor.elementary import (  # noqa: F401  (each adds its records)
    arcs,
    arithmetic,
    choices,
    conversions,
    exponential,
    floats,
    gamma,
    gathers,
    gaussian,
    hyperbolic,
    logarithm,
    logic,
    powers,
    reductions,
    rounding,
    trigonometric,
)
