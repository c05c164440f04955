"""log |beta(a, b)| and its derivatives, in forms whose large terms have cancelled on paper.

Each is written once, in other functions. That is its `plain` form, and its lowering expands those.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from actop.functor.elementary.gamma import cotangent_derivative, euler_maclaurin, polygamma_of
from actop.functor.elementary.logarithm import reduced_log, split_log
from actop.functor.elementary.primitives import exact_product, mostly
from actop.functor.expression import (
    FALSE,
    Value,
    input_at,
    node,
    number,
    rewrite,
    substitute,
    where,
)
from actop.functor.functions import LARGEST, clip, fitted, fma, log, log1p, rint, sqrt
from actop.functor.precision import DOUBLE, Precision, horner
from actop.functor.records import RECORDS, arguments, elementary

# Gives (k, r) with log(x) = k ln 2 + r, for a normal x. Sums of the k cancel without rounding.
Logarithm = Callable[[Value], tuple[Value, Value]]

_TINY, _LIFT = 2.0**-100, 64  # a number below the first is scaled up by this many octaves
_LEAST_INT = -(2.0**31)  # SciPy takes the limit at a pole only if a C int holds the argument


def _expanded(p: Precision, formula: Callable[..., Value], *args: Value) -> Value:
    """Lowers a formula, but not its arguments, which have been lowered already."""

    def expand(old: Value, new: tuple[Value, ...]) -> Value | None:
        lowering = RECORDS[old.op].lowering if old.op in RECORDS else None
        return lowering(p, *arguments(new, old.payload)) if lowering else None

    inputs = [input_at(place) for place in range(len(args))]
    return substitute(rewrite([formula(*inputs)], expand), dict(zip(inputs, args, strict=True)))[0]


def _ordered(a: Value, b: Value) -> tuple[Value, Value]:
    return where(a < b, a, b), where(a < b, b, a)


def _two_sum(a: Value, b: Value) -> tuple[Value, Value]:
    """(the rounded sum, what the rounding lost), whichever term is the larger."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def _offset(x: Value) -> Value:
    """The exact distance from the nearest integer, with its sign."""
    return x - rint(x)


def _offset_of_sum(a: Value, b: Value) -> Value:
    """The offset of a + b. Rounding the sum first could move it onto a pole."""
    total, lost = _two_sum(_offset(a), _offset(b))
    return _offset(total) + lost


def _log_ratio(logarithm: Logarithm, x: Value, divisor: Value | None = None) -> tuple[Value, Value]:
    """log(x / divisor) without the quotient's rounding error, for an x that may be subnormal."""
    lifted = x * where(x < _TINY, 2.0**_LIFT, 1)
    ratio = lifted if divisor is None else lifted / divisor
    octaves, rest = logarithm(ratio)
    if divisor is not None:
        rest += fma(-ratio, divisor, lifted) / lifted
    return octaves - where(x < _TINY, _LIFT, 0), rest


def _stirling_rest(x: Value) -> Value:
    return fitted("stirling_rest", 1 / (x + 1) - 0.5)


class _Parts(NamedTuple):
    """The number (octaves + factor * wide_octaves) ln 2 + factor + rest."""

    octaves: Value
    factor: Value
    wide_octaves: Value
    rest: Value

    def total(self) -> Value:
        """Adds up halves, since the first terms alone could overflow where the sum does not."""
        wide, wide_lost = exact_product(self.factor * 0.5, self.wide_octaves)
        count, lost = _two_sum(self.octaves * 0.5, wide)
        small = fma(lost + wide_lost, math.log(2), self.rest * 0.5)
        return (fma(count, math.log(2), self.factor * 0.5) + small) * 2


def _positive_parts(logarithm: Logarithm, a: Value, b: Value) -> _Parts:
    """betaln(a, b) for 0 < a <= b.

    With gammaln(x) = (x + 1/2) log1p(x) - log(x) - x + R(x), where R is small, betaln(a, b) is

        -a log1p(b / (a + 1)) - (b + 1/2) log1p(a / (b + 1)) - log(a / sqrt(a + 1) / (1 + a / b))
        + R(a) + R(b) - R(a + b).
    """
    growth = b / (a + 1) + 1
    wide_octaves, wide = logarithm(growth)
    # a multiplies the three rounding errors of the growth, so they are taken out again.
    wide += (fma(1 - growth, a, b) + (1 - growth)) / growth / (a + 1)
    root, share = sqrt(a + 1), a / (b + 1)
    own_octaves, own = _log_ratio(logarithm, a, fma(root, a / b, root))
    # (b + 1/2) share = a - share / 2, which keeps its digits even if the share underflows.
    excess = fma(fma(share, -0.5, a) * share, fitted("log1p", share), share * -0.5)
    small = (_stirling_rest(a) + (_stirling_rest(b) - _stirling_rest(a + b))) - own
    return _Parts(-own_octaves, -a, wide_octaves, fma(-a, wide, -excess) + small)


