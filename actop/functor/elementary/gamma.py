"""log |gamma(x)| and its derivatives. A negative x is reflected, with z = x - rint(x) exact."""

import itertools
import math
from collections.abc import Iterator
from fractions import Fraction
from functools import reduce

from actop.functor.elementary.logarithm import log, reduced_log, split_log, with_limits
from actop.functor.elementary.primitives import LN2
from actop.functor.expression import Value, ValueLike, apply, where
from actop.functor.functions import copysign, fma, rint
from actop.functor.precision import Precision, horner
from actop.functor.records import elementary

DIGAMMA_ZERO = Fraction("1.46163214496836234126265954232572132846819620400644635129599")
_MOST_ORDER = 20  # of polygamma; its factorials overflow float32 soon after


def _logs(p: Precision, a: Value) -> tuple[Value, Value]:
    """(log(a), log(a) - 1), each with the error of one rounding or so."""
    (k, f), (high, low) = split_log(p, a), p.pieces(LN2, 2)
    small = fma(k, low, reduced_log(p, f))
    return with_limits(p, a, fma(k, high, small)), fma(k, high, -1) + small


@elementary(scipy="gammaln", torch="lgamma gammaln", slope=lambda y, x: apply("digamma", x))
def gammaln(p: Precision, x: Value) -> Value:
    """log |gamma(x)|: a polynomial times the distance to a zero, or Stirling's form from 3.5 on."""
    a = abs(x)
    logarithm, less_one = _logs(p, a)
    z = where(a < 0.5, x, a - 1)
    first = fma(p.polynomial("gammaln_first", z), z, where(a < 0.5, -logarithm, 0))
    second = p.polynomial("gammaln_second", a - 2.5) * (a - 2)
    far = fma(a - 0.5, less_one, p.polynomial("stirling", 1 / a))
    right = where(a < 1.5, first, where(a < 3.5, second, far))
    # gamma(-a) gamma(a) = -1 / (a z sinc(z))
    z = abs(a - rint(a))
    left = -log(p, a * fma(z * (z * z), p.polynomial("sinc", z * z), z)) - right
    result = where(x <= -0.5, where(z == 0, math.inf, left), right)
    return where(a == math.inf, x, result)  # SciPy's value at -inf


def _cotangent(p: Precision, x: Value) -> tuple[Value, Value]:
    """pi cot(pi x), as the sum of a large term and a small one."""
    z = x - rint(x)
    share, inverse = fma(z * -4, z, 1), 1 / z
    large = share * inverse
    lost = fma(-large, z, share) * inverse  # NaN at a pole
    return large, fma(share * z, p.polynomial("cot", z * z), where(abs(large) < math.inf, lost, 0))


def polygamma_of(order: int, x: ValueLike) -> Value:
    if isinstance(order, Value) or order not in range(_MOST_ORDER + 1):
        raise TypeError(f"actop has digamma's derivatives, as polygamma, up to order {_MOST_ORDER}")
    return apply("polygamma", order, x) if order else apply("digamma", x)


@elementary(scipy="digamma psi", torch="digamma psi", slope=lambda y, x: polygamma_of(1, x))
def digamma(p: Precision, x: Value) -> Value:
    """digamma(x): a polynomial times the distance to its zero, or an asymptotic form from 2 on."""
    a = abs(x)
    inverse, is_small = 1 / a, a < 1
    z = where(is_small, a - 0.5, a - 1.5)  # below 1, digamma(a) = digamma(a + 1) - 1 / a
    high, low = p.pieces(DIGAMMA_ZERO - Fraction(3, 2), 2)
    near = p.polynomial("digamma", z) * ((z - high) - low)
    # On the left, digamma(x) = digamma(a + 1) + pi cot(pi a), and that adds 1 / a to digamma(a).
    series = fma(p.polynomial("digamma_far", inverse), inverse, copysign(0.5, -x)) * inverse
    logarithm, (pole, rest) = log(p, a), _cotangent(p, a)
    right = where(is_small, near - copysign(inverse, x), where(a < 2, near, logarithm + series))
    rest += where(a < 2, where(is_small, 0, inverse), series)
    left = (where(a < 2, near, logarithm) + pole) + rest
    return where(x < 0, where(rint(a) == a, math.nan, left), right)


def _bernoulli_ratios() -> Iterator[Fraction]:
    """B(2j) / (2j)!, from j = 1."""
    ratios = [Fraction(1)]
    for n in itertools.count(1):
        terms = (ratio / math.factorial(n + 1 - k) for k, ratio in enumerate(ratios))
        ratios.append(-sum(terms, Fraction()))
        if n % 2 == 0:
            yield ratios[n]


def euler_maclaurin(s: int) -> Iterator[float]:
    """The coefficients of a^(1 - s - 2j) in the asymptotic sum of (a + k)^-s, from j = 1."""
    for j, ratio in enumerate(_bernoulli_ratios(), start=1):
        yield float(ratio * math.perm(s + 2 * j - 2, 2 * j - 1))


def cotangent_derivative(order: int) -> list[float]:
    """A derivative of c = pi cot(pi x) as a polynomial in c, since c' = -(pi^2 + c^2)."""
    terms = [0.0, 1.0]
    for _ in range(order):
        slope = [power * term for power, term in enumerate(terms)][1:]
        terms = [-(math.pi**2) * u - v for u, v in zip([*slope, 0, 0], [0, 0, *slope], strict=True)]
    return terms


def _raised(x: Value, exponent: int) -> Value:
    return reduce(Value.__mul__, [x] * exponent)


def _hurwitz_zeta(p: Precision, s: int, a: Value) -> Value:
    """The sum of (a + k)^-s: its first terms, and the rest by the Euler-Maclaurin formula."""
    count, terms = p.fraction_bits // 5 + s - 1, []
    for j, term in enumerate(euler_maclaurin(s), start=1):
        terms.append(term)
        if abs(term) * (s - 1) < count ** (2 * j) * p.epsilon:
            break
    v = 1 / (a + count)
    total = _raised(v, s - 1) * fma(fma(horner(terms, v * v), v, 0.5), v, 1 / (s - 1))
    for k in reversed(range(count)):
        total += _raised(1 / (a + k), s)
    return total


@elementary(
    torch="polygamma",
    call=polygamma_of,
    slope=lambda y, order, x: (0, polygamma_of(int(order.payload) + 1, x)),
)
def polygamma(p: Precision, order: Value, x: Value) -> Value:
    n = int(order.payload)
    series = _hurwitz_zeta(p, n + 1, where(x < 0, 1 - x, x)) * math.factorial(n)
    left = -horner(cotangent_derivative(n), Value.__add__(*_cotangent(p, x))) - series
    return where(x < 0, left, series if n % 2 else -series)
