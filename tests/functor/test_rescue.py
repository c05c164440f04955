"""Derived slopes where a product of the chain rule leaves the range of its type."""

import math
from types import SimpleNamespace

import mpmath
import numpy as np
import pytest
import scipy.special
import torch

import actop
from actop.operator import bind, functor_of
from perf.accuracy.reference import REFERENCES
from tests.support import ACTIVATIONS, assert_same_bits

NAMES = ("exp", "expm1", "log", "log1p", "sqrt", "tanh")
IN_NUMPY = SimpleNamespace(
    **{name: getattr(np, name) for name in NAMES},
    expit=scipy.special.expit,
    erfc=scipy.special.erfc,
)
IN_MPMATH = SimpleNamespace(
    **{name: getattr(mpmath, name) for name in (*NAMES, "erfc")}, expit=mpmath.sigmoid
)

# A formula, and a point where plain arithmetic loses its slope: in float32, and in float64.
CASES = {
    "a divisor squared": (lambda m, x: m.log(1 / (1 + m.exp(-x))), -48, -400),
    "beside another term": (lambda m, x: x + m.log(1 / (1 + m.exp(-x))), -80, -700),
    "a reciprocal": (lambda m, x: m.log1p(m.exp(x)), 88, 709),
    "an overflow": (lambda m, x: m.log1p(m.exp(10 * x)) / 10, 8.8, 70.9),
    "a negative power": (lambda m, x: m.log(x**-1), 1e21, 1e160),
    "its overflow": (lambda m, x: m.log(x**-2), 1e-15, 1e-120),
    "a general power": (lambda m, x: m.sqrt((1 / x) ** -2.5) / (x * x), 3.5e-12, 1e-100),
    "an exponential": (lambda m, x: 1 + 1e20 * m.exp(x), -95, -720),
    "a gate": (lambda m, x: 1 + m.expit(x * 2.0**40), -95 / 2**40, -720 / 2**40),
    "the root of a flushed term": (lambda m, x: m.log(x) + m.sqrt(m.exp(-x)), 95, 720),
    "a flushed square": (lambda m, x: m.exp(x * x / (4 * x)), 1e-20, 1e-160),
    "the tail of erfc": (lambda m, x: 1 + 1e20 * x * m.erfc(x), 9.5, 26.9),
    "a bound of 0 * inf": (lambda m, x: m.log(x / x * m.exp(x)), 88.5, 709.5),
}


def exact(formula, x, order):
    with mpmath.workdps(1200):
        x = mpmath.mpf(x)
        return float(mpmath.diff(lambda x: formula(IN_MPMATH, x), x, order, h=abs(x) * 1e-100))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("case", CASES)
def test_a_slope_survives(case, dtype, device):
    formula, *points = CASES[case]
    operator = actop.activation(lambda x: formula(IN_NUMPY, x))
    x = torch.tensor([points[dtype == torch.float64], 0.75], dtype=dtype, device=device)
    slopes = operator.backward(torch.ones_like(x), x)
    expected = [exact(formula, point, 1) for point in x.tolist()]
    # An exponential turns one ULP of its argument into as many as that argument is large.
    assert slopes.tolist() == pytest.approx(expected, rel=1000 * torch.finfo(dtype).eps, abs=0)
    assert_same_bits(torch.func.jvp(operator, (x,), (torch.ones_like(x),))[1], slopes)
    many = x[(torch.arange(1001, device=device) % 97 > 0).long()]  # mostly ordinary neighbours
    assert_same_bits(operator.backward(torch.ones_like(many), many), slopes[(many == 0.75).long()])


