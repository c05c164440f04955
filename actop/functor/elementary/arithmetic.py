"""Sums, products, signs and polynomials."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

from actop.functor.elementary import approximate
from actop.functor.expression import Value, ValueLike, apply, number, where
from actop.functor.functions import copysign, over, series, sign, trunc, without_nan
from actop.functor.precision import DOUBLE, SINGLE, Precision, horner
from actop.functor.records import (
    ANY,
    NEGATIVE,
    UNIT,
    Range,
    composite,
    elementary,
    flat,
    record,
)


def _negative_range(x: Range) -> Range:
    return Range(-x.high, -x.low)


def _sum_range(a: Range, b: Range) -> Range:
    def end(x: float, y: float, outwards: float) -> float:
        """x + y, moved outwards by the rounding errors that may remain where they cancel."""
        slack = (abs(x) + abs(y)) * 4 * SINGLE.epsilon if x * y < 0 else 0
        total = x + y + math.copysign(slack, outwards)
        return outwards if math.isnan(total) else total

    return Range(end(a.low, b.low, -math.inf), end(a.high, b.high, math.inf))


def _product_range(a: Range, b: Range) -> Range:
    ends = [x * y if x and y else 0 for x in a for y in b]
    return Range(min(ends), max(ends))


def _quotient_range(a: Range, b: Range) -> Range:
    return _product_range(a, Range(1 / b.high, 1 / b.low)) if b.least_size else ANY


def _quotient_slopes(y: Value, _: Value, b: Value) -> tuple[Value, Value]:
    return over(1, b), over(-y, b)


def _division(a: ValueLike, b: ValueLike, *, rounding_mode: str | None = None) -> Value:
    if rounding_mode not in (None, "trunc", "floor"):
        raise TypeError(f"rounding_mode must be None, 'trunc' or 'floor', not {rounding_mode!r}")
    if rounding_mode == "floor":
        return apply("floor_divide", a, b)
    return trunc(number(a) / b) if rounding_mode else number(a) / b


record(
    "add",
    numpy="add",
    torch="add",
    call=lambda a, b, *, alpha=1: a + number(b) * alpha,
    slope=lambda y, a, b: (1, 1),
    range=_sum_range,
)
record(
    "subtract",
    numpy="subtract",
    torch="sub subtract",
    call=lambda a, b, *, alpha=1: a - number(b) * alpha,
    slope=lambda y, a, b: (1, -1),
    range=lambda a, b: _sum_range(a, _negative_range(b)),
)
record(
    "multiply",
    numpy="multiply",
    torch="mul multiply",
    slope=lambda y, a, b: (b, a),
    range=_product_range,
)
record(
    "divide",
    numpy="divide",
    torch="div divide true_divide",
    call=_division,
    slope=_quotient_slopes,
    range=_quotient_range,
    approximation=approximate.divide,
)
record(
    "negative",
    numpy="negative",
    torch="neg negative",
    slope=lambda y, x: -1,
    range=_negative_range,
)
record(
    "absolute",
    numpy="absolute fabs",
    torch="abs absolute",
    slope=lambda y, x: where(x == 0, 0, sign(x)),
    range=lambda x: Range(x.least_size, x.size),
)
record(
    "copysign",
    numpy="copysign",
    torch="copysign",
    slope=lambda y, x, source: (sign(x) * copysign(1, source), 0),
)
record("positive", numpy="positive conjugate", torch="positive conj", call=number)
record("square", numpy="square", torch="square", call=lambda x: number(x) * x)
record("reciprocal", numpy="reciprocal", torch="reciprocal", call=lambda x: 1 / number(x))

# These operations serve actop's own formulas: see `functions`.
record("times", slope=lambda y, a, b: (b, a), range=_product_range, plain=Value.__mul__)
record("over", slope=_quotient_slopes, range=_quotient_range, plain=Value.__truediv__)
record(
    "quotient",
    slope=_quotient_slopes,
    range=_quotient_range,
    approximation=approximate.divide,
    plain=Value.__truediv__,
)
record(
    "fma",
    slope=lambda y, a, b, c: (b, a, 1),
    range=lambda a, b, c: _sum_range(_product_range(a, b), c),
    plain=lambda a, b, c: a * b + c,
)
record("largest", lowering=lambda p: number(p.largest))
record(
    "fitted",
    lowering=lambda p, x, name: p.polynomial(name, x),
    plain=lambda x, name: horner(DOUBLE.coefficients(name), x),
)
# An operator with its own derivative, inside a formula: its body, and then its arguments.
record(
    "call",
    lowering=lambda p, body, *_: body,
    range=lambda body, *_: body,
    plain=lambda body, *_: body,
)
record("nonpositive", lowering=lambda p, x: x, slope=lambda y, x: 1, range=NEGATIVE, plain=number)
# A product, and one of its factors. Where that is zero, so is the product, whatever the other is.
record(
    "vanishing",
    lowering=lambda p, value, factor: where(factor == 0, 0, value),
    slope=lambda y, value, factor: (where(value != value, 0, 1), 0),
    range=lambda value, factor: Range(min(value.low, 0), max(value.high, 0)),
    plain=lambda value, factor: without_nan(value, factor == 0),
)
record("slope", plain=lambda slope, *_: slope)  # a mark for `rescue`: see `derive.gradient`
# A mark for `underflow`: this value may be flushed as a result may, whatever reads it.
record("result", lowering=lambda p, x: x, range=lambda x: x)


@elementary(slope=lambda y, x: where(x < 0, 1, -1), range=NEGATIVE, plain=lambda x: -abs(x))
def _fold(_: Precision, x: Value) -> Value:
    return -abs(x)


@elementary(numpy="sign", torch="sign sgn", slope=flat, range=UNIT)
def _sign(_: Precision, x: Value) -> Value:
    return where(abs(x) > 0, copysign(1, x), abs(x))


@elementary(torch="detach", slope=flat, range=lambda x: x, plain=number)
def _detach(_: Precision, x: Value) -> Value:
    return x


@elementary(
    slope=lambda y, x: series([n * c for n, c in enumerate(y.payload)][1:] or [0], x),
    plain=lambda x, coefficients: horner(coefficients, x),
)
def _series(p: Precision, x: Value, coefficients: Sequence[float]) -> Value:
    least = max(map(abs, coefficients)) * p.epsilon / 8
    return horner(
        coefficients[: 1 + max(n for n, c in enumerate(coefficients) if abs(c) >= least)], x
    )


@composite(numpy="polyval")
def _polyval(p: Any, x: ValueLike) -> Value:
    return reduce(lambda y, coefficient: y * x + coefficient, p, number(0))


@composite(torch="lerp")
def _lerp(start: ValueLike, end: ValueLike, weight: ValueLike) -> Value:
    """Interpolates from the nearer end, so that both ends are exact."""
    gap, weight = number(end) - start, number(weight)
    return where(abs(weight) < 0.5, start + weight * gap, end - gap * (1 - weight))


record("addcmul", torch="addcmul", call=lambda x, a, b, *, value=1: x + value * number(a) * b)
record("addcdiv", torch="addcdiv", call=lambda x, a, b, *, value=1: x + value * number(a) / b)
