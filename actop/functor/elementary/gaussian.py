"""erf, erfc and the normal distribution: a Gaussian times a polynomial in a / (a + constant)."""

import math

from actop.functor.coefficients import ERFC_CENTRE, MILLS_CENTRE, NORMAL_CENTRE
from actop.functor.elementary import approximate, unbounded
from actop.functor.elementary.exponential import split_gaussian, underflow_point
from actop.functor.elementary.logarithm import log_of_sum
from actop.functor.elementary.primitives import at_least, at_most, exact_sum, without_headroom
from actop.functor.expression import Value, ValueLike, apply, number, where
from actop.functor.functions import LARGEST, clip, copysign, exp, fma, normal_pdf, quotient, series
from actop.functor.precision import SINGLE, Precision
from actop.functor.records import NEGATIVE, POSITIVE, UNIT, Range, elementary

_BELL_PEAK = 2 / math.sqrt(math.pi)
_ASYMPTOTIC = 8  # from here on, the series of erfcx in 1 / x^2 reaches the last bit
_SHORT_REACH = 14  # in 16-bit floats, exp(-a^2 / 2) is zero from here on
_PDF_PEAK = 1 / math.sqrt(2 * math.pi)


def _reach(p: Precision, rate: float, halvings: int = 0) -> float:
    """The x at which exp(-rate * x^2) becomes zero."""
    return math.sqrt(-underflow_point(p, halvings) / rate)


def _size(p: Precision, x: Value, rate: float) -> Value:
    return at_most(abs(x), _reach(p, rate, -p.headroom))


def _times_gaussian(p: Precision, factor: ValueLike, a: Value, rate: float) -> Value:
    """factor * exp(-rate * a^2)."""
    s, q = split_gaussian(p, a, rate, halvings=-p.headroom)
    return without_headroom(p, s * fma(factor, q, factor))


def _falling(p: Precision, name: str, a: Value, centre: float, rate: int) -> Value:
    """(1 + excess) / (1 + rate * a), where the excess is the named polynomial, and is below 0.3."""
    excess = p.polynomial(name, (a - centre) / (a + centre))
    inverse = 1 / fma(a, rate, 1)
    correction = fma(inverse, -rate * a, 1 - inverse)
    return fma(excess + correction, inverse, inverse)


def _erfcx_of_size(p: Precision, a: Value) -> Value:
    return _falling(p, "erfc", a, ERFC_CENTRE, rate=2)


def _erfc_of_size(p: Precision, x: Value) -> Value:
    a = _size(p, x, rate=1)
    return _times_gaussian(p, _erfcx_of_size(p, a), a, rate=1)


def _erf_near_zero(p: Precision, x: Value) -> Value:
    return fma(p.polynomial("erf", x * x), x, x)


def _bell(x: Value) -> Value:
    return _BELL_PEAK * exp(-(x * x))


@elementary(
    scipy="erfc",
    torch="erfc",
    slope=lambda y, x: -_bell(x),
    range=Range(0, 2),
    tail=unbounded.erfc_tail,
    is_level_at_zero=True,
)
def erfc(p: Precision, x: Value) -> Value:
    # For a result just below 1, the tail's formula would use up all of 4 ULP.
    tail = _erfc_of_size(p, x)
    return where(abs(x) < 0.75, 1 - _erf_near_zero(p, x), where(x < 0, 2 - tail, tail))


@elementary(scipy="erf", torch="erf", slope=lambda y, x: _bell(x), range=UNIT)
def erf(p: Precision, x: Value) -> Value:
    return where(abs(x) < 1, _erf_near_zero(p, x), copysign(1 - _erfc_of_size(p, x), x))


def _erfcx_slope(y: Value, x: Value) -> Value:
    """2xy - 2 / sqrt(pi), or a series far to the right, where that difference cancels."""
    terms = [_BELL_PEAK]
    for n in range(1, 40):
        terms.append(terms[-1] * (1 - 2 * n) / (2 * _ASYMPTOTIC**2))
    square = (_ASYMPTOTIC / x) ** 2
    return where(x > _ASYMPTOTIC, square * series(terms[1:], square), fma(x + x, y, -_BELL_PEAK))


@elementary(scipy="erfcx", torch="erfcx", slope=_erfcx_slope, range=POSITIVE, is_level_at_zero=True)
def erfcx(p: Precision, x: Value) -> Value:
    vanishes, overflows = 2.0 ** (p.bias - 3), math.sqrt((p.bias + 0.25) * math.log(2))
    right = _erfcx_of_size(p, at_most(abs(x), vanishes))
    s, q = split_gaussian(p, at_most(abs(x), overflows), rate=-1)
    far = _BELL_PEAK / 2 / x if p.gives_subnormals else 0
    return where(x < 0, fma(fma(s, q, s), 2, -right), where(x > vanishes, far, right))


def _normal_parts(p: Precision, x: Value) -> tuple[Value, Value]:
    """(exp(x^2 / 2) cdf(-|x|), cdf(-|x|))."""
    a = at_most(abs(x), 2.0 ** (p.bias - 3))
    ratio = _falling(p, "mills", a, MILLS_CENTRE, rate=1) * 0.5
    return ratio, _times_gaussian(p, ratio, _size(p, x, rate=0.5), rate=0.5)


