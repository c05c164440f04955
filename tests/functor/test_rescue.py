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
