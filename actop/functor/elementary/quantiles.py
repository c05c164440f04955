"""erfinv and ndtri: polynomials in a logarithm w, which is about the square of the result."""

import math
from collections.abc import Callable
from functools import partial

from actop.functor.coefficients import ERFINV_TAIL
from actop.functor.elementary.logarithm import log
from actop.functor.expression import Value, apply, where
from actop.functor.functions import copysign, exp, fma, over, sqrt, times
from actop.functor.precision import Precision
from actop.functor.records import ANY, NEGATIVE, POSITIVE, Range, elementary

Logarithm = Callable[[Value], Value]

_ROOT_PI = math.sqrt(math.pi)
_ROOT_TWO_LESS_ONE = 0.41421356237309504880


def _inverse_erf(p: Precision, logarithm: Logarithm, x: Value, tail: Value) -> Value:
    """erfinv(x), given tail = 1 - |x|. Where that is small, only the sign of x is read."""
    is_far = tail < ERFINV_TAIL
    w = -logarithm(where(is_far, tail, fma(-tail, tail, tail + tail)))  # the second is 1 - x^2
    near = fma(p.polynomial("erfinv", w - 2), x, x)
    # The far form has a logarithm's singularity at w = inf, which a second root moves further off.
    far = sqrt(w) + p.polynomial("erfinv_far", 1 / sqrt(sqrt(w)) - 0.5)
    return where(is_far, copysign(far, x), near)


def erfinv_by(p: Precision, logarithm: Logarithm, x: Value) -> Value:
    return _inverse_erf(p, logarithm, x, 1 - abs(x))


def _both_tails(x: Value) -> Value:
    return where(x < 0.5, x, 1 - x) * 2


def ndtri_by(p: Precision, logarithm: Logarithm, x: Value) -> Value:
    """sqrt(2) erfinv(2x - 1). That difference loses a small x, so the tail is taken from x."""
    y = _inverse_erf(p, logarithm, fma(x, 2, -1), _both_tails(x))
    return fma(y, _ROOT_TWO_LESS_ONE, y)  # a rounded sqrt(2) would cost up to 0.6 ULP


def _slope(y: Value, rate: float, tail: Value, scale: float) -> Value:
    """scale * exp(rate * y^2), given the tail erfc(sqrt(rate) * |y|).

    The exponential would multiply the error of y by up to 1,500, and erfcx does not.
    """
    far = over(apply("erfcx", abs(y) * math.sqrt(rate)) * scale, tail)
    return where((tail > 0) & (tail < 0.5), far, times(exp(y * y * rate), scale))


def _keeping_sign(x: Range) -> Range:
    return POSITIVE if x.low >= 0 else NEGATIVE if x.high <= 0 else ANY


@elementary(
    scipy="erfinv",
    torch="erfinv",
    slope=lambda y, x: _slope(y, 1, 1 - abs(x), _ROOT_PI / 2),
    range=_keeping_sign,
)
def erfinv(p: Precision, x: Value) -> Value:
    return erfinv_by(p, partial(log, p), x)


@elementary(
    scipy="ndtri",
    torch="ndtri",
    slope=lambda y, x: _slope(y, 0.5, _both_tails(x), _ROOT_PI * math.sqrt(2)),
    range=lambda x: _keeping_sign(Range(x.low - 0.5, x.high - 0.5)),
)
def ndtri(p: Precision, x: Value) -> Value:
    return ndtri_by(p, partial(log, p), x)
