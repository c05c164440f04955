"""Only a result is rounded to a half, and no number on the way overflows a narrow type."""

import math

import numpy as np
import pytest
import torch
from torch import func

import actop
from tests.support import HALVES, assert_same_bits

product = actop.activation(lambda x, w: x * w)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("kind", ["number", "0-d tensor", "integer"])
def test_an_operand_is_not_rounded_to_a_half(kind, dtype, device):
    x = -torch.rand(6, 50, device=device).to(dtype)
    weight = {
        "number": 0.123,
        "0-d tensor": torch.tensor(0.123, device=device),
        "integer": torch.tensor(2565, device=device),
    }[kind]
    expected = (x.float() * weight).to(dtype)

    def call(x):
        return actop.prelu(x, weight)

    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    for function in (call, func.vmap(call), compiled):
        assert_same_bits(function(x), expected)
    torch.compiler.reset()
    slope = torch.full_like(x, 3).float().mul(weight).to(dtype)
    assert_same_bits(func.vjp(func.vmap(call), x)[1](torch.full_like(x, 3))[0], slope)
    assert_same_bits(func.jvp(func.vmap(call), (x,), (torch.full_like(x, 3),))[1], slope)
    if kind != "0-d tensor":  # between tensors without axes, the wider one decides
        assert_same_bits(torch.stack([call(each) for each in x[0]]), expected[0])
        assert_same_bits(func.vmap(call)(x[0]), expected[0])


def test_a_number_beyond_float16_beside_a_0d_half():
    assert product(torch.tensor(2.0**-10, dtype=torch.float16), 2.0**20).item() == 1024


def test_a_traced_accumulation_rounds_once():
    def add(x, out):
        return product(x, x, out=out, accumulate=True)

    x = torch.full((4,), 256.0, dtype=torch.float16)
    for function in (add, torch.compile(add, fullgraph=True, backend="aot_eager")):
        assert function(x, torch.full_like(x, -65504)).tolist() == [32] * 4


def test_batched_gradients_round_once():
    x = torch.full((3,), 300.0, dtype=torch.float16, requires_grad=True)
    dys = torch.full((2, 3), 2.0**-10, dtype=torch.float16)
    (dx,) = torch.autograd.grad(
        actop.activation(lambda x: x**3 / 3000 * 1000)(x), x, dys, is_grads_batched=True
    )
    assert_same_bits(dx, torch.full_like(dx, 90000 / 1024))


X = [-1e30, -1, -1e-10, 0, 1e-10, 1]


@pytest.mark.parametrize(
    ("name", "parameters", "value", "slope"),
    [
        ("softplus", {"beta": 1e39}, lambda x: max(x, 0), lambda x: (x > 0) + (x == 0) / 2),
        ("softplus", {"beta": 3e-39}, lambda x: math.log(2) / 3e-39, lambda x: 0.5),
        ("celu", {"alpha": 1e39}, lambda x: x, lambda x: 1),
        (
            "celu",
            {"alpha": 1e35},
            lambda x: x if x > 0 else 1e35 * math.expm1(x / 1e35),
            lambda x: math.exp(min(x, 0) / 1e35),
        ),
        ("celu", {"alpha": 1e-39}, lambda x: max(x, 0), lambda x: x >= 0),
        ("leaky_relu", {"negative_slope": 1e-50}, lambda x: max(x, x * 1e-50), lambda x: x > 0),
    ],
)
def test_a_parameter_that_float32_cannot_hold(name, parameters, value, slope, device):
    x = torch.tensor(X, device=device)
    operator = actop.get(name)
    inlined = actop.activation(lambda x: operator(x, **parameters))
    for each, keywords in ((operator, parameters), (inlined, {})):
        y, dx = each(x, **keywords), each.backward(torch.ones_like(x), x, **keywords)
        assert y.dtype == dx.dtype == torch.float32
        assert y.tolist() == pytest.approx(list(map(value, X)), rel=1e-6, abs=1e-35)
        assert dx.tolist() == pytest.approx([float(slope(at)) for at in X], rel=1e-6, abs=1e-35)


def test_an_input_number_that_float32_cannot_hold(device):
    x = np.array([0, -1e-10, 1], np.float32)
    for y in (actop.prelu(x, 1e39), actop.prelu(torch.from_numpy(x).to(device), 1e39)):
        assert y.itemsize == 4
        assert y.tolist() == pytest.approx([0, -1e29, 1])
    assert actop.leaky_relu(x, negative_slope=1e39).tolist() == pytest.approx([0, -1e29, 1])


def test_a_huge_bound_leaves_the_other_in_float32():
    bounds = {"min_val": 0.1, "max_val": 1e300}
    y = actop.hardtanh(np.zeros(2, np.float32), **bounds)
    assert not actop.hardtanh.backward_from_output(np.ones_like(y), y, **bounds).any()
