"""erf, erfc and the normal distribution: a Gaussian times a polynomial in a / (a + constant)."""

import math

from actop.functor.coefficients import ERFC_CENTRE, NORMAL_CENTRE
from actop.functor.elementary.exponential import split_exp, underflow_point
from actop.functor.elementary.primitives import at_most, exact_product
from actop.functor.expression import Operand, Value, where
from actop.functor.functions import copysign, fma
from actop.functor.precision import Precision


def _size(p: Precision, x: Value, rate: float) -> Value:
    """|x|, but no further than where exp(-rate * x^2) becomes zero."""
    return at_most(abs(x), math.sqrt(-underflow_point(p) / rate))


def _times_gaussian(p: Precision, factor: Operand, a: Value, rate: float) -> Value:
    """factor * exp(-rate * a^2). The rounding of a^2 alone would cost up to 700 ULP."""
    s, q = split_exp(p, *exact_product(a * -rate, a))
    return s * fma(factor, q, factor)


def erfc(p: Precision, x: Value) -> Value:
    a = _size(p, x, rate=1)
    # exp(a^2) erfc(a) = (1 + excess) / (1 + 2a), and the excess stays below 0.3.
    excess = p.polynomial("erfc", (a - ERFC_CENTRE) / (a + ERFC_CENTRE))
    inverse = 1 / fma(a, 2, 1)
    correction = fma(inverse, -2 * a, 1 - inverse)
    tail = _times_gaussian(p, fma(excess + correction, inverse, inverse), a, rate=1)
    return where(x < 0, 2 - tail, tail)


def erf(p: Precision, x: Value) -> Value:
    a = abs(x)
    near_zero = fma(p.polynomial("erf", x * x), x, x)
    return where(a < 1, near_zero, copysign(1 - erfc(p, a), x))


def _tail_ratio(p: Precision, a: Value) -> tuple[Value, Value]:
    """(u, ratio) with u = a / (a + centre) and a * cdf(-a) = u * ratio * exp(-a^2 / 2)."""
    u = a / (a + NORMAL_CENTRE)
    return u, p.polynomial("normal", u - 0.5)


def gelu_tail(p: Precision, x: Value) -> Value:
    a = _size(p, x, rate=0.5)
    u, ratio = _tail_ratio(p, a)
    return _times_gaussian(p, u * ratio, a, rate=0.5)


def normal_cdf(p: Precision, x: Value) -> Value:
    a = _size(p, x, rate=0.5)
    _, ratio = _tail_ratio(p, a)
    tail = _times_gaussian(p, ratio / (a + NORMAL_CENTRE), a, rate=0.5)
    return where(x < 0, tail, 1 - tail)


def normal_pdf(p: Precision, x: Value) -> Value:
    return _times_gaussian(p, 1 / math.sqrt(2 * math.pi), _size(p, x, rate=0.5), rate=0.5)
