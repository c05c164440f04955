"""exp and its relatives, from exp(x) = 2^n * (1 + q), where |x - n ln 2| <= ln 2 / 2."""

import math
from fractions import Fraction

from actop.functor.elementary.primitives import at_least, at_most, bitwise
from actop.functor.expression import Value, where
from actop.functor.functions import copysign, fma, quotient
from actop.functor.precision import Precision, horner

LN2 = Fraction("0.69314718055994530941723212145817656807550013436025525412068")


def split_exp(
    p: Precision, x: Value, tail: Value | None = None, *, halvings: int = 0, pieces: int = 2
) -> tuple[Value, Value]:
    """(s, q) with exp(x + tail) = s * (1 + q) and s a power of two, halved as often as asked.

    `x` must keep the exponent of `s` in range. At the very bottom of that range `s` is zero,
    which is how underflow costs no instruction. One piece of ln 2 does where a large |x| hides
    the error of `q`.
    """
    magic = p.rounder + p.bias - halvings
    shifted = fma(x, 1 / math.log(2), magic)
    n, r = shifted - magic, x
    for piece in p.pieces(LN2, pieces):
        r = fma(n, -piece, r)
    if tail is not None:
        r = r + tail
    return bitwise(shifted, "shl", p.fraction_bits), fma(p.polynomial("expm1", r), r * r, r)


def underflow_point(p: Precision, halvings: int = 0) -> float:
    """An argument at which `split_exp` gives s = 0."""
    return (halvings - p.bias) * math.log(2)


def _clamp_halved(p: Precision, x: Value) -> Value:
    return at_most(at_least(x, underflow_point(p, halvings=1)), (p.bias + 1.25) * math.log(2))


def _saturation_point(p: Precision) -> float:
    """exp of this is too large to notice an added 1."""
    return (p.fraction_bits + 4) * math.log(2)


def exp(p: Precision, x: Value, tail: Value | None = None) -> Value:
    # The top of the range needs 2^(bias + 1), which does not exist: build half of it.
    s, q = split_exp(p, _clamp_halved(p, x), tail, halvings=1)
    return s * fma(q, 2, 2)


def exp_without_overflow(p: Precision, x: Value) -> Value:
    s, q = split_exp(p, at_least(x, underflow_point(p)))
    return fma(s, q, s)


def expm1(p: Precision, x: Value) -> Value:
    s, q = split_exp(p, _clamp_halved(p, x), halvings=1)
    half = fma(s, q, s - 0.5)
    return half + half


def expm1_of_negative(p: Precision, x: Value) -> Value:
    s, q = split_exp(p, at_least(x, -_saturation_point(p)), pieces=1)
    return fma(s, q, s - 1)


def tanh(p: Precision, x: Value) -> Value:
    """h / (h + 1) with h = expm1(2|x|) / 2: nothing cancels, and it cannot pass 1."""
    # `split_exp` of 2|x|, with the doubling moved into its constants.
    size, magic = at_most(abs(x), _saturation_point(p) / 2), p.rounder + p.bias
    shifted = fma(size, 2 / math.log(2), magic)
    r, s = fma(shifted - magic, -math.log(2) / 2, size), bitwise(shifted, "shl", p.fraction_bits)
    stretched = [c * 2 ** (power + 1) for power, c in enumerate(p.coefficients("expm1"))]
    h = fma(s, fma(horner(stretched, r), r * r, r), fma(s, 0.5, -0.5))
    return copysign(quotient(h, h + 1), x)


def expit(p: Precision, x: Value) -> Value:
    e = exp_without_overflow(p, -abs(x))
    return quotient(where(x < 0, e, 1), e + 1)
