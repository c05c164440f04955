"""Powers and roots."""

import math
from collections.abc import Callable

from actop.functor.elementary.exponential import exp
from actop.functor.elementary.logarithm import long_log, split_log, with_limits
from actop.functor.elementary.primitives import bitwise, exact_product, is_nothing
from actop.functor.expression import Value, ValueLike, apply, number, where
from actop.functor.functions import LARGEST, copysign, fma, log, over, quotient, rint, sqrt, times
from actop.functor.precision import Precision
from actop.functor.records import POSITIVE, Range, elementary, record

# Powers that plain arithmetic gives within 3 ULP.
_SHORT_POWERS: dict[float, Callable[[Value], Value]] = {
    -2.0: lambda x: (1 / x) * (1 / x),
    -1.0: lambda x: 1 / x,
    # At -0 and -inf a power has its values for 0 and inf. NumPy's arrays except only 0.5 from that.
    -0.5: lambda x: 1 / sqrt(where(x == -math.inf, math.inf, x + 0)),
    0.0: lambda x: number(1),
    0.5: sqrt,
    1.0: lambda x: x,
    2.0: lambda x: x * x,
    3.0: lambda x: x * x * x,
    4.0: lambda x: (x * x) * (x * x),
}


def _power_slopes(y: Value, x: Value, p: Value) -> tuple[ValueLike, ValueLike]:
    if p.op == "constant":
        return (times(p, x ** (p.payload - 1)) if p.payload else 0), 0
    # Each special case covers only where its product would be 0 * inf. A flat piece has no
    # derivatives, so one over all of p == 0 would lose the mixed one, which is 1 / x there.
    has_reciprocal = abs(x) * LARGEST >= 4
    for_x = where((p == 0) & ~has_reciprocal, 0, times(p, x ** (p - 1)))
    vanishes = ((x == 0) & (p >= 0)) | ((x == math.inf) & (p < 0))
    return for_x, where(vanishes, 0, times(y, log(x)))


@elementary(numpy="power", torch="pow", slope=_power_slopes)
def power(p: Precision, x: Value, y: Value) -> Value:
    if y.op == "constant" and y.payload in _SHORT_POWERS:
        return _SHORT_POWERS[y.payload](x)
    # exp multiplies the error of y * log(x) by up to 709, so that product is kept in two parts.
    size = abs(x)
    logarithm, logarithm_tail = long_log(p, size)
    exponent, tail = exact_product(y, with_limits(p, size, logarithm))
    tail = where(abs(exponent) < p.bias, fma(y, logarithm_tail, tail), 0)
    result = where((y == 0) | ((size == 1) & ((x == 1) | (y == y))), 1, exp(p, exponent, tail))
    whole, half = rint(y) == y, y * 0.5
    result = where(whole & (rint(half) != half), copysign(result, x), result)
    return where(~whole & (x < 0) & (x > -math.inf), math.nan, result)


record(
    "float_power",
    numpy="float_power",
    torch="float_power",
    call=lambda x, y: apply("widen", x) ** y,
)
record(
    "sqrt",
    numpy="sqrt",
    torch="sqrt",
    slope=lambda y, x: over(0.5, y),
    range=lambda x: Range(*(math.sqrt(max(end, 0)) for end in x)),
)
record("rsqrt", torch="rsqrt", call=lambda x: 1 / sqrt(x))


@elementary(
    numpy="cbrt",
    slope=lambda y, x: over(1 / 3, y * y),
    plain=lambda x: where(x < 0, -((-x) ** (1 / 3)), x ** (1 / 3)),
)
def cbrt(p: Precision, x: Value) -> Value:
    """The cube root of 8^n * 2^j * (1 + f), from an estimate and one Newton step."""
    size = abs(x)
    k, f = split_log(p, size)
    magic = p.rounder + p.bias
    shifted = fma(k, 1 / 3, magic)
    j = fma(shifted - magic, -3, k)
    rest, root = (f + 1) * _at_three_points(j, 2), p.polynomial("cbrt", f)
    root *= _at_three_points(j, math.cbrt(2))
    square = root * root
    root = fma(quotient(fma(square, root, -rest), square + square), -2 / 3, root)
    result = copysign(root * bitwise(shifted, "shl", p.fraction_bits), x)
    return where(is_nothing(p, size), x * 0, where(size < math.inf, result, x))


def _at_three_points(j: Value, base: float) -> Value:
    """base^j, for j of -1, 0 or 1."""
    return fma(fma(j, (base + 1 / base) / 2 - 1, (base - 1 / base) / 2), j, 1)


@elementary(
    numpy="hypot",
    torch="hypot",
    slope=lambda y, a, b: (where(y == 0, 0, over(a, y)), where(y == 0, 0, over(b, y))),
    range=POSITIVE,
)
def hypot(p: Precision, a: Value, b: Value) -> Value:
    """sqrt(a^2 + b^2), scaled by a power of two if the larger square would leave the range."""
    larger = where(abs(a) < abs(b), abs(b), abs(a))
    limit, step = 2.0 ** (p.bias * 2 // 5 - 1), 2.0 ** (p.bias * 2 // 3)
    is_huge, is_tiny = larger > limit, larger < 1 / limit
    scale, back = (where(is_huge, 1 / s, where(is_tiny, s, 1)) for s in (step, 1 / step))
    length = sqrt(fma(a * scale, a * scale, (b * scale) * (b * scale))) * back
    return where((abs(a) == math.inf) | (abs(b) == math.inf), math.inf, length)
