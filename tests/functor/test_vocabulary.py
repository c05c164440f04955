"""Each function of a formula gives NumPy's values at the edges, and has the right derivatives."""

import itertools
import math
import operator

import ml_dtypes
import mpmath
import numpy as np
import pytest
import scipy.special
import torch

import actop
from actop.functor.records import NUMPY
from perf.accuracy.functions import FUNCTIONS, library
from tests.support import assert_same_bits

EDGES = [0.0, -0.0, 1, -1, 0.5, -0.5, 2, -3, 0.1, 2.5, 1e30, -1e30, math.inf, -math.inf, math.nan]
REAL_UFUNCS = sorted(
    name
    for name, ufunc in vars(np).items()
    if isinstance(ufunc, np.ufunc)
    and not ufunc.signature
    and any(set(kinds.partition("-")[0]) == {"d"} for kinds in ufunc.types)
    and name == ufunc.__name__
)
# SciPy's betaln loses digits at some of the edges, so `test_special` compares that with mpmath.
FROM_SCIPY = [name for name in FUNCTIONS if not hasattr(np, name) and name != "betaln"]
# These may give either zero: NumPy leaves a tie open, and the rest would pay for it in speed.
UNSIGNED = ("maximum", "minimum", "fmax", "fmin", "expm1", "log1p", "sin", "xlog1py", "log_ndtr")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def operator_of(function, count):
    return actop.activation((lambda x: function(x)) if count == 1 else lambda a, b: function(a, b))


def results(values):
    return values if isinstance(values, tuple) else (values,)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", [*REAL_UFUNCS, *FROM_SCIPY])
def test_at_the_edges(name, dtype, device):
    ufunc = library(name)
    xs = np.array(list(itertools.product(EDGES, repeat=ufunc.nin)), dtype).T
    actuals = operator_of(ufunc, ufunc.nin)(*torch.from_numpy(xs.copy()).to(device))
    for actual, expected in zip(results(actuals), results(ufunc(*xs)), strict=True):
        actual, expected = actual.cpu().numpy(), expected.astype(dtype)
        np.testing.assert_allclose(actual, expected, rtol=8 * np.finfo(dtype).eps, atol=0)
        if name not in UNSIGNED:
            zeros = expected == 0
            np.testing.assert_array_equal(np.signbit(actual[zeros]), np.signbit(expected[zeros]))


FORMULAS = [
    lambda x: x % 0.3 + 7 % x + x // 0.1 + sum(divmod(5, x)),
    lambda x: np.round(x, 1) + x.round() + np.around(x * 50, -1) + x.round(decimals=2),
    lambda x: np.select([x < 0, x < 1], [-x, x * x], default=7) + np.select([x > 2], [1]),
    lambda x: np.zeros_like(x) + np.ones_like(x) * np.full_like(x, 2.5, dtype=int),
    lambda x: np.where(np.ones_like(x > 0) + (x > 1), np.copy(x).real, x.copy().conjugate()),
    lambda x: np.nan_to_num(x),
    lambda x: np.nan_to_num(np.log(x), nan=-1, posinf=2, neginf=-7),
    lambda x: np.polyval(np.float32([2, 0, -1.5]), x) + np.polyval([1, 2], x),
    lambda x: x.clip(0, 1) + x.clip(max=0) + x.clip(-1) + np.clip(x, None, 0.5),
    lambda x: np.ldexp(x, 3) + np.ldexp(*np.frexp(x)),
    lambda x: ((x > 0) ^ (x > 1)) * 1 + np.logical_xor(x, x > 1) + np.isclose(x, 1.0000001),
    lambda x: np.isposinf(x) * 2 - np.isneginf(x),
    lambda x: (x > 0).astype(x.dtype) * x.dtype.type(0.1) + (x > 1).astype(float) + x.astype(bool),
    lambda x: np.nan_to_num(x.clip(-99, 99) * 1.7).astype(int) % 2,
    lambda x: x * np.finfo(x.dtype).eps if x.dtype == np.float32 else np.asarray(3, x.dtype) * x,
]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("formula", FORMULAS)
def test_functions_and_methods(formula, dtype, rng):
    x = np.array([*EDGES, *rng.normal(size=100) * 3], dtype)
    np.testing.assert_allclose(actop.activation(formula)(x), formula(x), rtol=3e-7)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_what_depends_on_the_dtype(dtype, rng):
    x = np.array([*EDGES, *rng.normal(size=1000) * 8.0 ** rng.integers(-9, 9, 1000)]).astype(dtype)
    goal = rng.permutation(x)
    actual = actop.activation(lambda x, goal: np.nextafter(x, goal))(x, goal)
    np.testing.assert_array_equal(actual.astype(float), np.nextafter(x, goal).astype(float))
    ends = actop.activation(lambda x: np.nan_to_num(x))(np.array([np.inf, -np.inf], dtype))
    assert ends.tolist() == [ml_dtypes.finfo(dtype).max, ml_dtypes.finfo(dtype).min]


