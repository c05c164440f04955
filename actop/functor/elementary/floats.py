"""Functions of how a float is stored: its exponent, its neighbours, and narrower types."""

import math

from actop.functor.elementary.exponential import exp2
from actop.functor.elementary.primitives import (
    at_least,
    at_most,
    bitwise,
    exponent_of,
    is_nothing,
    normalised,
    power_of_two,
)
from actop.functor.expression import Value, ValueLike, apply, node, number, where
from actop.functor.functions import copysign, fma, rint, trunc
from actop.functor.precision import FORMATS, Precision, by_dtype
from actop.functor.records import composite, elementary, flat, record


@elementary(numpy="ldexp", torch="ldexp", slope=lambda y, x, n: (apply("exp2", n), y * math.log(2)))
def _ldexp(p: Precision, x: Value, n: Value) -> Value:
    """x * 2^n in three steps, since 2^n may be out of range. PyTorch's n need not be whole."""
    n = at_most(at_least(n, -2.5 * p.bias), 2.5 * p.bias)
    third = trunc(n * (1 / 3))
    step = power_of_two(p, third)
    return x * step * step * exp2(p, fma(third, -2, n))


def _is_ordinary(p: Precision, x: Value) -> Value:
    return ~is_nothing(p, abs(x)) & (abs(x) < math.inf)


def _plain_exponent(x: Value) -> Value:
    """frexp's exponent from log2, corrected where log2 rounds up just below a power of two."""
    near = rint(apply("log2", abs(x)))
    return where((x != 0) & (abs(x) < math.inf), near + (abs(x) >= apply("exp2", near)), 0)


@elementary(slope=flat, plain=_plain_exponent)
def _exponent(p: Precision, x: Value) -> Value:
    return where(_is_ordinary(p, x), exponent_of(p, *normalised(p, abs(x))) + 1, 0)


@elementary(
    slope=lambda y, x: apply("exp2", -apply("exponent", x)),
    plain=lambda x: x / apply("exp2", apply("exponent", x) - 1) * 0.5,
)
def _mantissa(p: Precision, x: Value) -> Value:
    fraction = bitwise(normalised(p, abs(x))[0], "and_", 2**p.fraction_bits - 1)
    return where(_is_ordinary(p, x), copysign(bitwise(fraction, "or_", p.pattern(0.5)), x), x)


record(
    "frexp",
    numpy="frexp",
    torch="frexp",
    call=lambda x: (apply("mantissa", x), apply("exponent", x)),
)


def _binade(p: Precision, x: Value, form: Precision) -> Value:
    """The power of two at or below |x|, within the normal range of `form`."""
    power = bitwise(x, "and_", p.pattern(math.inf))
    return at_most(at_least(power, form.smallest_normal), 2.0**form.bias)


def _overflowing(x: Value, form: Precision) -> Value:
    return where(abs(x) > form.largest, copysign(math.inf, x), x)


@elementary(slope=lambda y, x: 1)
def _narrow(p: Precision, x: Value, dtype: str) -> Value:
    """x rounded to a dtype."""
    form = FORMATS[dtype]
    if form.bits >= p.bits:
        return x
    binade = _binade(p, x, form)
    return _overflowing(rint(x / binade * (1 / form.epsilon)) * form.epsilon * binade, form)


@elementary(slope=lambda y, x: 1, range=lambda x: x, plain=number)
def _widen(_: Precision, x: Value) -> Value:
    """Returns x, and makes the whole formula compute in float64: see `Program.asks_for_double`."""
    return x


def _next_after(x: ValueLike, goal: ValueLike) -> Value:
    operands = number(x), number(goal)
    return by_dtype(lambda each: node("nextafter", *operands, payload=each.name))


@elementary(numpy="nextafter", torch="nextafter", call=_next_after, slope=lambda y, x, goal: (1, 0))
def _nextafter(p: Precision, x: Value, goal: Value, dtype: str) -> Value:
    form, size = FORMATS[dtype], abs(x)
    up = _overflowing(fma(_binade(p, size, form), form.epsilon, size), form)
    below = _binade(p, size * (1 - form.epsilon / 2), form)  # a power of two has half a step there
    down = at_most(fma(below, -form.epsilon, size), form.largest)
    moved = copysign(where((goal > x) & (x > 0) | (goal < x) & (x < 0), up, down), x)
    moved = where(x == 0, copysign(form.smallest_normal * form.epsilon, goal), moved)
    return where((goal != goal) | (goal == x), goal, moved)


@composite(numpy="spacing")
def _spacing(x: Value) -> Value:
    x = apply("detach", x)
    step = _next_after(x, where(x < 0, -math.inf, math.inf))
    return where(x == 0, step, step - x)  # a subtraction would flush the smallest step
