"""Each function that a formula may use, over its whole domain, against a higher precision."""

import math

import mpmath
import numpy as np
import pytest
import scipy.special
import torch

import actop
from perf.accuracy import fit
from perf.accuracy.contract import ELEMENTARY_BOUND, Judge, bit_patterns, float64_sample
from perf.accuracy.reference import Exact
from tests.support import ROOT

LIBRARY = {
    name: getattr(np, name, None) or getattr(scipy.special, name)
    for name in (
        *("exp", "expm1", "log", "log1p", "sqrt", "square", "tanh", "sin", "cos"),
        *("floor", "ceil", "rint", "erf", "erfc", "expit"),
    )
}
BOUNDED = {"exp", "expm1", "erf", "erfc", "expit", "tanh"}  # mpmath is slow on huge arguments
IN_MPMATH = {"square": lambda x: x * x, "rint": mpmath.nint, "expit": mpmath.sigmoid}
IN_TORCH = {"rint": torch.round, "expit": torch.sigmoid}
SPECIAL = [0.0, -0.0, 1.0, -1.0, math.inf, -math.inf, math.nan]


def real(value):
    return value if isinstance(value, mpmath.mpf) else mpmath.nan


def exact(name):
    def evaluate(m, x):
        if m is not Exact:
            return (IN_TORCH.get(name) or getattr(torch, name))(x)
        x = Exact.clip(x, -2000, 2000) if name in BOUNDED else x
        return real((IN_MPMATH.get(name) or getattr(mpmath, name))(x))

    return evaluate


def points(dtype):
    if dtype == torch.float64:
        return torch.cat([float64_sample(2000), torch.arange(1, 200, dtype=dtype) * (math.pi / 2)])
    near_zeros = (torch.arange(1, 90_000, dtype=torch.float64) * (math.pi / 2)).float()
    return torch.cat([bit_patterns(dtype, 0, 2**32, 8191), near_zeros, torch.tensor(SPECIAL)])


def assert_within_bound(actual, evaluate, *xs):
    error, place = Judge(evaluate, xs)(actual).max(0)
    assert error <= ELEMENTARY_BOUND, [x[place].item() for x in xs]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", LIBRARY)
def test_one_argument(name, dtype, device):
    x = points(dtype).to(device)
    assert_within_bound(actop.activation(lambda x: LIBRARY[name](x))(x), exact(name), x)


def exact_power(m, x, y):
    return real(mpmath.power(x, y)) if m is Exact else torch.pow(x, y)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_power_up_to_overflow(dtype, device):
    count, reach = (400_000, 88) if dtype == torch.float32 else (3000, 709)
    spread = torch.rand(3, count, dtype=torch.float64) * 2 - 1
    x = torch.exp(spread[0] * reach ** spread[1]).to(device, dtype)
    y = (spread[2].to(device) * reach / x.double().log()).nan_to_num(1, 1, 1).to(dtype)
    assert_within_bound(actop.activation(lambda x, y: x**y)(x, y), exact_power, x, y)


@pytest.mark.parametrize("exponent", [-3, -2, -1, -0.5, 0, 0.5, 1.5, 2, 3, 4, 5])
def test_constant_powers(exponent):
    x = bit_patterns(torch.float32, 2**23, 2**32, 8191)
    x = x[x.isfinite() & (x.abs() > 1e-37)]
    actual = actop.activation(lambda x: x**exponent)(x)
    assert_within_bound(actual, lambda m, x: torch.pow(x, exponent), x)


@pytest.mark.parametrize("name", ["power", "maximum", "minimum", "copysign", "logaddexp"])
def test_two_arguments_at_special_values(name, device):
    values = torch.tensor([*SPECIAL, 2, -2, 3, -3, 0.5, -0.5, 1e30, -1e30])
    a, b = torch.cartesian_prod(values, values).T.contiguous()
    actual = actop.activation(lambda a, b: getattr(np, name)(a, b))(a.to(device), b.to(device))
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(a.double().numpy(), b.double().numpy()).astype(np.float32)
    np.testing.assert_allclose(actual.cpu(), expected, rtol=5e-7)


def test_logaddexp_where_its_terms_do_not_cancel(device):
    a, b = torch.rand(2, 200_000, device=device) * torch.tensor([[-60], [-80]], device=device)
    operator = actop.activation(lambda a, b: np.logaddexp(a, b))
    for pair in ((a.exp(), b), (b, a.exp()), (a - 2, b - 2)):
        assert_within_bound(operator(*pair), lambda m, a, b: torch.logaddexp(a, b), *pair)


def test_sign_abs_and_clip_pass_nan_on(device):
    x = torch.tensor([*SPECIAL, 0.3, -7])
    for formula in (
        np.sign,
        np.abs,
        abs,
        lambda x: np.clip(x, -1, 0.5),
        lambda x: np.clip(x, None, 0),
    ):
        actual = actop.activation(lambda x: formula(x))(x.to(device))  # noqa: B023
        np.testing.assert_array_equal(actual.cpu(), formula(x.numpy()))


def test_coefficients_come_from_the_script():
    assert (ROOT / "actop/functor/coefficients.py").read_text() == fit.module_text()
