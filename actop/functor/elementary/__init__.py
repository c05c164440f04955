"""The functions that formulas are made of, each with its `Record`.

A lowering writes a function in arithmetic and bit operations, once for every target. It takes the
precision first. Only rare arguments take a branch, such as a huge angle, or betaln's below zero.
"""

from actop.functor.elementary import (  # noqa: F401  (each adds its records)
    arcs,
    arithmetic,
    beta,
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
    quantiles,
    reductions,
    rounding,
    trigonometric,
)
