"""Whole numbers and remainders."""

import math
import operator

from actop.functor.expression import Value, ValueLike, apply, node, number, where
from actop.functor.functions import copysign, fma, rint, trunc
from actop.functor.precision import Precision
from actop.functor.records import composite, elementary, flat, record

record("floor", numpy="floor", torch="floor", slope=flat)
record("ceil", numpy="ceil", torch="ceil", slope=flat)
record("trunc", numpy="trunc fix", torch="trunc fix", slope=flat)
record("rint", numpy="rint", slope=flat)
record("frac", torch="frac", call=lambda x: x - trunc(x))


@composite(numpy="round around", torch="round")
def _round(a: ValueLike, decimals: int = 0) -> Value:
    if isinstance(decimals, Value):
        raise TypeError("the decimals to round to must be an int, or an int parameter")
    scale = 10.0 ** abs(operator.index(decimals))
    return rint(number(a) * scale) / scale if decimals >= 0 else rint(number(a) / scale) * scale


@elementary(slope=lambda y, x: 1, plain=lambda x: where(abs(x) == math.inf, 0, x - trunc(x)))
def _fractional(_: Precision, x: Value) -> Value:
    return copysign(where(abs(x) == math.inf, 0, x - trunc(x)), x)


record("modf", numpy="modf", call=lambda x: (apply("fractional", x), trunc(x)))


def _scales(p: Precision, b: Value) -> tuple[Value, Value]:
    """A power of two and its reciprocal. Times the first, no remainder of b is subnormal."""
    is_tiny = abs(b) < p.smallest_normal / p.epsilon
    return where(is_tiny, 1 / p.epsilon, 1), where(is_tiny, p.epsilon, 1)


def _scaled_fmod(p: Precision, a: Value, b: Value) -> Value:
    """fmod(a, b) times b's scale, exactly: a quotient that rounds up leaves a negative rest."""
    reach, (scale, _) = abs(b) * (1 / p.epsilon), _scales(p, b)
    # The C library first brings a quotient that has more digits than a float within reach.
    size = node("libm", abs(a) > reach, abs(a), abs(a), reach, payload="fmod") * scale
    divisor = abs(b) * scale
    rest = where(size < divisor, size, fma(-trunc(size / divisor), divisor, size))
    return copysign(where(rest < 0, rest + divisor, rest), a)


@elementary(numpy="fmod", torch="fmod", slope=lambda y, a, b: (1, rint((y - a) / b)))
def _fmod(p: Precision, a: Value, b: Value) -> Value:
    return _scaled_fmod(p, a, b) * _scales(p, b)[1]


def _wraps(rest: Value, b: Value) -> Value:
    """Whether fmod's remainder has the other sign than the divisor."""
    return rest * copysign(1, b) < 0


@elementary(
    numpy="remainder",
    torch="remainder",
    slope=lambda y, a, b: (1, -apply("floor_divide", a, b)),
)
def _remainder(p: Precision, a: Value, b: Value) -> Value:
    rest, (scale, back) = _scaled_fmod(p, a, b), _scales(p, b)
    return copysign(where(_wraps(rest, b), rest + b * scale, rest) * back, b)


@elementary(numpy="floor_divide", torch="floor_divide", slope=lambda y, a, b: (0, 0))
def _floor_divide(p: Precision, a: Value, b: Value) -> Value:
    """a // b, which agrees with the remainder where floor(a / b) does not: 1 // 0.1 is 9."""
    rest, (scale, _) = _scaled_fmod(p, a, b), _scales(p, b)
    count = rint((a * scale - rest) / (b * scale)) - _wraps(rest, b)
    return copysign(where(b == 0, a * math.inf, count), a) * copysign(1, b)


record(
    "divmod",
    numpy="divmod",
    call=lambda a, b: (apply("floor_divide", a, b), apply("remainder", a, b)),
)
