"""log and its relatives, from x = 2^k * (1 + f), where 1 + f lies between sqrt(1/2) and sqrt(2)."""

import math
from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction
from functools import partial
from typing import Any

from actop.functor.elementary import approximate
from actop.functor.elementary.exponential import exp, exp2, exp_without_overflow
from actop.functor.elementary.primitives import (
    LN2,
    at_most,
    bitwise,
    exact_product,
    exact_sum,
    exponent_of,
    is_nothing,
    mostly,
    normalised,
)
from actop.functor.expression import FALSE, TRUE, Value, ValueLike, apply, number, where
from actop.functor.functions import clip, copysign, detach, expit, fma, over
from actop.functor.precision import Precision
from actop.functor.records import ANY, NEGATIVE, POSITIVE, Range, elementary, record

_LN10 = Fraction("2.30258509299404568401799145468436420760110148862877297603333")


def split_log(p: Precision, x: Value, is_small: Value | None = None) -> tuple[Value, Value]:
    """(k, f) for a positive, finite x. Where `is_small` is given and holds, `x` is scaled up."""
    start, (x, offset) = p.pattern(math.sqrt(0.5)), normalised(p, x, is_small)
    moved = bitwise(x, "add", p.pattern(1) - start)
    fraction = bitwise(bitwise(moved, "and_", 2**p.fraction_bits - 1), "add", start)
    return exponent_of(p, moved, offset), fraction - 1


def reduced_log(p: Precision, f: Value) -> Value:
    """log1p of the f that `split_log` gives."""
    return fma(p.polynomial("log", f), f * f, f)


def with_limits(p: Precision, x: Value, logarithm: Value) -> Value:
    return _with_low_limits(p, x, where(x < math.inf, logarithm, x))


def _with_low_limits(p: Precision, x: Value, logarithm: Value, *, is_signed: bool = True) -> Value:
    return where(is_nothing(p, x), where((x < 0) & is_signed, math.nan, -math.inf), logarithm)


def _logarithm(
    join: Callable[..., Value], p: Precision, x: Value, *, is_signed: bool = True
) -> Value:
    """The logarithm that `join` makes of k and f. Scaling every x up beats picking subnormals."""

    def general(x: Value) -> Value:
        return with_limits(p, x, join(p, *split_log(p, x)))

    if not p.reads_subnormals:
        return general(x)
    usual = _with_low_limits(p, x, join(p, *split_log(p, x, TRUE)), is_signed=is_signed)
    return mostly(~(x < p.largest * p.epsilon / 2), usual, general, x)


def _join_log(p: Precision, k: Value, f: Value) -> Value:
    high, low = p.pieces(LN2, 2)
    return fma(k, high, fma(k, low, reduced_log(p, f)))


def _join_log2(p: Precision, k: Value, f: Value) -> Value:
    return fma(p.polynomial("log2", f), f, k)


def _join_log10(p: Precision, k: Value, f: Value) -> Value:
    """log10 from k and f, with the small terms first so that a power of ten gives an integer."""
    (octave, octave_tail), (rate, rate_tail) = p.pieces(LN2 / _LN10, 2), p.pieces(1 / _LN10, 2)
    small = fma(fma(p.polynomial("log", f) * rate, f, rate_tail), f, k * octave_tail)
    return fma(k, octave, fma(f, rate, small))


for _name, _join, _base in (
    ("log", _join_log, math.e),
    ("log2", _join_log2, 2),
    ("log10", _join_log10, 10),
):
    record(
        _name,
        numpy=_name,
        torch=_name,
        lowering=partial(_logarithm, _join),
        shortcut=(POSITIVE, partial(_logarithm, _join, is_signed=False)),
        slope=partial(lambda rate, y, x: over(rate, x), 1 / math.log(_base)),
    )

log = partial(_logarithm, _join_log)


def log_of_sum(p: Precision, total: Value, lost: Value, doubled: Value | None = None) -> Value:
    """log(total + lost), where `lost` is the rounding error of `total`; plus ln 2 if `doubled`."""
    p = replace(p, reads_subnormals=False)  # a sum with 1 is never that small
    k, f = split_log(p, total)
    scale = bitwise((p.rounder + p.bias) - at_most(k, p.bias), "shl", p.fraction_bits)  # 2^-k
    k = k if doubled is None else k + doubled
    return with_limits(p, total, _join_log(p, k, fma(lost, scale, f)))


def log1p_of_fraction(p: Precision, x: Value) -> Value:
    """log1p on [0, 1], which needs no reduction."""
    return fma(p.polynomial("log1p", x), x * x, x)


@elementary(
    numpy="log1p",
    torch="log1p",
    slope=lambda y, x: over(1, 1 + x),
    shortcut=(Range(0, 1), log1p_of_fraction),
    range=lambda x: Range(0, math.log1p(x.high)) if x.low >= 0 else ANY,
    approximation=approximate.log1p,
    is_linear_at_zero=True,
)
def log1p(p: Precision, x: Value, doubled: Value | None = None) -> Value:
    total = x + 1
    return log_of_sum(p, total, x - (total - 1), doubled)


def _plain_log_total(total: Value, others: Value, _: Value) -> Value:
    """`log_total` in plain functions, from which another library's autograd gets actop's slopes."""
    excess = total - 1
    return apply("log1p", excess + detach(where(total < 2, others - excess, 0)))


