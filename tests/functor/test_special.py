"""erfinv, ndtri and betaln where the obvious forms fail: tails, poles and cancelling terms."""

import itertools
import math

import mpmath
import numba
import numpy as np
import pytest
import scipy.special
import torch

import actop
from perf.accuracy.contract import ELEMENTARY_BOUND, worst
from perf.accuracy.functions import FUNCTIONS, mp_betaln, mp_erfinv, mp_ndtri, torch_betaln
from tests.support import assert_same_bits

ERFINV, NDTRI, BETALN = (FUNCTIONS[name] for name in ("erfinv", "ndtri", "betaln"))
both_types = pytest.mark.parametrize("dtype", [np.float32, np.float64])
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def on(device, dtype, *arrays):
    return [torch.from_numpy(np.array(each, dtype)).to(device) for each in arrays]


def count_for(dtype):
    """float64 is compared with mpmath, which is slow."""
    return 200_000 if dtype is np.float32 else 200


def any_size(rng, dtype, count, most=None):
    info = np.finfo(dtype)
    return 2 ** rng.uniform(info.minexp, info.maxexp - 0.01 if most is None else most, count)


def assert_within_ulp(actual, exact, dtype, bound):
    exact = np.array([float(each) for each in exact])
    np.testing.assert_allclose(actual.cpu().double(), exact, rtol=bound * np.finfo(dtype).eps)


@both_types
def test_quantiles_over_their_domains(dtype, rng, device):
    count = count_for(dtype)
    steps = np.finfo(dtype).epsneg ** rng.random(count)
    for function, x in (
        (ERFINV, np.r_[rng.uniform(-1, 1, count), 1 - steps, steps - 1]),
        (NDTRI, np.r_[rng.random(count), steps, 1 - steps, any_size(rng, dtype, count, most=0)]),
    ):
        error, at = worst(function, *on(device, dtype, x))
        assert error <= ELEMENTARY_BOUND, (function.name, at)


@both_types
def test_ndtri_of_subnormal_numbers(dtype, device):
    x = np.finfo(dtype).smallest_subnormal * np.array([1, 2, 3, 1000, 2**22], dtype)
    exact = [mp_ndtri(mpmath.mpf(float(each))) for each in x]
    assert_within_ulp(NDTRI.actual(*on(device, dtype, x)), exact, dtype, 2)


@both_types
def test_slopes_of_quantiles_keep_their_digits_in_the_tails(dtype, device):
    info = np.finfo(dtype)
    tails = [0.4, 0.1, 1e-3, 1e-6, info.eps]
    for function, inverse, density, points in (
        (ERFINV, mp_erfinv, lambda y: mpmath.diff(mpmath.erf, y), [1 - t for t in tails]),
        (NDTRI, mp_ndtri, mpmath.npdf, [*tails, 1e-20, info.tiny, 1 - info.eps]),
    ):
        (x,) = on(device, dtype, points)
        with mpmath.workdps(50):
            exact = [1 / density(inverse(mpmath.mpf(each))) for each in x.tolist()]
        assert_within_ulp(function.operator.grad()(x), exact, dtype, 4)


def test_slopes_of_quantiles_at_and_past_the_ends():
    for function, low in ((ERFINV, -1), (NDTRI, 0)):
        slopes = function.operator.grad()(np.array([low, 1, low - 0.5, 1.5, math.nan]))
        np.testing.assert_array_equal(slopes, [math.inf] * 2 + [math.nan] * 3)


def test_pytorchs_names_for_the_quantiles():
    x = torch.linspace(0.01, 0.99, 50, dtype=torch.float64)
    for function in (torch.erfinv, torch.special.erfinv, torch.special.ndtri, lambda x: x.erfinv()):
        torch.testing.assert_close(actop.activation(lambda x: function(x))(x), function(x))  # noqa: B023


REGIONS = {
    "small": lambda rng, dtype, count: rng.uniform(0, 4, (2, count)),
    "any ratio": lambda rng, dtype, count: 2 ** rng.uniform(-12, 30, (2, count)),
    "any size": lambda rng, dtype, count: any_size(rng, dtype, (2, count)),
    "near overflow": lambda rng, dtype, count: rng.random((2, count)) * np.finfo(dtype).max,
    "either sign": lambda rng, dtype, count: rng.uniform(-5, 5, (2, count)),
    "far left": lambda rng, dtype, count: 2 ** rng.uniform(-30, 22, (2, count)) * [[-1], [1]],
    "both left": lambda rng, dtype, count: -(2 ** rng.uniform(-30, 22, (2, count))),
    "integers": lambda rng, dtype, count: rng.integers(-40, 40, (2, count)),
}


@both_types
@pytest.mark.parametrize("region", REGIONS)
def test_betaln_within_the_bound(region, dtype, rng, device):
    a, b = on(device, dtype, *REGIONS[region](rng, dtype, count_for(dtype)))
    error, at = worst(BETALN, a, b)
    assert error <= ELEMENTARY_BOUND, at
    assert_same_bits(BETALN.actual(a, b).cpu(), BETALN.actual(b, a).cpu())


