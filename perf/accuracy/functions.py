"""The functions that a formula may use, each stated twice without actop: in torch and in mpmath."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import mpmath as mp
import numpy as np
import scipy.special
import torch
from torch import special

import actop
from perf.accuracy.contract import ELEMENTARY_BOUND, Bound, Judge
from perf.accuracy.reference import Exact


def library(name):
    return getattr(np, name, None) or getattr(scipy.special, name)


@dataclass(frozen=True)
class Function:
    """A case for the sweep, like `contract.Case`."""

    name: str
    in_torch: Callable
    in_mpmath: Callable
    inputs: int = 1
    # Where terms cancel: the size of those, whose last place then counts as the ULP.
    terms: Callable | None = None
    is_scaled: bool = False  # by a parameter of 1, which calls for the form that keeps subnormals

    def __str__(self):
        return self.name

    @cached_property
    def operator(self):
        f = library(self.name)
        if self.is_scaled:
            one, two = (lambda x, *, k=1.0: f(x) * k), lambda a, b, *, k=1.0: f(a, b) * k
            return actop.activation(one if self.inputs == 1 else two)
        return actop.activation((lambda x: f(x)) if self.inputs == 1 else lambda a, b: f(a, b))

    def bound(self, dtype):
        return Bound(1 if dtype.itemsize == 2 else ELEMENTARY_BOUND)

    def operands(self, x):
        """A second one is, by turns, of the size of x and of the size of 1, with either sign."""
        if self.inputs == 1:
            return [x]
        generator = torch.Generator(x.device).manual_seed(len(x))
        other = torch.randn(len(x), generator=generator, dtype=torch.float64, device=x.device) ** 3
        other[::2] *= x[::2]
        other = other.to(x.dtype)
        return [x, other.where(other.abs() >= torch.finfo(x.dtype).tiny, 0)]

    def actual(self, *xs, out=None):
        return self.operator(*xs, out=out)

    def exact(self, m, *xs):
        if m is not Exact:
            return self.in_torch(*xs)
        with np.errstate(all="ignore"):
            rough = library(self.name)(*map(float, xs))
        # mpmath has no values at infinities and poles, and no signed zero.
        with suppress(ValueError, ZeroDivisionError):
            if all(0 < abs(x) < math.inf for x in xs):
                value = self.in_mpmath(*xs)
                return value if isinstance(value, mp.mpf) else mp.nan
        return mp.mpf(float(rough))

    def judge(self, xs):
        terms = self.terms and self.terms(*xs)
        return Judge(self.exact, xs, least_size=terms, knows_nan=True)


def scaled(function):
    return replace(function, is_scaled=True)


def near(function):
    """mpmath is slow on huge arguments, where these have long reached their limits."""
    return lambda x: function(Exact.clip(x, -2000, 2000))


def exactly(function):
    """With digits enough for any quotient of two floats."""
    return mp.workprec(2200)(function)


def mp_erfcx(x):
    if x > 1e8:
        return (1 - 1 / (2 * x * x)) / (x * mp.sqrt(mp.pi))
    return near(lambda x: mp.exp(x * x) * mp.erfc(x))(x) if x < 0 else mp.exp(x * x) * mp.erfc(x)


def mp_log_ndtr(x):
    if x < 0:
        return mp.log(mp_erfcx(-x / mp.sqrt(2)) / 2) - x * x / 2
    return mp.log1p(-near(mp.ncdf)(-x))


def mp_logaddexp(a, b, base):
    return max(a, b) + mp.log1p(near(mp.exp)(-abs(a - b) * mp.log(base))) / mp.log(base)


def mp_fmod(a, b):
    return mp.sign(a) * mp.fmod(abs(a), abs(b))


def mp_erfinv(x):
    return mp.erfinv(x) if abs(x) <= 1 else mp.nan


def mp_ndtri(x):
    """In the tails it solves for the logarithm, since 2x - 1 would need hundreds of digits."""
    if x < 0:
        return mp.nan
    if x > 1e-5:
        return mp.sqrt(2) * mp_erfinv(2 * x - 1)
    return mp.findroot(lambda y: mp.log(mp.ncdf(y)) - mp.log(x), -mp.sqrt(-2 * mp.log(x)))


def mp_betaln(a, b):
    """With digits enough for the sum and for what cancels. At a pole it follows SciPy."""
    low, high = sorted((a, b))
    with mp.extraprec(sum(abs(mp.mag(x)) for x in (a, b) if x) + 20):
        if any(x <= 0 and mp.isint(x) for x in (a, b)):
            has_limit = mp.isint(low) and mp.isint(high) and 0 < high <= -low <= 2**31
            return mp_betaln(1 - a - b, high) if has_limit else mp.inf
        if a + b <= 0 and mp.isint(a + b):
            return -mp.inf
        return (mp.loggamma(a) + mp.loggamma(b) - mp.loggamma(a + b)).real


def torch_betaln(a, b):
    """For float32 arguments. Three lgamma cancel too much even in float64 if one is far larger."""
    small, large = torch.where(a.abs() < b.abs(), a, b), torch.where(a.abs() < b.abs(), b, a)

    def rise(x, h):
        """lgamma(x + h) - lgamma(x), by Stirling's series for a large x."""
        series = (x + h - 0.5) * torch.log1p(h / x) + h * (x.log() - 1) - h / x / (x + h) / 12
        return series.where((x > 1e3) & (x + h > 1e3), torch.lgamma(x + h) - torch.lgamma(x))

    def log_sine(z):
        return torch.sin(math.pi * (z - z.round())).abs().log()

    offset = large - large.round()
    left = rise(1 - large, -small) + log_sine(offset + (small - small.round())) - log_sine(offset)
    result = torch.lgamma(small) + torch.where(large < 0, left, -rise(large, small))
    low, high = torch.minimum(a, b), torch.maximum(a, b)
    result = torch.where(high == math.inf, -low.where(low < high, math.nan) * high, result)
    is_pole = ((a <= 0) & (a == a.round())) | ((b <= 0) & (b == b.round()))
    has_limit = (high == high.round()) & (high > 0) & (high <= -low) & (-low <= 2**31)
    limit = torch.lgamma(high) - rise(1 - low - high, high)
    return torch.where(is_pole, limit.where(has_limit, math.inf), result)