@elementary(
    slope=lambda y, total, others, ones: (1 / total, 0, 0), range=POSITIVE, plain=_plain_log_total
)
def _log_total(p: Precision, total: Value, others: Value, ones: Value) -> Value:
    return log1p(p, others + (ones - 1))


def long_log(p: Precision, x: Value) -> tuple[Value, Value]:
    """log(x) as a sum of two numbers, from log(1 + f) = 2 atanh(s) with s = f / (2 + f)."""
    k, f = split_log(p, x)
    d, d_tail = exact_sum(number(2), f)
    inverse = 1 / d
    s = f * inverse
    s_tail = fma(-s, d_tail, fma(-s, d, f)) * inverse
    square, square_tail = exact_product(s, s)
    cube, cube_tail = exact_product(square, s)
    two_thirds, two_thirds_tail = p.pieces(Fraction(2, 3), 2)
    cubic, tail = exact_product(cube, two_thirds)
    tail = fma(fma(square_tail, s, cube_tail), two_thirds, fma(cube, two_thirds_tail, tail))
    tail = fma(s_tail, fma(square, 2, 2), tail)
    tail = fma(cube * square, p.polynomial("atanh", square), tail)
    ln2, ln2_tail = p.pieces(LN2, 2)
    octaves, octaves_tail = exact_product(k, ln2)
    series, series_tail = exact_sum(s + s, cubic)
    head, head_tail = exact_sum(octaves, series)
    return exact_sum(head, head_tail + (series_tail + (fma(k, ln2_tail, octaves_tail) + tail)))


def _larger_and_share(
    p: Precision, exponential: Callable[..., Value], a: Value, b: Value
) -> tuple[Value, Value]:
    """(max(a, b), log1p(exponential(-|a - b|)))."""
    larger, smaller = where(a < b, b, a), where(a < b, a, b)
    # exp magnifies the rounding error of a wide gap, so that error is kept as a tail.
    is_deeper = abs(smaller) > abs(larger)
    gap, tail = exact_sum(where(is_deeper, smaller, -larger), where(is_deeper, -larger, smaller))
    share = exponential(p, where(a == b, 0, gap), where(gap > -p.bias, tail, 0))
    return larger, log1p_of_fraction(p, share)


def _shares(a: Value, b: Value, rate: float) -> tuple[Value, Value]:
    gap = where((a == b) & (abs(a) == math.inf), 0, a - b) * rate
    return expit(gap), expit(-gap)


@elementary(numpy="logaddexp", torch="logaddexp", slope=lambda y, a, b: _shares(a, b, 1))
def logaddexp(p: Precision, a: Value, b: Value) -> Value:
    larger, share = _larger_and_share(p, exp, a, b)
    return larger + share


@elementary(
    numpy="logaddexp2", torch="logaddexp2", slope=lambda y, a, b: _shares(a, b, math.log(2))
)
def logaddexp2(p: Precision, a: Value, b: Value) -> Value:
    larger, share = _larger_and_share(p, exp2, a, b)
    return where(a == b, a + 1, fma(share, 1 / math.log(2), larger))


@elementary(
    scipy="log_expit",
    slope=lambda y, x: expit(-x),
    range=NEGATIVE,
    is_level_at_zero=True,
    plain=lambda x: where(x < 0, x, 0) - apply("log1p", apply("exp", -abs(x))),
)
def log_expit(p: Precision, x: Value) -> Value:
    return where(x < 0, x, -0.0) - log1p_of_fraction(p, exp_without_overflow(p, -abs(x)))


def _clipped_logit(x: ValueLike, eps: Any = None) -> Value:
    return apply("logit", x if eps is None else clip(x, eps, 1 - eps))


@elementary(
    scipy="logit", torch="logit", call=_clipped_logit, slope=lambda y, x: over(1, x * (1 - x))
)
def logit(p: Precision, x: Value) -> Value:
    """log1p(|2x - 1| / min(x, 1 - x)), since log(x / (1 - x)) cancels near a half."""
    lead = fma(x, 2, -1)
    # The quotient would overflow for a subnormal x, and there the 1 that is added does not show.
    is_tiny = abs(x) < p.smallest_normal if p.reads_subnormals else FALSE
    nearer = where(x < 0.5, fma(x, where(is_tiny, 1 / p.epsilon, 1), 0), 1 - x)
    size = log1p(p, abs(lead) / nearer)
    return copysign(where(is_tiny, size - math.log(p.epsilon), size), lead)


def _weighted_slopes(x: Value, logarithm: Value, argument: Value) -> tuple[Value, Value]:
    """The slopes of x * log(argument). To keep the mixed one, only 0 * log(a <= 0) is flat."""
    is_void = (x == 0) & (argument <= 0)
    return where(is_void, 0, logarithm), where(is_void, 0, over(x, argument))


@elementary(
    scipy="xlogy", torch="xlogy", slope=lambda _, x, y: _weighted_slopes(x, apply("log", y), y)
)
def xlogy(p: Precision, x: Value, y: Value) -> Value:
    return where((x == 0) & (y == y), 0, x * log(p, y))


@elementary(
    scipy="xlog1py",
    torch="xlog1py",
    slope=lambda _, x, y: _weighted_slopes(x, apply("log1p", y), 1 + y),
)
def xlog1py(p: Precision, x: Value, y: Value) -> Value:
    return where((x == 0) & (y == y), 0, x * log1p(p, y))