def _with_limits(a: Value, b: Value, result: Value) -> Value:
    """Sets the values at infinity and NaN, and the zero at (1, 1), which rounding would miss."""
    low, high = _ordered(a, b)
    result = where(high == math.inf, low * -math.inf, where((a == 1) & (b == 1), 0, result))
    return where((a != a) | (b != b) | (low == math.inf), math.nan, result)


def _of_positives(logarithm: Logarithm, a: Value, b: Value) -> Value:
    return _with_limits(a, b, _positive_parts(logarithm, *_ordered(a, b)).total())


def _log_sinc(z: Value) -> Value:
    return fitted("log_sinc", z * z) * (z * z)


def _of_any(logarithm: Logarithm, a: Value, b: Value) -> Value:
    """Reflects each negative one of a, b and a + b, by gamma(x) gamma(-x) = -pi / (x sin(pi x)).

    That leaves the beta function of the two smallest of their sizes, or its reciprocal.
    """
    (low, high), (total, lost) = _ordered(a, b), _two_sum(a, b)
    z_low, z_total = _offset(low), _offset_of_sum(a, b)
    is_left = total <= 0
    # Where the poles of gamma(low) and gamma(total) cancel, the limit is beta(high, 1 - total).
    is_limit = is_left & (z_low == 0) & (_offset(high) == 0) & (high > 0) & (low >= _LEAST_INT)
    is_inverted = (low < 0) & ~(is_left & (high > 0))
    first = where(is_left, abs(high), abs(low))
    second = where(low > 0, high, where(high < 0, -low, abs(total) + is_limit))
    octaves, factor, wide_octaves, rest = _positive_parts(logarithm, *_ordered(first, second))

    # The reciprocal comes with 1 / (x sin(pi x) / pi) for x = `first`.
    z = _offset(first)
    (k, r), (z_k, z_r) = _log_ratio(logarithm, first), _log_ratio(logarithm, abs(z))
    octaves = where(is_inverted, -(k + z_k) - octaves, octaves)
    factor, rest = where(is_inverted, -factor, factor), where(is_inverted, -rest, rest)
    added = where(is_inverted, -(r + z_r + _log_sinc(z)), 0)

    # A negative sum comes with the ratio of x sin(pi x) at the sum and at `low`.
    k, r = _log_ratio(logarithm, -total, -low)
    z_k, z_r = _log_ratio(logarithm, abs(z_total), abs(z_low))
    sines = z_r + (_log_sinc(z_total) - _log_sinc(z_low))
    has_ratio = is_left & ~is_limit
    octaves = where(has_ratio, octaves + (k + z_k), octaves)
    added = where(has_ratio, added + ((r + lost / total) + sines), added)

    result = _Parts(octaves, factor, wide_octaves, rest + added).total()
    result = _with_limits(a, b, where(has_ratio & (z_total == 0), -math.inf, result))
    is_pole = ((a <= 0) & (rint(a) == a)) | ((b <= 0) & (rint(b) == b))
    return where(is_pole & ~is_limit, math.inf, result)


def _gap(a: Value, b: Value, order: int) -> Value:
    return node("polygamma_gap", a, b, payload=order)


@elementary(
    scipy="betaln",
    slope=lambda y, a, b: (_gap(a, b, 0), _gap(b, a, 0)),
    plain=partial(_of_any, lambda x: (number(0), log(x))),
)
def betaln(p: Precision, a: Value, b: Value) -> Value:
    def logarithm(x: Value) -> tuple[Value, Value]:
        octaves, fraction = split_log(p, x, FALSE)
        return octaves, reduced_log(p, fraction)

    usual = _expanded(p, partial(_of_positives, logarithm), a, b)
    general = partial(_expanded, p, partial(_of_any, logarithm))
    return mostly((a <= 0) | (b <= 0), usual, general, a, b)


