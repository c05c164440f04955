"""Only a result may be flushed to zero: a tiny value on the way to one keeps its digits."""

import math

import numba
import numpy as np
import pytest
import scipy.special
import torch

import actop
from actop.operator import bind
from perf.accuracy.contract import worst
from perf.accuracy.functions import FUNCTIONS, library, scaled
from tests.support import assert_same_bits

LIFT = 2.0**100
SMALLEST = 2.0**-149


@pytest.mark.parametrize(
    ("dtype", "points"),
    [(np.float32, [-87, -90, -100, -110]), (np.float64, [-709, -720, -740, -750])],
)
def test_the_logarithm_of_an_exponential(dtype, points, device):
    x = np.array([*points, 1, -math.inf], dtype)
    with np.errstate(all="ignore"):
        expected = np.log(np.exp(x))
    actual = actop.activation(lambda x: np.log(np.exp(x)))(torch.from_numpy(x).to(device))
    np.testing.assert_allclose(actual.cpu(), expected, rtol=4 * np.finfo(dtype).eps)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_function_reads_and_gives_subnormal_numbers(name, rng, device):
    """Its value is scaled up, so that the least error shows, and compared with float64's."""
    function, count = library(name), FUNCTIONS[name].inputs
    tiny, tails = 2.0 ** rng.uniform(-149, -110, 600), rng.uniform(9, 15, 600)
    sizes = np.concatenate([tiny, tails, tails * 10, 2.0 ** rng.uniform(120, 128, 200)])
    x = (sizes * rng.choice([-1, 1], sizes.shape)).astype(np.float32)
    xs = [x, rng.permutation(x)][:count]
    lifted = (lambda x, k: function(x) * k) if count == 1 else lambda a, b, k: function(a, b) * k
    with np.errstate(all="ignore"):
        exact = function(*(each.astype(float) for each in xs))
    lift = np.where(abs(exact) < 1e-30, LIFT, 1).astype(np.float32)
    tensors = (torch.from_numpy(each).to(device) for each in (*xs, lift))
    actual = actop.activation(lifted)(*tensors).cpu().double().numpy() / lift
    is_tiny = (abs(exact) < 1e-30) | (np.min(np.abs(xs), axis=0) < 1e-30)
    judged = is_tiny & (abs(exact) < 3e38)
    if name == "sinc":  # NumPy's is rounding error at a large integer
        judged &= abs(x) < 1e30
    np.testing.assert_allclose(actual[judged], exact[judged], rtol=6e-7, atol=4 * SMALLEST)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", ["exp", "exp2", "expit", "log", "log10", "power", "logaddexp"])
def test_a_function_that_keeps_subnormals_keeps_its_bound(name, dtype, device):
    function = scaled(FUNCTIONS[name])
    count, edge = (100_000, 128) if dtype == torch.float32 else (300, 1024)
    wide = (torch.rand(count, dtype=dtype) * 2 - 1) * edge
    limits = torch.tensor([0, math.inf, -math.inf, math.nan], dtype=dtype)
    x = torch.cat([wide, wide.exp2(), torch.randn_like(wide), limits]).to(device)
    error, at = worst(function, *function.operands(x))
    assert error <= function.bound(dtype).ulp, at


@pytest.mark.parametrize(
    ("formula", "x"),
    [
        (lambda x: np.sqrt(x * x), 1e-21),
        (lambda x: x * 1e-20 * 1e30, 1e-20),
        (lambda x: np.where(x > 0, 1, -1), 1e-42),
        (lambda x: np.frexp(x)[1] + np.frexp(-x)[0], 1e-42),
        (lambda x: np.log(scipy.special.expit(x)), -92),
        (lambda x: 1 + np.log(0.5 * scipy.special.erfc(x)), 9.4),
        (lambda x: np.exp(x) ** 0.25, -91),
        (lambda x: np.log(np.exp(x).sum(axis=0, keepdims=True)), -95),
        (lambda x: np.log(actop.softmax(x * np.ones_like(x).sum(axis=0, keepdims=True))), 3),
    ],
)
def test_a_formula_through_the_subnormal_range(formula, x):
    x = np.full(3, x, np.float32)
    np.testing.assert_allclose(actop.activation(formula)(x), formula(x.astype(float)), rtol=1e-3)


def test_a_built_in_whose_tail_is_scaled_up(device):
    gate, up = torch.tensor([[-92.0, -13.5], [1e30, 1e30]], device=device)
    for name, reference in {"glu": torch.sigmoid, "swiglu": torch.nn.functional.silu}.items():
        expected = reference(gate.double()) * 1e30
        torch.testing.assert_close(actop.get(name)(gate, up).double(), expected, rtol=1e-4, atol=0)
    expected = -13.5 * scipy.special.ndtr(-13.5) * 1e30
    assert actop.geglu(gate, up)[1].item() == pytest.approx(expected, 1e-4, 0)
    tail = actop.softplus(gate * 2.0**100, beta=2.0**-100)[0].item()
    assert tail == pytest.approx(math.exp(-92) * 2.0**100, 1e-4, 0)
    x = torch.tensor([0.0, -92], device=device)
    assert actop.activation(lambda x: np.log(actop.softmax(x)))(x)[1].item() == pytest.approx(-92)


def test_on_every_path():
    operator = actop.activation(lambda x: np.log(np.exp(x)))
    x = np.full((40, 40), -90, np.float32)
    expected = operator(x)
    assert expected == pytest.approx(x)
    each = numba.njit(lambda x: operator(x))
    assert_same_bits(each(x), expected)
    points = np.linspace(-110, 90, 41, dtype=np.float32)
    assert_same_bits(np.float32([each(point) for point in points]), operator(points))
    assert_same_bits(actop.matmul(x, np.eye(40, dtype=np.float32), activation=operator), expected)
    weight = np.ones((1, 1, 1, 1), np.float32)
    assert_same_bits(actop.conv2d(x[None, None], weight, activation=operator)[0, 0], expected)


def test_a_subnormal_float32_is_not_tiny_in_float64():
    x = np.full(3, 1e-42, np.float32)
    operator = actop.activation(lambda x, bias: np.tanh(x + bias))
    assert operator(x, np.zeros(3)).tolist() == x.tolist()
    room = np.full(5, 1e-42, np.float32)  # an input that overlaps `out` is copied first
    assert actop.activation(lambda x: np.log(x))(room[1:], out=room[:-1])[0] < -90


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: np.log1p(np.exp(x)),
        lambda x: 1 / (1 + np.exp(-x)),
        lambda x: actop.gelu(0.5 * x + 1),
        lambda x: np.tanh(x) * np.exp(-x * x),
    ],
)
def test_a_formula_that_cannot_show_it_still_flushes(formula):
    assert bind(actop.activation(formula), "forward", {}).routine.lowered("float32").flushes
