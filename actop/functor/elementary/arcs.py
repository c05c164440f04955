"""The inverse trigonometric functions."""

from fractions import Fraction

from actop.functor.elementary.trigonometric import PI
from actop.functor.expression import Value, apply, where
from actop.functor.functions import copysign, fma, over, sqrt
from actop.functor.precision import Precision
from actop.functor.records import Range, elementary

_HALF_TURN = Range(-1.571, 1.571)


def _less(p: Precision, whole: Fraction, angle: Value) -> Value:
    """whole - angle, with what rounding `whole` loses."""
    high, low = p.pieces(whole, 2)
    return high - (angle - low)


def _arcsine(p: Precision, x: Value) -> tuple[Value, Value]:
    """(whether |x| > 1/2, an angle): arccos(|x|) / 2 if so, and otherwise arcsin(|x|)."""
    is_steep = abs(x) > 0.5
    square = where(is_steep, fma(abs(x), -0.5, 0.5), x * x)
    sine = where(is_steep, sqrt(square), abs(x))
    return is_steep, fma(p.polynomial("arcsin", square), square * sine, sine)


@elementary(
    numpy="arcsin",
    torch="asin arcsin",
    slope=lambda y, x: over(1, sqrt(fma(-x, x, 1))),
    range=_HALF_TURN,
    is_linear_at_zero=True,
)
def arcsin(p: Precision, x: Value) -> Value:
    is_steep, angle = _arcsine(p, x)
    return copysign(where(is_steep, _less(p, PI / 2, angle + angle), angle), x)


@elementary(
    numpy="arccos",
    torch="acos arccos",
    slope=lambda y, x: over(-1, sqrt(fma(-x, x, 1))),
    range=Range(0, 3.142),
    is_level_at_zero=True,
)
def arccos(p: Precision, x: Value) -> Value:
    is_steep, angle = _arcsine(p, x)
    rest = _less(p, PI / 2, where(is_steep, angle, copysign(angle, x)))
    return where(is_steep, 2 * where(x < 0, rest, angle), rest)


def _arctangent(p: Precision, ratio: Value, is_steep: Value) -> Value:
    """arctan of a ratio in [0, 1], or where `is_steep` holds, of its reciprocal."""
    square = ratio * ratio
    angle = fma(p.polynomial("arctan", square), square * ratio, ratio)
    return where(is_steep, _less(p, PI / 2, angle), angle)


@elementary(
    numpy="arctan",
    torch="atan arctan",
    slope=lambda y, x: over(1, fma(x, x, 1)),
    range=_HALF_TURN,
    is_linear_at_zero=True,
)
def arctan(p: Precision, x: Value) -> Value:
    is_steep = abs(x) > 1
    return copysign(_arctangent(p, where(is_steep, 1 / abs(x), abs(x)), is_steep), x)


def _arctan2_slopes(_: Value, y: Value, x: Value) -> tuple[Value, ...]:
    length = apply("hypot", y, x)  # its square could leave the range
    return tuple(where(length == 0, 0, over(over(side, length), length)) for side in (x, -y))


@elementary(
    numpy="arctan2", torch="atan2 arctan2", slope=_arctan2_slopes, range=Range(-3.142, 3.142)
)
def arctan2(p: Precision, y: Value, x: Value) -> Value:
    rise, run = abs(y), abs(x)
    is_steep = rise > run
    ratio = where(is_steep, run, rise) / where(is_steep, rise, run)
    ratio = where(rise == run, rise > 0, ratio)  # for 0 / 0 and inf / inf
    angle = _arctangent(p, ratio, is_steep)
    return copysign(where(copysign(1, x) < 0, _less(p, PI, angle), angle), y)
