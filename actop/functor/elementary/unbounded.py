"""Arithmetic with the digits of a float type, and an exponent that has no limits."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

from actop.functor import functions as f
from actop.functor.elementary.primitives import (
    LN2,
    at_least,
    bitwise,
    exponent_of,
    normalised,
    power_of_two,
)
from actop.functor.expression import Value, apply, number, where
from actop.functor.functions import clip, copysign, exp, rint
from actop.functor.precision import Precision, horner

_ZERO_EXPONENT = -(2.0**22)  # below any other, so that a sum never scales a term away for a zero
_FAR = 2.0**17  # an argument of exp, whose result's exponent still fits float32's digits
_MOST_DRIFT = 24  # octaves; normalising every product would treble the code


class Unbounded(NamedTuple):
    """fraction * 2^exponent. The fraction is 0, infinite, NaN, or within `drift` octaves of 1."""

    fraction: Value
    exponent: Value
    drift: int = 1


def of(p: Precision, x: Value) -> Unbounded:
    size, offset = normalised(replace(p, reads_subnormals=True), abs(x))
    return _split(p, copysign(size, x), exponent_of(p, size, offset))


def _scaled(p: Precision, fraction: Value, exponent: Value) -> Unbounded:
    """fraction * 2^exponent, for a fraction that is not subnormal."""
    return _split(p, fraction, exponent_of(p, *normalised(p, abs(fraction))) + exponent)


def _split(p: Precision, x: Value, exponent: Value) -> Unbounded:
    """The digits of `x`, with this exponent in place of its own."""
    sign_and_fraction = bitwise(x, "and_", 2 ** (p.bits - 1) + 2**p.fraction_bits - 1)
    is_ordinary = (x != 0) & (abs(x) < math.inf)
    fraction = where(is_ordinary, bitwise(sign_and_fraction, "or_", p.pattern(1)), x)
    return Unbounded(fraction, where(x == 0, _ZERO_EXPONENT, exponent))


def infinitesimal(sign: Value, place: int) -> Unbounded:
    """A number below any float. Two of different `place` have no ratio that a float can hold."""
    return Unbounded(sign, number(-(2**14) - 2**12 * (place % 4)))


def rounded(p: Precision, x: Unbounded) -> Value:
    half = rint(x.exponent * 0.5)
    return x.fraction * power_of_two(p, half) * power_of_two(p, x.exponent - half)


def negative(_: Precision, x: Unbounded) -> Unbounded:
    return x._replace(fraction=-x.fraction)


def absolute(_: Precision, x: Unbounded) -> Unbounded:
    return x._replace(fraction=abs(x.fraction))


def _within_drift(p: Precision, fraction: Value, exponent: Value, drift: int) -> Unbounded:
    return (
        _scaled(p, fraction, exponent)
        if drift > _MOST_DRIFT
        else Unbounded(fraction, exponent, drift)
    )


def multiply(p: Precision, a: Unbounded, b: Unbounded) -> Unbounded:
    return _within_drift(p, a.fraction * b.fraction, a.exponent + b.exponent, a.drift + b.drift)


def times(p: Precision, a: Unbounded, b: Unbounded) -> Unbounded:
    """a * b, but zero if either factor is, even where the other is not finite."""
    is_zero = (a.fraction == 0) | (b.fraction == 0)
    return choose(is_zero, Unbounded(number(0), number(_ZERO_EXPONENT)), multiply(p, a, b))


def fma(p: Precision, a: Unbounded, b: Unbounded, c: Unbounded) -> Unbounded:
    """a * b + c, with the product's rounding error added too."""
    product = multiply(p, a, b)
    error = f.fma(a.fraction, b.fraction, -(a.fraction * b.fraction))
    lost = _scaled(p, where(error != error, 0, error), a.exponent + b.exponent)
    return add(p, add(p, product, c), lost)


def divide(p: Precision, a: Unbounded, b: Unbounded) -> Unbounded:
    return _within_drift(p, a.fraction / b.fraction, a.exponent - b.exponent, a.drift + b.drift)


def add(p: Precision, a: Unbounded, b: Unbounded) -> Unbounded:
    top = at_least(a.exponent, b.exponent)
    scale_a, scale_b = (power_of_two(p, term.exponent - top) for term in (a, b))
    return _scaled(p, f.fma(a.fraction, scale_a, b.fraction * scale_b), top)


def subtract(p: Precision, a: Unbounded, b: Unbounded) -> Unbounded:
    return add(p, a, negative(p, b))


def sqrt(p: Precision, x: Unbounded) -> Unbounded:
    half = rint(x.exponent * 0.5)
    return _scaled(p, apply("sqrt", x.fraction * power_of_two(p, x.exponent - 2 * half)), half)


def exponential(p: Precision, x: Value) -> Unbounded:
    """exp(x), which stops growing above `_FAR`, and is exactly zero below `-_FAR`."""
    r = clip(x, -_FAR, _FAR)
    n = rint(r * (1 / math.log(2)))
    for piece in p.pieces(LN2, 2):
        r = f.fma(n, -piece, r)
    return _scaled(p, where(x < -_FAR, 0, exp(clip(r, -1, 1))), n)


def erfc_tail(p: Precision, x: Value) -> Unbounded:
    """erfc(x) for an x past 9, from its asymptotic series."""
    series = horner([1, -1, 3, -15, 105, -945], 0.5 / (x * x)) / (x * math.sqrt(math.pi))
    return multiply(p, exponential(p, -(x * x)), of(p, series))


def power_of_size(p: Precision, x: Unbounded, y: Value) -> Unbounded:
    """|x|^y, for twice the type's range."""
    size = _scaled(p, abs(x.fraction), x.exponent)
    if y.op == "constant" and y.payload in (-2, -1, 2, 3, 4):  # spares compiling a general power
        whole = reduce(partial(multiply, p), [size] * abs(int(y.payload)))
        return whole if y.payload > 0 else divide(p, of(p, number(1)), whole)
    # With the fraction near 1, its power leaves the range no sooner than the whole does.
    is_high = size.fraction > math.sqrt(2)
    fraction, octaves = where(is_high, size.fraction * 0.5, size.fraction), size.exponent + is_high
    root, whole_octaves = of(p, fraction ** (y * 0.5)), rint(octaves * y)
    rest = _scaled(p, exp(f.fma(octaves, y, -whole_octaves) * math.log(2)), whole_octaves)
    return multiply(p, multiply(p, root, root), rest)


def choose(condition: Value, a: Unbounded, b: Unbounded) -> Unbounded:
    fraction = where(condition, a.fraction, b.fraction)
    exponent = where(condition, a.exponent, b.exponent)
    return Unbounded(fraction, exponent, max(a.drift, b.drift))
