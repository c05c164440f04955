"""Fits the polynomials of the elementary functions.

python perf/accuracy/fit.py > actop/functor/coefficients.py
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import mpmath as mp
import numpy as np

ERFC_CENTRE = 3.0
NORMAL_CENTRE = 3.5
MILLS_CENTRE = 4.0
ERFINV_TAIL = 2.0**-7
DTYPES = ("float32", "float64")
DIGAMMA_ZERO = "1.46163214496836234126265954232572132846819620400644635129599"
POINTS = 200
LAWSON_ROUNDS = 12


@dataclass(frozen=True)
class Fit:
    """A polynomial P for `target`, whose error counts relative to `scale`."""

    identity: str
    target: Callable
    scale: Callable
    terms: dict[str, int]
    interval: Callable[[str], tuple[float, float]]


def gaussian_reach(dtype, rate):
    """Where exp(-rate * a^2) underflows."""
    return (np.finfo(dtype).maxexp * 0.6932 / rate) ** 0.5


def erfc_excess(t):
    a = ERFC_CENTRE * (1 + t) / (1 - t)
    return mp.exp(a * a) * mp.erfc(a) * (1 + 2 * a) - 1


def mills_excess(t):
    a = MILLS_CENTRE * (1 + t) / (1 - t)
    return mp.exp(a * a / 2) * mp.ncdf(-a) * (2 + 2 * a) - 1


def normal_ratio(u):
    a = NORMAL_CENTRE * u / (1 - u)
    return mp.exp(a * a / 2) * mp.ncdf(-a) * (a + NORMAL_CENTRE)


def normal_reach(dtype):
    return 1 / (1 + NORMAL_CENTRE / gaussian_reach(dtype, 0.5))


@cache
def erfinv_ratio(t):
    x = mp.sqrt(-mp.expm1(-t - 2))
    return mp.erfinv(x) / x


@cache
def erfinv_far(t):
    """Solves for the logarithm of the tail, since 1 less the tail may round to 1."""
    w = (t + 0.5) ** -4
    return mp.findroot(lambda y: mp.log(mp.erfc(y)) + w, mp.sqrt(w))


def erfinv_far_interval(dtype):
    """Down to the smallest subnormal number, which ndtri may be given."""
    ends = float(np.finfo(dtype).smallest_subnormal), ERFINV_TAIL
    return tuple((-mp.log(tail)) ** -0.25 - 0.5 for tail in ends)


def stirling_rest(t):
    x = 1 / (t + 0.5) - 1
    return mp.loggamma(x + 1) - (x + 0.5) * mp.log1p(x) + x


def of_root(function):
    return lambda square: function(mp.sqrt(square))


def log_remainder(x):
    return (mp.log1p(x) - x) / x**2


def relative(identity, target, terms, low, high):
    """A fit whose error counts relative to its own value."""
    return Fit(
        identity, target, target, dict(zip(DTYPES, terms, strict=True)), lambda _: (low, high)
    )


def remainder(identity, function, first, factor, terms, low, high):
    """function(x) = first(x) + factor(x) P(x), whose error counts relative to the whole."""
    return Fit(
        identity,
        lambda x: (function(x) - first(x)) / factor(x),
        lambda x: function(x) / factor(x),
        dict(zip(DTYPES, terms, strict=True)),
        lambda _: (low, high),
    )


def odd(identity, function, terms, reach):
    """function(x) = x + x^3 P(x^2)."""
    return remainder(identity, of_root(function), mp.sqrt, lambda z: z**1.5, terms, 0, reach**2)


def even(identity, function, terms, reach):
    """function(x) = 1 + x^2 P(x^2)."""
    return remainder(identity, of_root(function), lambda _: 1, lambda z: z, terms, 0, reach**2)


FITS = {
    "expm1": Fit(
        "expm1(r) = r + r^2 P(r), |r| <= ln 2 / 2",
        lambda r: (mp.expm1(r) - r) / r**2,
        lambda r: mp.expm1(r) / r**2,
        {"float32": 5, "float64": 10},
        lambda _: (-0.3467, 0.3467),
    ),
    "expm1_rough": Fit(
        "The same with a term less in float32",
        lambda r: (mp.expm1(r) - r) / r**2,
        lambda r: mp.exp(r) / r**2,
        {"float32": 4},
        lambda _: (-0.3467, 0.3467),
    ),
    "bernoulli": Fit(
        "r / expm1(r) = 1 - r / 2 + r^2 P(r^2), |r| <= ln 2 / 2",
        of_root(lambda r: (r / mp.expm1(r) - 1 + r / 2) / r**2),
        of_root(lambda r: 1 / r**2),
        {"float32": 2, "float64": 5},
        lambda _: (0, 0.1202),
    ),
    "log": Fit(
        "log1p(f) = f + f^2 P(f), sqrt(1/2) <= 1 + f <= sqrt(2)",
        log_remainder,
        lambda f: mp.log1p(f) / f**2,
        {"float32": 8, "float64": 20},
        lambda _: (-0.293, 0.4143),
    ),
    "log1p": Fit(
        "log1p(x) = x + x^2 P(x), 0 <= x <= 1",
        log_remainder,
        lambda x: mp.log1p(x) / x**2,
        {"float32": 8, "float64": 20},
        lambda _: (0, 1),
    ),
    "atanh": Fit(
        "2 atanh(s) = 2s + 2s^3 / 3 + s^5 P(s^2), |s| <= 0.172",
        of_root(lambda s: 2 * (mp.atanh(s) - s - s**3 / 3) / s**5),
        of_root(lambda s: 2 / s**4),
        {"float32": 3, "float64": 7},
        lambda _: (0, 0.0295),
    ),
    "sin": Fit(
        "sin(r) = r + r^3 P(r^2), |r| <= pi / 2 and a margin",
        of_root(lambda r: (mp.sin(r) - r) / r**3),
        of_root(lambda r: mp.sin(r) / r**3),
        {"float32": 4, "float64": 8},
        lambda _: (0, 2.52),
    ),
    "erf": Fit(
        "erf(x) = x + x P(x^2), |x| <= 1",
        of_root(lambda x: mp.erf(x) / x - 1),
        of_root(lambda x: mp.erf(x) / x),
        {"float32": 7, "float64": 12},
        lambda _: (0, 1),
    ),
    "erfc": Fit(
        "exp(a^2) erfc(a) (1 + 2a) = 1 + P((a - centre) / (a + centre)), a >= 0",
        erfc_excess,
        lambda t: 1 + erfc_excess(t),
        {"float32": 12, "float64": 25},
        lambda _: (-1, 1),
    ),
    "mills": Fit(
        "exp(a^2 / 2) cdf(-a) (2 + 2a) = 1 + P((a - centre) / (a + centre)), a >= 0",
        mills_excess,
        lambda t: 1 + mills_excess(t),
        {"float32": 11, "float64": 25},
        lambda _: (-1, 1),
    ),
    "normal": Fit(
        "exp(a^2 / 2) cdf(-a) (a + centre) = P(a / (a + centre) - 1/2), a >= 0",
        lambda t: normal_ratio(t + 0.5),
        lambda t: normal_ratio(t + 0.5),
        {"float32": 10, "float64": 25},
        lambda dtype: (-0.5, normal_reach(dtype) - 0.5),
    ),
    "normal_short": Fit(
        "exp(a^2 / 2) cdf(-a) (a + centre) = P(a / (a + centre)), a >= 0",
        normal_ratio,
        normal_ratio,
        {"float32": 6},
        lambda dtype: (0, normal_reach(dtype)),
    ),
    "tanhshrink": Fit(
        "x - tanh(x) = x^3 P(x^2), |x| <= 1",
        of_root(lambda x: (x - mp.tanh(x)) / x**3),
        of_root(lambda x: (x - mp.tanh(x)) / x**3),
        {"float32": 7, "float64": 16},
        lambda _: (0, 1),
    ),
    "exp2": remainder(
        "2^r = 1 + r P(r), |r| <= 1/2", lambda r: 2**r, lambda _: 1, lambda r: r, (6, 11), -0.5, 0.5
    ),
    "log2": relative(
        "log2(1 + f) = f P(f), sqrt(1/2) <= 1 + f <= sqrt(2)",
        lambda f: mp.log(1 + f, 2) / f,
        (9, 21),
        -0.293,
        0.4143,
    ),
    "cbrt": relative(
        "cbrt(1 + f) = P(f), to half the digits", lambda f: mp.cbrt(1 + f), (5, 10), -0.293, 0.4143
    ),
    "tan": odd("tan(r) = r + r^3 P(r^2), |r| <= pi / 4 and a margin", mp.tan, (6, 14), 0.792),
    "arcsin": odd("arcsin(s) = s + s^3 P(s^2), |s| <= 1/2", mp.asin, (5, 12), 0.5),
    "arctan": odd("arctan(t) = t + t^3 P(t^2), |t| <= 1", mp.atan, (8, 20), 1),
    "sinc": even("sinc(z) = 1 + z^2 P(z^2), |z| <= 1/2", mp.sincpi, (4, 8), 0.5),
    "cot": even(
        "pi z cot(pi z) / (1 - 4z^2) = 1 + z^2 P(z^2), |z| <= 1/2",
        lambda z: mp.cospi(z) / mp.sincpi(z) / (1 - 4 * z * z),
        (6, 14),
        0.5,
    ),
    "gammaln_first": relative(
        "gammaln(1 + z) = z P(z), |z| <= 1/2", lambda z: mp.loggamma(1 + z) / z, (13, 28), -0.5, 0.5
    ),
    "gammaln_second": relative(
        "gammaln(a) = (a - 2) P(a - 5/2), 3/2 <= a <= 7/2",
        lambda z: mp.loggamma(z + 2.5) / (z + 0.5),
        (11, 25),
        -1,
        1,
    ),
    "stirling": remainder(
        "gammaln(a) = (a - 1/2) (log(a) - 1) + P(1 / a), a >= 7/2",
        lambda v: mp.loggamma(1 / v),
        lambda v: (1 / v - 0.5) * (-mp.log(v) - 1),
        lambda _: 1,
        (4, 11),
        0,
        1 / 3.5,
    ),
    "digamma": relative(
        "digamma(a) = (a - its zero) P(a - 3/2), 1 <= a <= 2",
        lambda z: mp.digamma(z + 1.5) / (z + 1.5 - mp.mpf(DIGAMMA_ZERO)),
        (11, 23),
        -0.5,
        0.5,
    ),
    "digamma_far": remainder(
        "digamma(1 / v) = -log(v) - v / 2 + v^2 P(v), v <= 1/2",
        lambda v: mp.digamma(1 / v),
        lambda v: -mp.log(v) - v / 2,
        lambda v: v * v,
        (5, 15),
        0,
        0.5,
    ),
    "erfinv": Fit(
        "erfinv(x) = x + x P(w - 2), w = -log(1 - x^2), 1 - |x| >= tail",
        lambda t: erfinv_ratio(t) - 1,
        erfinv_ratio,
        {"float32": 10, "float64": 20},
        lambda _: (-2, -mp.log(ERFINV_TAIL * (2 - ERFINV_TAIL)) - 2),
    ),
    "erfinv_far": Fit(
        "erfinv(x) = sqrt(w) + P(w^(-1/4) - 1/2), w = -log(1 - x), 1 - x <= tail",
        lambda t: erfinv_far(t) - (t + 0.5) ** -2,
        erfinv_far,
        {"float32": 8, "float64": 23},
        erfinv_far_interval,
    ),
    "stirling_rest": Fit(
        "gammaln(1 + x) = (x + 1/2) log1p(x) - x + P(1 / (1 + x) - 1/2), x >= 0",
        stirling_rest,
        lambda _: 1,
        {"float32": 8, "float64": 23},
        lambda _: (-0.5, 0.5),
    ),
    "log_sinc": Fit(
        "log(sinc(z)) = z^2 P(z^2), |z| <= 1/2",
        of_root(lambda z: mp.log(mp.sincpi(z)) / z**2),
        lambda square: 1 / square,
        {"float32": 6, "float64": 13},
        lambda _: (0, 0.25),
    ),
}


def normal_equations(xs, ys, weights, terms):
    moments, right = [], []
    for power in range(2 * terms - 1):
        moments.append(mp.fsum(weights))
        if power < terms:
            right.append(mp.fdot(weights, ys))
        weights = [w * x for w, x in zip(weights, xs, strict=True)]
    return moments, right


def solve(moments, right, fixed):
    """The least-squares coefficients, given that the first ones are `fixed`."""
    free = range(len(fixed), len(right))
    matrix = mp.matrix([[moments[i + j] for j in free] for i in free])
    rest = [right[i] - mp.fsum(moments[i + j] * c for j, c in enumerate(fixed)) for i in free]
    return [*fixed, *mp.lu_solve(matrix, rest)]


@mp.workdps(100)
def fit(spec, dtype):
    """(coefficients, worst relative error): near minimax by Lawson's reweighted least squares."""
    low, high = map(mp.mpf, spec.interval(dtype))
    turns = (mp.cospi((k + mp.mpf(0.5)) / POINTS) for k in range(POINTS))
    xs = [(low + high + (high - low) * turn) / 2 for turn in turns]
    ys, scales = [spec.target(x) for x in xs], [spec.scale(x) for x in xs]

    def errors(coefficients):
        values = (mp.polyval(coefficients[::-1], x) for x in xs)
        return [abs((v - y) / s) for v, y, s in zip(values, ys, scales, strict=True)]

    weights = [1 / s**2 for s in scales]
    for _ in range(LAWSON_ROUNDS):
        equations = normal_equations(xs, ys, weights, spec.terms[dtype])
        weights = [w * e for w, e in zip(weights, errors(solve(*equations, [])), strict=True)]
    # Round one coefficient at a time, so that the later ones make up for it.
    rounded = []
    for index in range(spec.terms[dtype]):
        exact = solve(*equations, rounded)[index]
        rounded.append(float(np.dtype(dtype).type(float(exact))))
    return rounded, max(errors(rounded))


def module_text():
    lines = [
        '"""Polynomial coefficients, the constant one first. Written by perf/accuracy/fit.py."""',
        "",
        f"ERFC_CENTRE = {ERFC_CENTRE}",
        f"NORMAL_CENTRE = {NORMAL_CENTRE}",
        f"MILLS_CENTRE = {MILLS_CENTRE}",
        f"ERFINV_TAIL = {ERFINV_TAIL}",
        "",
        "# fmt: off",
        "COEFFICIENTS: dict[str, dict[str, tuple[float, ...]]] = {",
    ]
    for name, spec in FITS.items():
        lines += [f"    # {spec.identity}", f'    "{name}": {{']
        for dtype in spec.terms:
            coefficients, error = fit(spec, dtype)
            lines.append(f'        "{dtype}": (  # relative error 2^{float(mp.log(error, 2)):.1f}')
            for start in range(0, len(coefficients), 3):
                row = " ".join(f"{c!r}," for c in coefficients[start : start + 3])
                lines.append(f"            {row}")
            lines.append("        ),")
        lines.append("    },")
    return "\n".join([*lines, "}", "# fmt: on", ""])


if __name__ == "__main__":
    print(module_text(), end="")