# A formula whose value is finite where something on the way overflows, and its slope there.
OVERFLOWS = [
    (lambda x: 1 / (1 + np.exp(-x)), -1, 0),
    (lambda x: x / (1 + np.exp(-x)), -1, 0),
    (lambda x: x + np.tanh(np.exp(x)), 1, 1),
    (lambda x: np.exp(-np.exp(x)), 1, 0),
    (lambda x: np.arctan(np.sinh(x)) - 1 / np.cosh(x), -1, 0),
    (lambda x: x * np.tanh(np.log1p(np.exp(x))), 1, 1),
    (lambda x: x / np.expm1(x), 1, 0),
    (lambda x: 1 / (1 + np.exp(x) * (2 + np.sin(x))), 1, 0),
    (lambda x: scipy.special.ndtr(np.hypot(np.exp2(2 * x), 1)), 1, 0),
    (lambda x: 1 / (1 + (x * x) ** 200.5), 1, 0),
    (lambda x: 2 * x + 1 / scipy.special.erfcx(x), -1, 2),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(("formula", "side", "expected"), OVERFLOWS)
def test_an_overflow_on_the_way_gives_no_nan(formula, side, expected, dtype, device):
    operator, edge = actop.activation(formula), 90 if dtype == torch.float32 else 720
    x = side * torch.tensor([edge + 6, 3 * edge, 1e6, 1e30], dtype=dtype, device=device)
    assert operator(x).isfinite().all()
    assert operator.backward(1.0, x).tolist() == pytest.approx([expected] * 4, 1e-6, 1e-35)


def test_the_slope_of_a_plain_sigmoid_and_softplus_past_overflow():
    x = np.float32([90, math.inf])
    assert actop.activation(lambda x: 1 / (1 + np.exp(-x))).backward(1.0, -x).tolist() == [0, 0]
    for formula in (lambda x: np.log(1 + np.exp(x)), lambda x: np.log(np.cosh(x))):
        assert actop.activation(formula).backward(1.0, x[0]) == pytest.approx(1)


@pytest.mark.parametrize(
    ("formula", "x", "t", "expected"),
    [
        (lambda x, t: (t / x) ** 0.7, 2, 0, 0),
        (lambda x, t: np.exp(-((t / 3) ** x)) + x, 0.5, 0, 1),
        (lambda x, t: np.sqrt(x * t), 0, 0, 0),
        (lambda x, t: np.cbrt(x * t + t), 5, 0, 0),
        (lambda x, t: 1 / (1 + (x / t) ** 2), 1, 0, 0),
        (lambda x, t: x * np.sqrt(x), 0, 0, 0),
        (lambda x, t: x * np.cbrt(x), 0, 0, 0),
        (lambda x, t: t * np.sqrt(x) ** 2, 0, 3, 3),
        (lambda x, t: np.sqrt(t - x) * np.sqrt(t - x), 3, 3, -1),
        (lambda x, t: np.cos(np.sqrt(x)), 0, 0, -0.5),
        (lambda x, t: np.arctan(t / x) * x * x, 0, 1, 0),
        (lambda x, t: np.exp(-t / (x * x)), 0, 1, 0),
        (lambda x, t: np.sqrt(x * x + t * t), 0, 0, 0),  # a kink, as of abs and hypot
        (lambda x, t: np.sqrt(x * t), 0, 2, math.inf),
        (lambda x, t: np.sqrt(x * t), math.nan, 0, math.nan),
    ],
)
def test_a_zero_under_a_root_gives_no_nan(formula, x, t, expected, device):
    for dtype in (torch.float32, torch.float64):
        xs = torch.tensor([x, t], dtype=dtype, device=device)
        slope = actop.activation(formula).backward(1.0, *xs, wrt="x").item()
        assert slope == pytest.approx(expected, 1e-6, 0, nan_ok=True)


def standardized(x):
    return (x - x.mean(dim=-1, keepdim=True)) / (x.std(dim=-1, keepdim=True) + 1e-3)


@pytest.mark.parametrize(
    ("formula", "reference"),
    [
        (standardized, standardized),
        (lambda x: x.std(dim=-1), lambda x: x.std(dim=-1)),
        (
            lambda x: (x - 2) / (((x - 2) ** 2).sum(dim=-1, keepdim=True).sqrt() + 0.5),
            lambda x: (x - 2) / ((x - 2).norm(dim=-1, keepdim=True) + 0.5),
        ),
    ],
)
def test_a_constant_row_has_finite_gradients(formula, reference, device):
    x = torch.tensor([[2.0, 2, 2, 2], [1, 5, 2, 3]], device=device)
    operator, dx = actop.activation(formula), torch.randn_like(x)
    dy = torch.randn_like(operator(x))
    torch.testing.assert_close(operator.backward(dy, x), torch.func.vjp(reference, x)[1](dy)[0])
    tangents = (torch.func.jvp(each, (x,), (dx,))[1] for each in (operator, reference))
    torch.testing.assert_close(*tangents)


def test_a_row_with_an_overflow_or_a_pole_on_the_way(device):
    x = torch.tensor([0.0, 1, 100], device=device)
    squashed = actop.activation(lambda x: x / (1 + np.exp(x).sum(axis=0, keepdims=True)))
    assert squashed.backward(1.0, x).tolist() == [0, 0, 0]
    largest = actop.activation(lambda x: np.sqrt(x).max(axis=0))
    assert largest.backward(1.0, x).tolist() == pytest.approx([0, 0, 0.05])
    unit = actop.activation(lambda x: x / np.sqrt((x * x).sum(axis=0, keepdims=True)))
    far, dy = torch.tensor([[3e15, 4e15], [1, 0]], device=device)
    assert unit.backward(dy, far).tolist() == pytest.approx([0.64 / 5e15, -0.48 / 5e15], 1e-5, 0)


def test_a_second_derivative_survives(device):
    def formula(m, x):
        return x * m.log(1 / (1 + m.exp(-x)))

    operator = actop.activation(lambda x: formula(IN_NUMPY, x))
    curvature = torch.func.grad(torch.func.grad(operator))(torch.tensor(-48.0, device=device))
    assert curvature.item() == pytest.approx(exact(formula, -48, 2), rel=1e-4)


def test_summed_and_half_gradients_survive(device):
    operator = actop.activation(lambda x, bias: np.log(1 / (1 + np.exp(-(x + bias)))))
    for dtype in (torch.float32, torch.bfloat16):
        x = torch.full((40, 70), -48, dtype=dtype, device=device)
        dx, dbias = operator.backward(torch.ones_like(x), x, torch.zeros_like(x[0]))
        torch.testing.assert_close((dx, dbias), (torch.ones_like(x), torch.full_like(x[0], 40)))


def test_true_infinities_and_nans_stay():
    operator = actop.activation(lambda x: np.sqrt(x * x * x) + np.log(x))
    slopes = operator.backward(np.ones(3, np.float32), np.array([-1, math.nan, 4], np.float32))
    np.testing.assert_allclose(slopes, [math.nan, math.nan, 3.25], rtol=1e-6)
    assert actop.activation(lambda x: x * np.log(x)).backward(1.0, 1e-300) == pytest.approx(
        -689.7755
    )
    assert actop.activation(lambda x: np.exp(np.sqrt(x))).backward(1.0, 0.0) == math.inf


def test_the_catalogue_pays_nothing_for_this():
    def has_rescue(name):
        signature = functor_of(actop.get(name)).signature
        bound = bind(actop.get(name), "backward", signature.defaults | REFERENCES[name].required)
        program = bound.routine.lowered("float32")
        return any(value.op == "rarely" for value in program.nodes())

    assert list(filter(has_rescue, ACTIVATIONS)) == ["glu"]
