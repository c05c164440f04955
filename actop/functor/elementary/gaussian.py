"""erf, erfc and the normal distribution: a Gaussian times a polynomial in a / (a + constant)."""

import math

from actop.functor.coefficients import ERFC_CENTRE, NORMAL_CENTRE
from actop.functor.elementary.exponential import split_gaussian, underflow_point
from actop.functor.elementary.primitives import at_least, at_most
from actop.functor.expression import Value, ValueLike, where
from actop.functor.functions import copysign, fma, quotient
from actop.functor.precision import DOUBLE, Precision

_PDF_PEAK = 1 / math.sqrt(2 * math.pi)


def _reach(p: Precision, rate: float, halvings: int = 0) -> float:
    """Where exp(-rate * x^2) becomes zero."""
    return math.sqrt(-underflow_point(p, halvings) / rate)


def _size(p: Precision, x: Value, rate: float) -> Value:
    return at_most(abs(x), _reach(p, rate))


def _times_gaussian(p: Precision, factor: ValueLike, a: Value, rate: float) -> Value:
    """factor * exp(-rate * a^2)."""
    s, q = split_gaussian(p, a, rate)
    return s * fma(factor, q, factor)


def _erfc_of_size(p: Precision, x: Value) -> Value:
    a = _size(p, x, rate=1)
    # exp(a^2) erfc(a) = (1 + excess) / (1 + 2a), and the excess stays below 0.3.
    excess = p.polynomial("erfc", (a - ERFC_CENTRE) / (a + ERFC_CENTRE))
    inverse = 1 / fma(a, 2, 1)
    correction = fma(inverse, -2 * a, 1 - inverse)
    return _times_gaussian(p, fma(excess + correction, inverse, inverse), a, rate=1)


def _erf_near_zero(p: Precision, x: Value) -> Value:
    return fma(p.polynomial("erf", x * x), x, x)


def erfc(p: Precision, x: Value) -> Value:
    # Just below 1 the long way would use up all of 4 ULP.
    tail = _erfc_of_size(p, x)
    return where(abs(x) < 0.75, 1 - _erf_near_zero(p, x), where(x < 0, 2 - tail, tail))


def erf(p: Precision, x: Value) -> Value:
    return where(abs(x) < 1, _erf_near_zero(p, x), copysign(1 - _erfc_of_size(p, x), x))


def gelu(p: Precision, x: Value) -> Value:
    """relu(x) - a cdf(-a), where a = |x| and a cdf(-a) = u P(u) exp(-a^2 / 2)."""
    # Four times u and a quarter of the exponential: u itself would underflow before x does.
    reach = _reach(p, 0.5, halvings=2)
    a = where(abs(x) < reach, abs(x), reach)  # a NaN reaches the result through relu(x) alone
    u4 = quotient(a, fma(a, 0.25, NORMAL_CENTRE / 4))
    ratio = p.polynomial("normal", fma(u4, 0.25, -0.5))
    factor = u4 * ratio
    if p is DOUBLE:
        # float32 is within its bound at every input. float64 cannot be swept, so it gets a margin:
        # what rounding u lost, times the slope of u P(u), which is about (1 - u)^4 / 2.
        lost = fma(u4 * -0.25, a, fma(u4, -NORMAL_CENTRE / 4, a))
        rest = fma(u4, -0.25, 1) * fma(u4, -0.25, 1)
        factor = fma(u4, ratio, (lost + lost) * (rest * rest))
    s, q = split_gaussian(p, a, 0.5, halvings=2)
    return fma(-s, fma(factor, q, factor), at_least(x, 0))


def slope_over_gaussian(p: Precision, a: Value, inverse: Value) -> Value:
    """gelu's slope at -a over exp(-a^2 / 2), given 1 / (a + NORMAL_CENTRE)."""
    return fma(p.polynomial("normal", fma(a, inverse, -0.5)), inverse, a * -_PDF_PEAK)


def gelu_slope(p: Precision, x: Value) -> Value:
    """cdf(x) + x pdf(x), with the exponential taken out so that both terms underflow together."""
    a = _size(p, x, rate=0.5)
    factor = slope_over_gaussian(p, a, quotient(1, a + NORMAL_CENTRE))
    left = _times_gaussian(p, factor, a, rate=0.5)
    return where(x < 0, left, 1 - left)


def normal_pdf(p: Precision, x: Value) -> Value:
    return _times_gaussian(p, _PDF_PEAK, _size(p, x, rate=0.5), rate=0.5)