@pytest.mark.parametrize("to", [np.float16, ml_dtypes.bfloat16, np.float32])
def test_astype_rounds(to, rng):
    x = np.array([*EDGES, 65519, 65520, *rng.normal(size=9000) * 8.0 ** rng.integers(-9, 9, 9000)])
    x = x.astype(np.float32) if to is ml_dtypes.bfloat16 else x  # ml_dtypes would round twice
    rounding = actop.activation(lambda x: x.astype(to))
    np.testing.assert_array_equal(rounding(x), x.astype(to).astype(x.dtype))
    assert rounding.backward(3.0, 0.1) == 3


def test_astype_float64_computes_in_it():
    x = np.float32([1e-9, 0.3])
    assert_same_bits(actop.activation(lambda x: (x.astype(float) + 1) - 1)(x)[1:], x[1:])
    assert actop.activation(lambda x: (x.astype(float) + 1) - 1)(x)[0] == pytest.approx(1e-9)


def test_a_formula_that_fails_for_one_dtype_says_which():
    with pytest.raises(KeyError, match="this was float16"):
        actop.activation(lambda x: x + {"float32": 1, "float64": 2}[x.dtype.name])(1.0)


POINTS = [-30.25, -6.3, -2.4, -0.9, -0.3, -1e-3, 1e-4, 0.2, 0.45, 0.9, 1.3, 2.7, 7.6, 8.4, 25.1]


def derivative(function, point, orders):
    with mpmath.workdps(60):
        if not isinstance(function.in_mpmath(*map(mpmath.mpf, point)), mpmath.mpf):
            return math.nan
        exact = mpmath.workdps(150)(function.in_mpmath)
        return float(mpmath.diff(exact, point, orders, h=mpmath.mpf(10) ** -12))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_derivatives_to_the_third(name, device):
    function = FUNCTIONS[name]
    points = [(x, y)[: function.inputs] for x, y in zip(POINTS, itertools.cycle([0.71, -1.9, 3.3]))]
    for path in ((0,), (0, 0), (0, 0, 0), *[(1,), (1, 0), (1, 1)] * (function.inputs - 1)):
        slope = function.operator
        for place in path:
            slope = slope.grad(place)
        orders = [path.count(place) for place in range(function.inputs)]
        expected = np.array([derivative(function, point, orders) for point in points])
        exists = ~np.isnan(expected)
        xs = torch.tensor(points, dtype=torch.float64, device=device).T[:, exists].contiguous()
        np.testing.assert_allclose(slope(*xs).cpu(), expected[exists], 1e-9, 1e-15, err_msg=path)
        if len(path) == 1:
            np.testing.assert_allclose(slope(*xs.float()).cpu(), expected[exists], 5e-5, 1e-18)


@pytest.mark.parametrize("order", [1, 2, 5, 12, 20])
def test_polygamma(order):
    x = np.array([0.01, 0.3, 1, 2.5, 7, 40, 1e4, -0.3, -7.8])
    slope = FUNCTIONS["digamma"].operator
    for _ in range(order):
        slope = slope.grad()
    expected = np.array([float(mpmath.polygamma(order, each)) for each in x])
    np.testing.assert_allclose(slope(x), expected, rtol=2e-14)
    if order == 20:
        with pytest.raises(TypeError, match="up to order 20"):
            slope.grad()(x)


@pytest.mark.parametrize(
    ("formula", "x", "expected"),
    [
        (np.sinc, 0, [0, -(math.pi**2) / 3, 0, math.pi**4 / 5]),
        (scipy.special.exprel, 0, [1 / 2, 1 / 3, 1 / 4, 1 / 5]),
        (scipy.special.log_ndtr, -1e4, [1e4, -1]),
        (np.arcsinh, 1e30, [1e-30]),
        (lambda x: np.hypot(x, x), 0, [0]),
        (lambda x: np.arctan2(x, x), 0, [0]),
        (lambda x: scipy.special.xlogy(0, x), 0, [0]),
        (lambda x: scipy.special.xlogy(x, 1 + x), 0, [0, 2]),
        (lambda x: np.modf(x)[0], 2, [1]),
        (lambda x: np.fmax(x, math.nan), 2, [1]),
        (lambda x: np.log(scipy.special.ndtr(x)), -12, [12.0822]),
        (lambda x: np.log2(1 / (1 + np.exp2(-x))), -70, [1]),
    ],
)
def test_slopes_where_the_obvious_form_fails(formula, x, expected):
    slope = operator_of(formula, 1)
    for value in expected:
        slope = slope.grad()
        assert slope(np.float32(x)) == pytest.approx(value, rel=1e-5, abs=0)


def test_pythons_operators_on_parameters():
    for function in (operator.mod, operator.floordiv, lambda p, q: round(p / q, 1)):
        formula = actop.activation(lambda x, *, p, q: x * function(p, q))  # noqa: B023
        assert formula(1.0, p=1, q=-0.3) == function(1.0, -0.3)


def test_every_name_is_its_librarys():
    for name in NUMPY:
        assert callable(library(name)), name
