"""sin and cos, from the sine of the distance to the nearest zero of either."""

import math
from fractions import Fraction

from actop.functor.elementary.primitives import at_least, at_most, bitwise
from actop.functor.expression import Value, node
from actop.functor.functions import copysign, fma
from actop.functor.precision import SINGLE, Precision

PI = Fraction("3.14159265358979323846264338327950288419716939937510582097494")


def sin(p: Precision, x: Value) -> Value:
    shifted = fma(x, 1 / math.pi, p.rounder)
    return _or_libm(p, "sin", x, _sine_near(p, x, shifted - p.rounder, parity=shifted))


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
    return at_most(at_least(sine, -1), 1) * copysign(1, bitwise(parity, "shl", p.bits - 1))


def _or_libm(p: Precision, name: str, x: Value, near: Value) -> Value:
    """`near`, or the C library's answer where three pieces of pi are too few."""
    limit = 2.0**17 if p is SINGLE else 2.0**30
    return node("libm", abs(x) > limit, x, near, payload=name)
