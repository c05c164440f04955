"""log and its relatives, from x = 2^k * (1 + f), where 1 + f lies between sqrt(1/2) and sqrt(2)."""

import math
from collections.abc import Callable
from fractions import Fraction

from actop.functor.elementary.exponential import LN2, exp
from actop.functor.elementary.primitives import at_most, bitwise, exact_product, exact_sum
from actop.functor.expression import Value, apply, number, where
from actop.functor.functions import copysign, fma, rint
from actop.functor.precision import Precision


def _split_log(p: Precision, x: Value) -> tuple[Value, Value]:
    """(k, f) for a positive, normal, finite x."""
    start, unit = p.pattern(math.sqrt(0.5)), 2.0**p.fraction_bits
    moved = bitwise(x, "add", p.pattern(1) - start)
    # Under the bits of 2^fraction_bits an integer reads as a float, with no conversion.
    exponent = bitwise(bitwise(moved, "lshr", p.fraction_bits), "or_", p.pattern(unit))
    fraction = bitwise(bitwise(moved, "and_", 2**p.fraction_bits - 1), "add", start)
    return exponent - (unit + p.bias), fraction - 1


def _join_log(p: Precision, x: Value, k: Value, f: Value) -> Value:
    high, low = p.pieces(LN2, 2)
    return _with_limits(p, x, fma(k, high, fma(k, low, fma(p.polynomial("log", f), f * f, f))))


def _with_limits(p: Precision, x: Value, logarithm: Value) -> Value:
    small = where(x < 0, math.nan, -math.inf)
    return where(x < p.smallest_normal, small, where(x < math.inf, logarithm, x))


def log(p: Precision, x: Value) -> Value:
    return _join_log(p, x, *_split_log(p, x))


def log1p(p: Precision, x: Value) -> Value:
    total = x + 1
    k, f = _split_log(p, total)
    # Give back what 1 + x rounded away, scaled by 2^-k as f is.
    scale = bitwise((p.rounder + p.bias) - at_most(k, p.bias), "shl", p.fraction_bits)
    return _join_log(p, total, k, fma(x - (total - 1), scale, f))


def log1p_of_fraction(p: Precision, x: Value) -> Value:
    """log1p on [0, 1], which needs no reduction."""
    return fma(p.polynomial("log1p", x), x * x, x)


def _long_log(p: Precision, x: Value) -> tuple[Value, Value]:
    """log(x) as a sum of two numbers, from log(1 + f) = 2 atanh(s) with s = f / (2 + f)."""
    k, f = _split_log(p, x)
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


def power(p: Precision, x: Value, y: Value) -> Value:
    if y.op == "constant" and y.payload in _SHORT_POWERS:
        return _SHORT_POWERS[y.payload](x)
    # exp multiplies the error of y * log(x) by up to 709, so that product is kept in two parts.
    size = abs(x)
    logarithm, logarithm_tail = _long_log(p, size)
    exponent, tail = exact_product(y, _with_limits(p, size, logarithm))
    tail = where(abs(exponent) < p.bias, fma(y, logarithm_tail, tail), 0)
    result = where((y == 0) | ((size == 1) & ((x == 1) | (y == y))), 1, exp(p, exponent, tail))
    whole, half = rint(y) == y, y * 0.5
    result = where(whole & (rint(half) != half), copysign(result, x), result)
    return where(~whole & (x < 0) & (x > -math.inf), math.nan, result)


def logaddexp(p: Precision, a: Value, b: Value) -> Value:
    larger, smaller = where(a < b, b, a), where(a < b, a, b)
    # exp turns the rounding of a wide gap into as many ULP, so that is kept.
    is_deeper = abs(smaller) > abs(larger)
    gap, tail = exact_sum(where(is_deeper, smaller, -larger), where(is_deeper, -larger, smaller))
    share = exp(p, where(a == b, 0, gap), where(gap > -p.bias, tail, 0))
    return larger + log1p_of_fraction(p, share)


# Powers that plain arithmetic gives within 3 ULP.
_SHORT_POWERS: dict[float, Callable[[Value], Value]] = {
    -2.0: lambda x: (1 / x) * (1 / x),
    -1.0: lambda x: 1 / x,
    # At -0 and -inf a power has its values for 0 and inf. NumPy's arrays except only 0.5 from that.
    -0.5: lambda x: 1 / apply("sqrt", where(x == -math.inf, math.inf, x + 0)),
    0.0: lambda x: number(1),
    0.5: lambda x: apply("sqrt", x),
    1.0: lambda x: x,
    2.0: lambda x: x * x,
    3.0: lambda x: x * x * x,
    4.0: lambda x: (x * x) * (x * x),
}