def reflected_beta(a, b):
    """The size of betaln of the two smallest of |a|, |b| and |a + b|, which the rest may cancel."""
    a, b = a.double(), b.double()
    first, second, _ = torch.stack([a, b, a + b]).abs().sort(0).values
    return torch_betaln(first, second).abs().nan_to_num(0, 0).clamp(min=1)


def torch_sinc(x):
    sign = 1 - 2 * torch.fmod(x.round(), 2).abs()
    return torch.where(x == 0, 1, sign * torch.sin(math.pi * (x - x.round())) / (math.pi * x))


def torch_exprel(x):
    return torch.where(x == 0, 1, torch.where(x > 1000, math.inf, torch.expm1(x) / x))


def reflected(function, start):
    """Left of `start`, the size of the mirror image's term, which the rest may cancel."""
    return lambda x: torch.where(x < start, function(1 - x.double()).abs().clamp(min=1), 0)


def added(function):
    """What is added to the larger: that may cancel it, or flush while the larger is tiny too."""

    def size(a, b):
        info, larger = torch.finfo(a.dtype), torch.maximum(a, b).double()
        term = (function(a.double(), b.double()) - larger).nan_to_num(0, 0, 0)
        return term.clamp(min=info.tiny / info.eps)

    return size


def _functions():
    for name in ("expm1", "exp", "sinh", "cosh", "tanh", "erf", "erfc"):
        yield Function(name, getattr(torch, name), near(getattr(mp, name)))
    for name in ("log", "log1p", "log10", "sqrt", "sin", "cos", "tan", "floor", "ceil"):
        yield Function(name, getattr(torch, name), getattr(mp, name))
    for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh"):
        yield Function(f"arc{name}", getattr(torch, f"a{name}"), getattr(mp, f"a{name}"))
    yield from (
        Function("square", torch.square, lambda x: x * x),
        Function("reciprocal", torch.reciprocal, lambda x: 1 / x),
        Function("rint", torch.round, mp.nint),
        Function("trunc", torch.trunc, lambda x: mp.sign(x) * mp.floor(abs(x))),
        Function("deg2rad", torch.deg2rad, mp.radians),
        Function("rad2deg", torch.rad2deg, mp.degrees),
        Function("exp2", torch.exp2, near(lambda x: 2**x)),
        Function("log2", torch.log2, lambda x: mp.log(x, 2)),
        Function(
            "cbrt", lambda x: x.abs().pow(1 / 3).copysign(x), lambda x: mp.sign(x) * mp.cbrt(abs(x))
        ),
        Function("sinc", torch_sinc, mp.sincpi),
        Function("expit", torch.sigmoid, near(mp.sigmoid)),
        Function("logit", torch.logit, lambda x: mp.log(x / (1 - x))),
        Function("log_expit", torch.nn.functional.logsigmoid, lambda x: -mp_logaddexp(0, -x, mp.e)),
        Function("exprel", torch_exprel, lambda x: near(mp.expm1)(x) / min(x, 2000)),
        Function("erfcx", special.erfcx, mp_erfcx),
        Function("ndtr", lambda x: torch.erfc(x * -math.sqrt(0.5)) / 2, near(mp.ncdf)),
        Function("log_ndtr", special.log_ndtr, mp_log_ndtr),
        Function(
            "gammaln",
            lambda x: torch.lgamma(x).where(x.isfinite(), x),
            lambda x: mp.loggamma(x).real,
            terms=reflected(torch.lgamma, -1),
        ),
        Function(
            "digamma",
            torch.digamma,
            lambda x: (
                mp.digamma(x) if x > 0 else mp.digamma(1 - x) - mp.pi * mp.cospi(x) / mp.sinpi(x)
            ),
            terms=reflected(torch.digamma, 0),
        ),
        Function("erfinv", torch.erfinv, mp_erfinv),
        Function("ndtri", special.ndtri, mp_ndtri),
        Function("betaln", torch_betaln, mp_betaln, 2, reflected_beta),
        Function("arctan2", torch.atan2, mp.atan2, 2),
        Function("hypot", torch.hypot, mp.hypot, 2),
        Function("power", torch.pow, mp.power, 2),
        Function("xlogy", torch.xlogy, lambda x, y: x * mp.log(y), 2),
        Function("xlog1py", special.xlog1py, lambda x, y: x * mp.log1p(y), 2),
        Function(
            "logaddexp",
            torch.logaddexp,
            lambda a, b: mp_logaddexp(a, b, mp.e),
            2,
            added(torch.logaddexp),
        ),
        Function(
            "logaddexp2",
            torch.logaddexp2,
            lambda a, b: mp_logaddexp(a, b, 2),
            2,
            added(torch.logaddexp2),
        ),
        Function("fmod", torch.fmod, exactly(mp_fmod), 2),
        Function("remainder", torch.remainder, exactly(mp.fmod), 2),
        Function("floor_divide", torch.floor_divide, exactly(lambda a, b: mp.floor(a / b)), 2),
    )


FUNCTIONS = {function.name: function for function in _functions()}
