"""sin, cos and tan, from the distance to the nearest multiple of pi / 2."""

import math
from fractions import Fraction

from actop.functor import functions as f
from actop.functor.elementary.primitives import (
    at_least,
    at_most,
    exact_product,
    exact_sum,
    with_parity,
)
from actop.functor.expression import Value, node, number, where
from actop.functor.functions import copysign, fma, rint, series
from actop.functor.precision import Precision
from actop.functor.records import UNIT, elementary, record

PI = Fraction("3.14159265358979323846264338327950288419716939937510582097494")

record("deg2rad", numpy="deg2rad radians", torch="deg2rad", call=lambda x: x * (math.pi / 180))
record("rad2deg", numpy="rad2deg degrees", torch="rad2deg", call=lambda x: x * (180 / math.pi))


@elementary(
    numpy="sin", torch="sin", slope=lambda y, x: f.cos(x), range=UNIT, is_linear_at_zero=True
)
def sin(p: Precision, x: Value) -> Value:
    shifted = fma(x, 1 / math.pi, p.rounder)
    return _or_libm(p, "sin", x, _sine_near(p, x, shifted - p.rounder, parity=shifted))


@elementary(
    numpy="cos", torch="cos", slope=lambda y, x: -f.sin(x), range=UNIT, is_level_at_zero=True
)
def cos(p: Precision, x: Value) -> Value:
    # cos(x) = (-1)^n sin(x - (n - 1/2) pi)
    shifted = fma(x, 1 / math.pi, 0.5) + p.rounder
    return _or_libm(p, "cos", x, _sine_near(p, x, (shifted - p.rounder) - 0.5, parity=shifted))


def _sine_near(p: Precision, x: Value, turns: Value, parity: Value) -> Value:
    """sin(x - turns * pi), negated where the lowest bit of `parity` is set."""
    r = x
    for piece in p.pieces(PI, 3):
        r = fma(turns, -piece, r)
    square = r * r
    sine = fma(p.polynomial("sin", square), square * r, r)
    return with_parity(p, at_most(at_least(sine, -1), 1), parity)


@elementary(numpy="tan", torch="tan", slope=lambda y, x: fma(y, y, 1), is_linear_at_zero=True)
def tan(p: Precision, x: Value) -> Value:
    """tan(r), or -1 / tan(r) an odd number of quarter turns away. r keeps its rounding error."""
    shifted = fma(abs(x), 2 / math.pi, p.rounder)
    turns, (high, middle, low) = shifted - p.rounder, p.pieces(-PI / 2, 3)
    step, step_tail = exact_product(turns, middle)
    r, tail = exact_sum(fma(turns, high, abs(x)), step)
    square = r * r
    near = r + fma(p.polynomial("tan", square), square * r, fma(turns, low, tail + step_tail))
    is_odd = with_parity(p, number(1), shifted) < 0
    return _or_libm(p, "tan", x, where(is_odd, -1 / near, near) * copysign(1, x))


def _or_libm(p: Precision, name: str, x: Value, near: Value) -> Value:
    """`near`, or the C library's answer where three pieces of pi are too few."""
    limit = 2.0**17 if p.bits == 32 else 2.0**30
    return node("libm", abs(x) > limit, near, x, payload=name)


def _sinc_slope(y: Value, x: Value) -> Value:
    angle = x * math.pi
    terms = [(-1) ** n * 2 * n * math.pi / math.factorial(2 * n + 1) for n in range(1, 20)]
    return where(abs(angle) < 1, angle * series(terms, angle * angle), (f.cos(angle) - y) / x)


@elementary(numpy="sinc", torch="sinc", slope=_sinc_slope, range=UNIT, is_level_at_zero=True)
def sinc(p: Precision, x: Value) -> Value:
    """sin(pi x) / (pi x), from the exact distance to the nearest integer, as pi * x would round."""
    n = rint(x)
    r, half = x - n, n * 0.5
    share = where(n == 0, 1, r / where(rint(half) == half, x, -x))
    return fma(share * (r * r), p.polynomial("sinc", r * r), share)
