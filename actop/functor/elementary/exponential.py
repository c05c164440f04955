"""exp and its relatives, from exp(x) = 2^n exp(r), where r = x - n ln 2 and |r| <= ln 2 / 2.

Where a division follows anyway, exp(r) is the ratio (b + r) / b, with b = r / expm1(r). Every
other term of that series is zero, so it takes half the work, and its rounding nearly cancels.
"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial
from typing import TypeAlias

from actop.functor import functions as f
from actop.functor.elementary import approximate, unbounded
from actop.functor.elementary.primitives import (
    LN2,
    at_least,
    at_most,
    bitwise,
    mostly,
    vanishing_quotient,
    without_headroom,
)
from actop.functor.expression import Value, ValueLike, where
from actop.functor.functions import fma, series
from actop.functor.precision import Precision, horner
from actop.functor.records import POSITIVE, Range, elementary

Halvings: TypeAlias = int | tuple[Value, int, int]
"""How often to halve: a count, or (a condition, the count where it holds, the count elsewhere)."""


def _with(halvings: Halvings, constant: Callable[[int], float]) -> ValueLike:
    if isinstance(halvings, int):
        return constant(halvings)
    return where(halvings[0], *map(constant, halvings[1:]))


def _nearest_power(p: Precision, x: Value, rate: float, halvings: Halvings) -> tuple[Value, Value]:
    """(2^n halved as asked, n), for the integer n nearest to rate * x / ln 2."""
    magic = _with(halvings, lambda count: p.rounder + p.bias - count)
    shifted = fma(x, rate / math.log(2), magic)
    return bitwise(shifted, "shl", p.fraction_bits), shifted - magic


def reduced(
    p: Precision, x: Value, *, rate: int = 1, halvings: Halvings = 0, pieces: int = 2
) -> tuple[Value, Value]:
    """(s, r) with exp(rate * x) = s * exp(rate * r), and s a power of two, halved as asked.

    `x` must keep the exponent of `s` in range. At the ends of that range `s` is zero and infinity,
    so neither limit costs an instruction. One piece of ln 2 does where a large |x| hides the error
    of `r`.
    """
    s, n = _nearest_power(p, x, rate, halvings)
    r = x
    for piece in p.pieces(LN2, pieces):
        r = fma(n, -piece / rate, r)
    return s, r


def split_exp(
    p: Precision, x: Value, tail: Value | None = None, *, halvings: Halvings = 0, pieces: int = 2
) -> tuple[Value, Value]:
    """(s, q) with exp(x + tail) = s * (1 + q), and s as `reduced` gives it."""
    s, r = reduced(p, x, halvings=halvings, pieces=pieces)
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
    terms = enumerate((1, *p.coefficients("expm1")), start=1)
    q = horner([c * (-rate) ** power for power, c in terms], t) * t
    return s, q


def bernoulli(p: Precision, r: Value, rate: int = 1) -> Value:
    """r / expm1(rate * r), for a rate that is a power of two."""
    even = [c * rate ** (2 * power + 1) for power, c in enumerate(p.coefficients("bernoulli"))]
    return fma(fma(horner(even, r * r), r, -0.5), r, 1 / rate)


def underflow_point(p: Precision, halvings: int = 0) -> float:
    """An argument at which `split_exp` gives s = 0."""
    return (halvings - p.bias) * math.log(2)


def _clamp_halved(p: Precision, x: Value, halvings: int = 1) -> Value:
    return at_most(at_least(x, underflow_point(p, halvings)), (p.bias + 1.25) * math.log(2))


def saturation_point(p: Precision) -> float:
    """exp of this is too large to notice an added 1."""
    return (p.fraction_bits + 4) * math.log(2)


def _scaled_exp(
    p: Precision, x: Value, tails: Sequence[Value], halvings: Halvings, scale: float
) -> Value:
    """exp(x + any tail), halved as asked, and times a power of two at no cost."""
    s, r = reduced(p, x, halvings=halvings)
    return s * horner([c * scale for c in (1, 1, *p.coefficients("expm1"))], sum(tails, r))


def exp_without_overflow(p: Precision, x: Value, *tails: Value) -> Value:
    x = at_least(x, underflow_point(p, -p.headroom))
    if p.headroom:
        return _scaled_exp(p, x, tails, -p.headroom, 2.0**-p.headroom)
    s, q = split_exp(p, x)
    return fma(s, q, s)


def _exp_over_all(p: Precision, x: Value, *tails: Value) -> Value:
    """exp(x) from the least subnormal number to overflow, with one scale for each sign of x."""
    halvings = x < 0, -p.headroom, 1
    halved = _scaled_exp(p, _clamp_halved(p, x, -p.headroom), tails, halvings, 1)
    return halved * _with(halvings, lambda count: 2.0**count)


def _exp_range(x: Range) -> Range:
    return Range(math.exp(min(x.low, 700)), math.exp(x.high) if x.high < 88 else math.inf)


@elementary(
    numpy="exp",
    torch="exp",
    slope=lambda y, x: y,
    range=_exp_range,
    shortcut=(Range(high=70), exp_without_overflow),
    approximation=approximate.exp,
    tail=unbounded.exponential,
    is_level_at_zero=True,
)
def exp(p: Precision, x: Value, *tails: Value) -> Value:
    if p.headroom:
        is_huge, usual = x > (p.bias - p.headroom) * math.log(2), exp_without_overflow(p, x, *tails)
        return mostly(is_huge, usual, partial(_exp_over_all, p), x, *tails)
    # The top of the range needs 2^(bias + 1), which does not exist: build half of it.
    s, q = split_exp(p, _clamp_halved(p, x), *tails, halvings=1)
    return s * fma(q, 2, 2)


@elementary(
    slope=lambda y, x: y,
    range=Range(0, 1),
    approximation=approximate.exp,
    is_level_at_zero=True,
    plain=f.exp,
)
def _rough_exp(p: Precision, x: Value) -> Value:
    if p.bits == 64 or p.headroom:
        return exp_without_overflow(p, x)
    s, r = reduced(p, at_least(x, underflow_point(p)), pieces=1)
    return fma(s, fma(p.polynomial("expm1_rough", r), r * r, r), s)


@elementary(
    numpy="exp2",
    torch="exp2",
    slope=lambda y, x: y * math.log(2),
    range=POSITIVE,
    tail=lambda p, x: unbounded.exponential(p, x * math.log(2)),
    is_level_at_zero=True,
)
def exp2(p: Precision, x: Value, *tails: Value) -> Value:
    if not p.headroom:
        return _exp2(p, 1, at_most(at_least(x, 1 - p.bias), p.bias + 1.25), *tails)

    def over_all(x: Value, *tails: Value) -> Value:
        return _exp2(p, (x < 0, -p.headroom, 1), at_most(x, p.bias + 1.25), *tails)

    x = at_least(x, -p.headroom - p.bias)
    return mostly(x > p.bias - p.headroom, _exp2(p, -p.headroom, x, *tails), over_all, x, *tails)


def _exp2(p: Precision, halvings: Halvings, x: Value, *tails: Value) -> Value:
    s, n = _nearest_power(p, x, math.log(2), halvings)
    r, rest = sum(tails, x - n), _with(halvings, lambda count: 2.0**count)
    return s * fma(p.polynomial("exp2", r), r * rest, rest)


def _expm1_of_negative(p: Precision, x: Value) -> Value:
    s, q = split_exp(p, at_least(x, -saturation_point(p)), pieces=1)
    return fma(s, q, s - 1)


@elementary(
    numpy="expm1",
    torch="expm1",
    slope=lambda y, x: f.exp(x),
    shortcut=(Range(high=0), _expm1_of_negative),
    range=lambda x: Range(-1, max(_exp_range(x).high - 1, 0)),
    approximation=approximate.expm1,
    tail=unbounded.exponential,
    is_linear_at_zero=True,
)
def expm1(p: Precision, x: Value) -> Value:
    s, q = split_exp(p, _clamp_halved(p, x), halvings=1)
    half = fma(s, q, s - 0.5)
    return half + half


def _exprel_slope(y: Value, x: Value) -> Value:
    near = series([(n + 1) / math.factorial(n + 2) for n in range(30)], x)
    far = where(x > 0, fma(y, 1 - 1 / x, 1 / x), (f.exp(x) - y) / x)
    return where(abs(x) < 1, near, far)


@elementary(
    scipy="exprel",
    slope=_exprel_slope,
    range=POSITIVE,
    plain=lambda x: where(
        (abs(x) < 1e-20) | (x == math.inf), x + 1, f.expm1(x / 2) / x * (f.exp(x / 2) + 1)
    ),
    is_level_at_zero=True,
)
def exprel(p: Precision, x: Value) -> Value:
    """expm1(x) / x. Both are scaled down, since expm1 overflows before the quotient does."""
    halvings = p.bias.bit_length() + 1
    x, scale = at_most(x, (p.bias + halvings) * math.log(2)), 2.0**-halvings
    s, q = split_exp(p, at_least(x, -saturation_point(p)), halvings=halvings)
    return where(abs(x) < p.epsilon / 4, 1, fma(s, q, s - scale) / (x * scale))


@elementary(
    scipy="expit",
    torch="sigmoid expit",
    slope=lambda y, x: f.expit_slope(x),
    range=lambda x: Range(_exp_range(Range(min(x.low, 0))).low / 2, 1),
    approximation=approximate.expit,
    tail=unbounded.exponential,
    is_level_at_zero=True,
    plain=lambda x: 1 / (1 + f.exp(-x)),
)
def expit(p: Precision, x: Value) -> Value:
    """1 / (1 + s * exp(-r)). Far to the left `s` is infinite."""
    right, left = -underflow_point(p, p.headroom), -(p.bias + 1 + p.headroom) * math.log(2)
    s, r = reduced(p, at_least(at_most(x, right), left), rate=-1, halvings=p.headroom)
    b = bernoulli(p, r)
    top = without_headroom(p, b + r)
    return vanishing_quotient(top, fma(s, b, top))