def _divided_difference(coefficients: Sequence[float], u: Value, v: Value) -> Value:
    """(P(u) - P(v)) / (u - v), without either subtraction."""
    result = at_u = number(coefficients[-1])
    for coefficient in reversed(coefficients[1:-1]):
        at_u = fma(at_u, u, coefficient) if coefficient else at_u * u
        result = fma(result, v, at_u)
    return result


def _positive_gap(p: Precision, order: int, x: Value, y: Value, step: Value) -> Value:
    """polygamma(x) - polygamma(y) for positive arguments, given step = y - x.

    Both are sums of (x + k)^-s. They are subtracted term by term, with the step as a factor.
    """
    s, (low, high) = order + 1, _ordered(x, y)
    count = p.fraction_bits // 5 + s
    high, size = clip(high, high=LARGEST), clip(abs(step), high=LARGEST)

    def difference(coefficients: Sequence[float], k: int) -> Value:
        """P(1 / (low + k)) - P(1 / (high + k))."""
        near, far = (low + k, high + k) if k else (low, high)
        return size / far / near * _divided_difference(coefficients, 1 / near, 1 / far)

    tail = [*[0.0] * order, 1 / order if order else 0, 0.5]
    for j, term in enumerate(euler_maclaurin(s), start=1):
        tail += [term, 0]
        if abs(term) * (order + 2 * j) < count ** (2 * j) * p.epsilon:
            break
    total = difference(tail[:-1], count)
    for k in reversed(range(count)):
        total += difference([*[0.0] * s, 1], k)
    if not order:
        total += log1p(abs(step) / (low + count))
    return where(step < 0, -total, total) * ((-1) ** s * math.factorial(order))


def _sine(z: Value) -> Value:
    """sin(pi z) / pi, for an offset."""
    return fma(z * (z * z), fitted("sinc", z * z), z)


def _cotangent(z: Value) -> Value:
    """pi cot(pi z), for an offset."""
    return (1 - 2 * z) * (1 + 2 * z) * fma(z * z, fitted("cot", z * z), 1) / z


def _any_gap(p: Precision, a: Value, b: Value, order: int) -> Value:
    """Reflects a negative a or a + b, by digamma(x) = digamma(1 - x) - pi cot(pi x)."""
    total = a + b
    x, y = where(a < 0, 1 - a, a), where(total < 0, 1 - total, total)
    are_left, is_one_left = (a < 0) & (total < 0), (a < 0) | (total < 0)
    smooth = _positive_gap(p, order, x, y, where(are_left, -b, where(is_one_left, y - x, b)))
    if order % 2:  # a reflection then turns the sign
        both = polygamma_of(order, x) + polygamma_of(order, y)
        smooth = where(are_left, -smooth, where(is_one_left, where(a < 0, -both, both), smooth))

    z_a, z_b, z_total = _offset(a), _offset(b), _offset_of_sum(a, b)
    terms, u, v = cotangent_derivative(order), _cotangent(z_a), _cotangent(z_total)
    # cot(A) - cot(A + B) = sin(B) / (sin(A) sin(A + B)), and the offset of A + B may have wrapped.
    spread = _sine(where(rint(z_a + z_b) == 0, z_b, -z_b)) / _sine(z_a) / _sine(z_total)
    one = where(a < 0, horner(terms, u), -horner(terms, v))
    poles = where(are_left, spread * _divided_difference(terms, u, v), one)
    return where(is_one_left, smooth - poles, smooth)


def _gap_slopes(y: Value, a: Value, b: Value) -> tuple[Value, Value]:
    return _gap(a, b, y.payload + 1), -polygamma_of(y.payload + 1, a + b)


@elementary(slope=_gap_slopes, plain=partial(_any_gap, DOUBLE))
def _polygamma_gap(p: Precision, a: Value, b: Value, order: int) -> Value:
    """polygamma(order, a) - polygamma(order, a + b), which would cancel for a small b."""
    usual = _expanded(p, lambda a, b: _positive_gap(p, order, a, a + b, b), a, b)
    general = partial(_expanded, p, partial(_any_gap, p, order=order))
    return mostly((a < 0) | (a + b < 0), usual, general, a, b)
