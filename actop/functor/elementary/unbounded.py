"""Arithmetic with the digits of a float type, and an exponent that has no limits."""

from __future__ import annotations

import math
from functools import partial, reduce
from typing import NamedTuple

from actop.functor.elementary.primitives import at_least, bitwise, power_of_two
from actop.functor.expression import Value, apply, number, where
from actop.functor.functions import exp, fma, rint
from actop.functor.precision import Precision, horner

_ZERO_EXPONENT = -(2.0**22)  # below any other, so that a sum never scales a term away for a zero
_MOST_DRIFT = 24  # octaves; normalising every product would treble the code


class Unbounded(NamedTuple):
    """fraction * 2^exponent. The fraction is 0, infinite, NaN, or within `drift` octaves of 1."""

    fraction: Value
    exponent: Value
    drift: int = 1


def of(p: Precision, x: Value, exponent: Value | float = 0) -> Unbounded:
    """x * 2^exponent. A subnormal `x` counts as zero."""
    size, unit = abs(x), 2.0**p.fraction_bits
    own = bitwise(bitwise(size, "lshr", p.fraction_bits), "or_", p.pattern(unit)) - (unit + p.bias)
    sign_and_fraction = bitwise(x, "and_", 2 ** (p.bits - 1) + 2**p.fraction_bits - 1)
    is_zero = size < p.smallest_normal
    fraction = where(size < math.inf, bitwise(sign_and_fraction, "or_", p.pattern(1)), x)
    return Unbounded(
        where(is_zero, x * 0, fraction), where(is_zero, _ZERO_EXPONENT, own + exponent)
    )


def rounded(p: Precision, x: Unbounded) -> Value:
    half = rint(x.exponent * 0.5)
    return x.fraction * power_of_two(p, half) * power_of_two(p, x.exponent - half)


def negative(_: Precision, x: Unbounded) -> Unbounded:
    return x._replace(fraction=-x.fraction)


def _within_drift(p: Precision, fraction: Value, exponent: Value, drift: int) -> Unbounded:
    return (
        of(p, fraction, exponent) if drift > _MOST_DRIFT else Unbounded(fraction, exponent, drift)
    )


def multiply(p: Precision, a: Unbounded, b: Unbounded) -> Unbounded:
    return _within_drift(p, a.fraction * b.fraction, a.exponent + b.exponent, a.drift + b.drift)


def divide(p: Precision, a: Unbounded, b: Unbounded) -> Unbounded:
    return _within_drift(p, a.fraction / b.fraction, a.exponent - b.exponent, a.drift + b.drift)


def add(p: Precision, a: Unbounded, b: Unbounded) -> Unbounded:
    top = at_least(a.exponent, b.exponent)
    scale_a, scale_b = (power_of_two(p, term.exponent - top) for term in (a, b))
    return of(p, fma(a.fraction, scale_a, b.fraction * scale_b), top)


def subtract(p: Precision, a: Unbounded, b: Unbounded) -> Unbounded:
    return add(p, a, negative(p, b))


def sqrt(p: Precision, x: Unbounded) -> Unbounded:
    half = rint(x.exponent * 0.5)
    return of(p, apply("sqrt", x.fraction * power_of_two(p, x.exponent - 2 * half)), half)


def exponential(p: Precision, x: Value) -> Unbounded:
    """Good for twice the type's range, which is past its subnormal numbers."""
    root = of(p, exp(x * 0.5))
    return multiply(p, root, root)


def erfc_tail(p: Precision, x: Value) -> Unbounded:
    """erfc(x) for an x past 9, from its asymptotic series."""
    series = horner([1, -1, 3, -15, 105, -945], 0.5 / (x * x)) / (x * math.sqrt(math.pi))
    return multiply(p, exponential(p, -(x * x)), of(p, series))


def power_of_size(p: Precision, x: Unbounded, y: Value) -> Unbounded:
    """|x|^y, for twice the type's range."""
    size = of(p, abs(x.fraction), x.exponent)
    if y.op == "constant" and y.payload in (-2, -1, 2, 3, 4):  # spares compiling a general power
        whole = reduce(partial(multiply, p), [size] * abs(int(y.payload)))
        return whole if y.payload > 0 else divide(p, of(p, number(1)), whole)
    # With the fraction near 1, its power leaves the range no sooner than the whole does.
    is_high = size.fraction > math.sqrt(2)
    fraction, octaves = where(is_high, size.fraction * 0.5, size.fraction), size.exponent + is_high
    root, whole_octaves = of(p, fraction ** (y * 0.5)), rint(octaves * y)
    rest = of(p, exp(fma(octaves, y, -whole_octaves) * math.log(2)), whole_octaves)
    return multiply(p, multiply(p, root, root), rest)


def choose(condition: Value, a: Unbounded, b: Unbounded) -> Unbounded:
    fraction = where(condition, a.fraction, b.fraction)
    exponent = where(condition, a.exponent, b.exponent)
    return Unbounded(fraction, exponent, max(a.drift, b.drift))