@pytest.mark.parametrize("region", REGIONS)
def test_the_float64_reference_for_betaln_agrees_with_mpmath(region, rng):
    a, b = torch.tensor(REGIONS[region](rng, np.float32, 100)).float().double()
    exact = [
        float(mp_betaln(*map(mpmath.mpf, pair)))
        for pair in zip(a.tolist(), b.tolist(), strict=True)
    ]
    np.testing.assert_allclose(torch_betaln(a, b), exact, rtol=1e-9, atol=1e-9)


@both_types
def test_betaln_at_the_edges(dtype, device):
    sizes = [0.0, 0.1, 0.5, 1, 2, 2.5, 3, 1e10, 1e30, math.inf]
    edges = [*sizes, *(-size for size in sizes), math.nan]
    a, b = np.array(list(itertools.product(edges, repeat=2)), dtype).T
    actual, expected = BETALN.actual(*on(device, dtype, a, b)).cpu(), scipy.special.betaln(a, b)
    is_special = ~np.isfinite(expected) | (expected == 0)
    np.testing.assert_array_equal(actual.numpy()[is_special], expected[is_special])
    error, at = worst(BETALN, *on(device, dtype, a[~is_special], b[~is_special]))
    assert error <= ELEMENTARY_BOUND, at


@both_types
def test_betaln_of_subnormal_numbers(dtype, device):
    least = float(np.finfo(dtype).smallest_subnormal)
    pairs = [(least, least), (3 * least, 1e30), (-least, 2.5), (least, -2.5), (-least, -5 * least)]
    exact = [mp_betaln(*map(mpmath.mpf, pair)) for pair in pairs]
    assert_within_ulp(BETALN.actual(*on(device, dtype, *zip(*pairs, strict=True))), exact, dtype, 2)


@both_types
@pytest.mark.parametrize("order", [0, 1, 2])
def test_slopes_of_betaln_do_not_cancel(order, dtype, device):
    pairs = [(1e10, 0.5), (0.5, 1e10), (1e6, 1e6), (3, 1e-20), (1e-3, 1e-9), (1.4, 0.1), (7, 2)]
    pairs += [(-2.25, 1e-12), (-7.75, -1e-6), (2.5, -1e-9), (0.25, -3.125), (-0.25, 1e8)]
    a, b = on(device, dtype, *zip(*pairs, strict=True))
    slope, mirrored = BETALN.operator, BETALN.operator
    for _ in range(order + 1):
        slope, mirrored = slope.grad(0), mirrored.grad(1)
    with mpmath.workdps(80):
        exact = [
            mpmath.psi(order, x) - mpmath.psi(order, mpmath.mpf(x) + y)
            for x, y in zip(a.tolist(), b.tolist(), strict=True)
        ]
    assert_within_ulp(slope(a, b), exact, dtype, 8)
    assert_within_ulp(mirrored(b, a), exact, dtype, 8)


def test_slopes_of_betaln_at_infinity():
    da, db = BETALN.operator.backward(np.ones(1), np.array([math.inf]), np.array([2.0]))
    assert (da[0], db[0]) == (0, -math.inf)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_betaln_does_not_cancel_in_an_exported_graph(dtype):
    operator = actop.activation(lambda x: scipy.special.betaln(x, 0.5))

    class Model(torch.nn.Module):
        def forward(self, x):
            return operator(x)

    x = torch.tensor([1e30, 1e10, 20, 1e-9, -0.75], dtype=dtype, requires_grad=True)
    y = torch.export.export(Model(), (x,)).module()(x)
    with mpmath.workdps(80):
        points = [mpmath.mpf(each) for each in x.tolist()]
        values = [mp_betaln(each, mpmath.mpf(0.5)) for each in points]
        slopes = [mpmath.digamma(each) - mpmath.digamma(each + 0.5) for each in points]
    for actual, exact in ((y.detach(), values), (*torch.autograd.grad(y.sum(), x), slopes)):
        assert_within_ulp(actual, exact, actual.numpy().dtype, 8)


@both_types
def test_in_compiled_code(dtype, rng):
    erfinv, ndtri, betaln = ERFINV.operator, NDTRI.operator, BETALN.operator

    @numba.njit
    def each(p, a, b, out):
        for i in range(len(p)):
            out[0, i], out[1, i], out[2, i] = erfinv(p[i]), ndtri(p[i]), betaln(a[i], b[i])

    p, (a, b) = rng.random(200).astype(dtype) ** 9, rng.uniform(-5, 9, (2, 200)).astype(dtype)
    each(p, a, b, out := np.empty((3, 200), dtype))
    assert_same_bits(out, np.stack([erfinv(p), ndtri(p), betaln(a, b)]))
