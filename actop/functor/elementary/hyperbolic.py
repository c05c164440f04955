"""The hyperbolic functions and their inverses, in forms where nothing cancels."""

import math

from actop.functor.elementary import approximate, unbounded
from actop.functor.elementary.exponential import bernoulli, reduced, saturation_point, split_exp
from actop.functor.elementary.logarithm import log1p
from actop.functor.elementary.primitives import at_most
from actop.functor.expression import Value, apply, where
from actop.functor.functions import copysign, expit_slope, fma, over, quotient, sqrt
from actop.functor.precision import Precision
from actop.functor.records import POSITIVE, Range, elementary


def _quarter_exp(p: Precision, x: Value) -> tuple[Value, Value]:
    """`split_exp` of |x|, over 4: sinh and cosh are finite a little further than exp."""
    return split_exp(p, at_most(abs(x), (p.bias + 2.25) * math.log(2)), halvings=2)


def _sinh_tail(p: Precision, x: Value) -> unbounded.Unbounded:
    fraction, exponent, drift = unbounded.exponential(p, abs(x))
    return unbounded.Unbounded(copysign(fraction, x), exponent - 1, drift)


@elementary(
    numpy="sinh",
    torch="sinh",
    slope=lambda y, x: apply("cosh", x),
    tail=_sinh_tail,
    is_linear_at_zero=True,
)
def sinh(p: Precision, x: Value) -> Value:
    """(m + m / (m + 1)) / 2, with m = expm1(|x|)."""
    s, q = _quarter_exp(p, x)
    quarter = fma(s, q, s - 0.25)
    return copysign(fma(quarter, 2, quarter / fma(quarter, 2, 0.5)), x)


@elementary(
    numpy="cosh",
    torch="cosh",
    slope=lambda y, x: apply("sinh", x),
    range=Range(low=1),
    tail=lambda p, x: _sinh_tail(p, abs(x)),
    is_level_at_zero=True,
)
def cosh(p: Precision, x: Value) -> Value:
    s, q = _quarter_exp(p, x)
    quarter = fma(s, q, s)
    return fma(quarter, 2, 0.125 / quarter)


@elementary(
    numpy="tanh",
    torch="tanh",
    slope=lambda y, x: 4 * expit_slope(x + x),
    range=lambda x: Range(*map(math.tanh, x)),
    approximation=approximate.tanh,
    is_linear_at_zero=True,
)
def tanh(p: Precision, x: Value) -> Value:
    """tanh(x) as h / (h + 2b) with h = b * expm1(2|x|), which never cancels or passes 1."""
    size = at_most(abs(x), saturation_point(p) / 2)
    s, r = reduced(p, size, rate=2, pieces=1)
    b = bernoulli(p, r, rate=2)
    h = fma(s - 1, b, s * r)
    return copysign(quotient(h, fma(b, 2, h)), x)


def _log1p_or_far(p: Precision, size: Value, near: Value) -> Value:
    """log1p(near), or its limit log(2 * size) before a square in `near` can overflow."""
    is_far = size > 16 / p.epsilon
    return log1p(p, where(is_far, size, near), doubled=is_far)


@elementary(
    numpy="arcsinh",
    torch="asinh arcsinh",
    slope=lambda y, x: over(1, apply("hypot", x, 1)),
    is_linear_at_zero=True,
)
def arcsinh(p: Precision, x: Value) -> Value:
    near = abs(x) + quotient(x * x, 1 + sqrt(fma(x, x, 1)))
    return copysign(_log1p_or_far(p, abs(x), near), x)


@elementary(
    numpy="arccosh",
    torch="acosh arccosh",
    slope=lambda y, x: over(1, sqrt(x - 1) * sqrt(x + 1)),
    range=POSITIVE,
)
def arccosh(p: Precision, x: Value) -> Value:
    t = x - 1
    return where(x < 1, math.nan, _log1p_or_far(p, x, t + sqrt(fma(t, t, t + t))))


@elementary(
    numpy="arctanh",
    torch="atanh arctanh",
    slope=lambda y, x: over(1, fma(-x, x, 1)),
    is_linear_at_zero=True,
)
def arctanh(p: Precision, x: Value) -> Value:
    size = abs(x)
    return log1p(p, (size + size) / (1 - size)) * copysign(0.5, x)
