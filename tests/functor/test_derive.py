import math

import numpy as np
import pytest
import scipy.special
import torch

import actop

PAIRS = {
    "exp": (np.exp, torch.exp),
    "expm1": (np.expm1, torch.expm1),
    "log": (np.log, torch.log),
    "log1p": (np.log1p, torch.log1p),
    "sqrt": (np.sqrt, torch.sqrt),
    "tanh": (np.tanh, torch.tanh),
    "sin": (np.sin, torch.sin),
    "cos": (np.cos, torch.cos),
    "erf": (scipy.special.erf, torch.erf),
    "erfc": (scipy.special.erfc, torch.erfc),
    "expit": (scipy.special.expit, torch.sigmoid),
}
BINARY = {
    "divide": (np.divide, torch.div),
    "power": (np.power, torch.pow),
    "logaddexp": (np.logaddexp, torch.logaddexp),
    "maximum": (np.maximum, torch.maximum),
    "minimum": (np.minimum, torch.minimum),
    "copysign": (lambda a, b: np.copysign(a - 1, b - 1), lambda a, b: torch.copysign(a - 1, b - 1)),
    "clip": (lambda a, b: np.clip(a, b, b * 2), lambda a, b: torch.clamp(a, b, b * 2)),
}


def slope_of(formula, *xs):
    xs = [np.array(x, float) for x in xs]
    return actop.activation(formula).backward(np.ones_like(xs[0]), *xs)


@pytest.mark.parametrize("name", [*PAIRS, *BINARY])
def test_against_autograd(name):
    unary = [lambda a, b, f=f: f(a * b) - a for f in PAIRS.get(name, ())]
    ours, theirs = BINARY.get(name, unary)
    a, b = (torch.rand(50, dtype=torch.float64).add(0.2).mul(1.5).requires_grad_() for _ in "ab")
    dy = torch.randn_like(a)
    expected = torch.autograd.grad(theirs(a, b), (a, b), dy)
    actual = actop.activation(lambda a, b: ours(a, b)).backward(dy, a.detach(), b.detach())
    torch.testing.assert_close(actual, expected, rtol=1e-12, atol=1e-14)


def test_slopes_at_kinks():
    assert slope_of(lambda x: abs(x), [-1, 0, 1]).tolist() == [-1, 0, 1]
    assert slope_of(lambda x: np.clip(x, 0, 1), [-1, 0, 1, 2]).tolist() == [0, 1, 1, 0]
    assert slope_of(lambda a, b: np.maximum(a, b), 1, 1) == (0.5, 0.5)
    assert slope_of(lambda a, b: np.minimum(a, b), 1, 1) == (0.5, 0.5)
    steps = slope_of(lambda x: np.sign(x) + np.floor(x) + np.ceil(x) + np.rint(x), [-1, 0, 0.5])
    assert not steps.any()


@pytest.mark.parametrize(
    ("formula", "x", "expected"),
    [
        (lambda x: np.where(x > 0, np.sqrt(x), 0), -1, 0),
        (lambda x: np.where(x > 20, x, np.log1p(np.exp(x))), 1000, 1),
        (lambda x: np.where(x == 0, 1, np.sin(x) / x), 0, 0),
        (lambda x: np.sqrt(np.where(x > 0, x, 0)), -1, 0),
        (lambda x: np.sqrt(actop.relu(x)), -1, 0),
        (lambda x: np.minimum(np.exp(x), 1), 1000, 0),
        (lambda x: np.where(x != x, 0, x), math.nan, 0),
    ],
)
def test_a_branch_not_taken_puts_no_nan_into_the_gradient(formula, x, expected):
    assert slope_of(formula, x) == expected


def test_derived_slopes_survive_saturation():
    assert slope_of(lambda x: np.tanh(x), 25) == pytest.approx(4 * math.exp(-50), rel=1e-14, abs=0)


def test_a_straight_through_derivative_holds_inside_a_composition():
    rounded = actop.activation(lambda x: np.rint(x))
    rounded.derivative(lambda x: abs(x) <= 2)
    assert slope_of(lambda x: rounded(2 * x) ** 2, [0.4, 3]).tolist() == [4, 0]


def test_several_inputs_take_a_tuple_of_slopes():
    product = actop.activation(lambda a, b: a * b)
    product.derivative(lambda a, b: (10, a))
    assert product.backward(2.0, 3.0, 4.0) == (20, 6)


def test_derivative_from_output():
    @actop.activation
    def grow(x, *, rate=2.0):
        return np.exp(rate * x)

    @grow.derivative_from_output
    def _(y, *, rate):
        return rate * y

    assert grow.backward_from_output(2.0, 5.0, rate=3) == 30


def test_an_input_passed_as_a_parameter_gets_its_gradient():
    dx, dalpha = slope_of(lambda x, alpha: actop.elu(x, alpha=alpha), -1, 3)
    assert (dx, dalpha) == pytest.approx((3 / math.e, 1 / math.e - 1))


def test_overrides_come_before_first_use():
    used = actop.activation(lambda x: x + 1)
    used(1.0)
    for operator, error in ((used, ValueError), (actop.tanh, TypeError)):
        with pytest.raises(error, match=r"already been used|built in"):
            operator.derivative(lambda x: 0)
        with pytest.raises(error, match=r"already been used|built in"):
            operator.derivative_from_output(lambda y: 0)
