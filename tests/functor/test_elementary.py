"""Each function that a formula may use, over its whole domain, against a higher precision."""

import math

import mpmath
import numpy as np
import pytest
import torch

import actop
from perf.accuracy import fit
from perf.accuracy.contract import ELEMENTARY_BOUND, Judge, bit_patterns, float64_sample, worst
from perf.accuracy.functions import FUNCTIONS
from perf.accuracy.reference import Exact
from tests.support import DTYPES, HALVES, ROOT

SPECIAL = [0.0, -0.0, 1.0, -1.0, math.inf, -math.inf, math.nan]


def real(value):
    return value if isinstance(value, mpmath.mpf) else mpmath.nan


def points(dtype):
    if dtype in HALVES:
        return bit_patterns(dtype, 0, 2**16)
    if dtype == torch.float64:
        return torch.cat([float64_sample(1000), torch.arange(1, 200, dtype=dtype) * (math.pi / 2)])
    near_zeros = (torch.arange(1, 90_000, dtype=torch.float64) * (math.pi / 2)).float()
    usual = torch.randn(100_000) * 3
    return torch.cat(
        [bit_patterns(dtype, 0, 2**32, 16381), near_zeros, usual, torch.tensor(SPECIAL)]
    )


def assert_within_bound(actual, evaluate, *xs):
    error, place = Judge(evaluate, xs)(actual).max(0)
    assert error <= ELEMENTARY_BOUND, [x[place].item() for x in xs]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_within_the_bound(name, dtype, device):
    function = FUNCTIONS[name]
    error, at = worst(function, *function.operands(points(dtype).to(device)))
    assert error <= function.bound(dtype).ulp, at


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_whole_results_are_exact(dtype):
    whole = np.arange(-100, 101)
    for name, x, expected in (
        ("exp2", whole, 2.0**whole),
        ("log2", 2.0**whole, whole),
        ("log10", 10.0 ** np.arange(11), np.arange(11)),
        ("cbrt", whole**3, whole),
        ("gammaln", np.array([1, 2]), [0, 0]),
        ("sinc", whole, whole == 0),
    ):
        np.testing.assert_array_equal(FUNCTIONS[name].actual(x.astype(dtype)), expected, name)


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
    assert (ROOT / "actop/functor/coefficients.py").read_text("utf-8") == fit.module_text()
