"""exp and its relatives, from exp(x) = 2^n exp(r), where r = x - n ln 2 and |r| <= ln 2 / 2.

Where a division follows anyway, exp(r) is the ratio (b + r) / b, with b = r / expm1(r). Every
other term of that series is zero, so it takes half the work, and its rounding nearly cancels.
"""

import math
from fractions import Fraction

from actop.functor.elementary.primitives import at_least, at_most, bitwise, vanishing_quotient
from actop.functor.expression import Value
from actop.functor.functions import copysign, fma, quotient
from actop.functor.precision import Precision, horner

LN2 = Fraction("0.69314718055994530941723212145817656807550013436025525412068")


def _nearest_power(p: Precision, x: Value, rate: float, halvings: int) -> tuple[Value, Value]:
    """(2^n halved as asked, n), for the integer n nearest to rate * x / ln 2."""
    magic = p.rounder + p.bias - halvings
    shifted = fma(x, rate / math.log(2), magic)
    return bitwise(shifted, "shl", p.fraction_bits), shifted - magic


def _reduce(
    p: Precision, x: Value, *, sign: int = 1, halvings: int = 0, pieces: int = 2
) -> tuple[Value, Value]:
    """(s, r) with exp(sign * x) = s * exp(sign * r), and s a power of two, halved as asked.

    `x` must keep the exponent of `s` in range. At the ends of that range `s` is zero and infinity,
    so neither limit costs an instruction. One piece of ln 2 does where a large |x| hides the error
    of `r`.
    """
    s, n = _nearest_power(p, x, sign, halvings)
    r = x
    for piece in p.pieces(LN2, pieces):
        r = fma(n, -sign * piece, r)
    return s, r


def split_exp(
    p: Precision, x: Value, tail: Value | None = None, *, halvings: int = 0, pieces: int = 2
) -> tuple[Value, Value]:
    """(s, q) with exp(x + tail) = s * (1 + q), and s as `_reduce` gives it."""
    s, r = _reduce(p, x, halvings=halvings, pieces=pieces)
    if tail is not None:
        r = r + tail
    return s, fma(p.polynomial("expm1", r), r * r, r)


def split_gaussian(
    p: Precision, a: Value, rate: float, *, halvings: int = 0
) -> tuple[Value, Value]:
    """`split_exp` of -rate * a^2, for a rate that is a power of two.

    Rounding a^2 would cost up to 700 ULP, so it is reduced inside a fused multiply-add, by a piece
    of ln 2 short enough for its multiples to be exact.
    """
    s, n = _nearest_power(p, a * a, -rate, halvings)
    unit = 2 ** (p.fraction_bits - p.bias.bit_length())
    short = Fraction(round(LN2 * unit), unit)
    t = fma(n, float(LN2 - short) / rate, fma(a, a, n * (float(short) / rate)))  # r = -rate * t
    series = enumerate((1, *p.coefficients("expm1")), start=1)
    q = horner([c * (-rate) ** power for power, c in series], t) * t
    return s, q


def _bernoulli(p: Precision, r: Value) -> Value:
    """r / expm1(r)."""
    return fma(fma(p.polynomial("bernoulli", r * r), r, -0.5), r, 1)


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
    """h / (h + b) with h = b * expm1(2|x|) / 2: nothing cancels, and it cannot pass 1."""
    size = at_most(abs(x), _saturation_point(p) / 2)
    half, r = _reduce(p, size + size, halvings=1, pieces=1)
    b = _bernoulli(p, r)
    h = fma(half - 0.5, b, half * r)
    return copysign(quotient(h, h + b), x)


def expit(p: Precision, x: Value) -> Value:
    """1 / (1 + s * exp(-r)). Far to the left `s` is infinite."""
    x = at_least(at_most(x, -underflow_point(p)), -(p.bias + 1) * math.log(2))
    s, r = _reduce(p, x, sign=-1)
    b = _bernoulli(p, r)
    return vanishing_quotient(b + r, fma(s, b, b + r))