def _ndtr_tail(p: Precision, x: Value) -> unbounded.Unbounded:
    whole = unbounded.erfc_tail(p, x * -math.sqrt(0.5))
    return whole._replace(exponent=whole.exponent - 1)


@elementary(
    scipy="ndtr",
    torch="ndtr",
    slope=lambda y, x: normal_pdf(x),
    range=Range(0, 1),
    tail=_ndtr_tail,
    is_level_at_zero=True,
    plain=lambda x: apply("erfc", x * -math.sqrt(0.5)) * 0.5,
)
def ndtr(p: Precision, x: Value) -> Value:
    _, tail = _normal_parts(p, x)
    return where(x < 0, tail, 1 - tail)


def _log_ndtr_slope(_: Value, x: Value) -> Value:
    left = 2 * _PDF_PEAK / apply("erfcx", x * -math.sqrt(0.5))  # pdf and cdf both underflow there
    return where(x < 0, left, normal_pdf(x) / apply("ndtr", x))


@elementary(
    scipy="log_ndtr", torch="log_ndtr", slope=_log_ndtr_slope, range=NEGATIVE, is_level_at_zero=True
)
def log_ndtr(p: Precision, x: Value) -> Value:
    """log(cdf(x)), with one logarithm for both sides: log(ratio) - x^2 / 2, and log1p(-tail)."""
    ratio, tail = _normal_parts(p, x)
    total, lost = exact_sum(number(1), -tail)
    logarithm = log_of_sum(p, where(x < 0, ratio, total), where(x < 0, 0, lost))
    return where(x < 0, fma(x * -0.5, x, logarithm), logarithm)


@elementary(
    slope=lambda y, x: -x * y,
    range=Range(0, _PDF_PEAK),
    is_level_at_zero=True,
    plain=lambda x: exp(x * x * -0.5) * _PDF_PEAK,
)
def _normal_pdf(p: Precision, x: Value) -> Value:
    return _times_gaussian(p, _PDF_PEAK, _size(p, x, rate=0.5), rate=0.5)


def _short_gelu(x: Value) -> Value:
    a = at_most(abs(x), _SHORT_REACH)
    u = approximate.divide(a, a + NORMAL_CENTRE)
    tail = SINGLE.polynomial("normal_short", u) * u
    return fma(-tail, approximate.gaussian(a), at_least(x, 0))


@elementary(approximation=_short_gelu, plain=lambda x: clip(x, low=-LARGEST) * apply("ndtr", x))
def gelu(p: Precision, x: Value) -> Value:
    """relu(x) - a cdf(-a), where a = |x| and a cdf(-a) = u P(u) exp(-a^2 / 2)."""
    # Four times u and a quarter of the exponential: u itself would underflow before x does.
    halvings = 2 - p.headroom
    reach = _reach(p, 0.5, halvings)
    a = where(abs(x) < reach, abs(x), reach)  # a NaN reaches the result through relu(x) alone
    u4 = quotient(a, fma(a, 0.25, NORMAL_CENTRE / 4))
    ratio = p.polynomial("normal", fma(u4, 0.25, -0.5))
    factor = u4 * ratio
    if p.bits == 64:
        # float32 is within its bound at every input. float64 cannot be swept, so it gets a margin:
        # what rounding u lost, times the slope of u P(u), which is about (1 - u)^4 / 2.
        lost = fma(u4 * -0.25, a, fma(u4, -NORMAL_CENTRE / 4, a))
        rest = fma(u4, -0.25, 1) * fma(u4, -0.25, 1)
        factor = fma(u4, ratio, (lost + lost) * (rest * rest))
    s, q = split_gaussian(p, a, 0.5, halvings=halvings)
    if p.headroom:
        return fma(s * fma(factor, q, factor), -(2.0**-p.headroom), at_least(x, 0))
    return fma(-s, fma(factor, q, factor), at_least(x, 0))


def _slope_over_gaussian(p: Precision, a: Value, inverse: Value) -> Value:
    """gelu's slope at -a over exp(-a^2 / 2), given 1 / (a + NORMAL_CENTRE)."""
    return fma(p.polynomial("normal", fma(a, inverse, -0.5)), inverse, a * -_PDF_PEAK)


def _short_gelu_slope(x: Value) -> Value:
    a = at_most(abs(x), _SHORT_REACH)
    inverse = approximate.divide(number(1), a + NORMAL_CENTRE)
    left = _slope_over_gaussian(SINGLE, a, inverse) * approximate.gaussian(a)
    return where(x < 0, left, 1 - left)


@elementary(
    slope=lambda y, x: 2 * normal_pdf(x) - x * (x * normal_pdf(x)),
    range=Range(-0.13, 1.13),
    approximation=_short_gelu_slope,
    is_level_at_zero=True,
    plain=lambda x: apply("ndtr", x) + clip(x, -LARGEST, LARGEST) * normal_pdf(x),
)
def gelu_slope(p: Precision, x: Value) -> Value:
    """cdf(x) + x pdf(x), with the exponential taken out so that both terms underflow together."""
    a = _size(p, x, rate=0.5)
    factor = _slope_over_gaussian(p, a, quotient(1, a + NORMAL_CENTRE))
    left = _times_gaussian(p, factor, a, rate=0.5)
    return where(x < 0, left, 1 - left)
