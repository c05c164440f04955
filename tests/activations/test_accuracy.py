"""The accuracy contract on a stride through the bit patterns, for the whole catalogue."""

import math

import mpmath
import pytest
import torch

import actop
from perf.accuracy.contract import Judge, bit_patterns, cases, float64_sample, worst
from perf.accuracy.reference import REFERENCES, Exact
from tests.support import ACTIVATIONS, DTYPES, HALVES

SPECIAL = [0.0, -0.0, math.inf, -math.inf, math.nan, 3e38, -3e38]


def points(dtype):
    if dtype in HALVES:
        return bit_patterns(dtype, 0, 2**16)
    if dtype == torch.float64:
        return float64_sample(400)
    stride = bit_patterns(dtype, 0, 2**32, 65521)
    return torch.cat([stride, torch.randn(20_000) * 4, torch.tensor(SPECIAL)])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_within_bounds(name, dtype, device):
    xs = [points(dtype)]
    if REFERENCES[name].inputs > 1:
        # A second input of moderate size: a negligible value may be zero before it is multiplied.
        x = xs[0][xs[0].abs() < 1000]
        xs = [x, (torch.rand(x.shape) * 0.9 + 0.1).copysign(torch.randn(x.shape)).to(dtype)]
    for case in cases(name):
        error, at = worst(case, *(x.to(device) for x in xs))
        assert error <= case.bound(dtype).ulp, f"{case} at {at!r}"


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("name", ["gelu", "quick_gelu", "silu", "mish"])
def test_a_large_dy_finds_the_digits_near_a_slopes_zero(name, dtype, device):
    """With dy = 1 a float16 slope is subnormal there, which hides its error."""
    x = bit_patterns(dtype, 0, 2**16, device=device)
    scales = torch.linspace(2**13, 2**14, 257, device=device).to(dtype)
    x, dy = torch.cartesian_prod(x[(x > -2) & (x < -0.5)], scales).unbind(1)
    for case in (case for case in cases(name) if case.method == "backward"):
        judge = Judge(lambda m, x, dy, case=case: case.exact(m, x) * dy, [x, dy])
        errors = judge(actop.get(name).backward(dy, x, **case.parameters))
        is_documented = (x == -0.75244140625) & (dtype == torch.float16)
        is_documented &= case.parameters == {"approximate": "tanh"}
        assert (errors <= torch.where(is_documented, 2.5, 1)).all(), case


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_reference_slopes_are_derivatives(name):
    with mpmath.workdps(40):
        for case in cases(name):
            for x in (-4.1, -0.9, -0.2, 0.3, 1.7, 6.5) if case.method == "backward" else ():
                point = [mpmath.mpf(x), mpmath.mpf("0.7")][: case.inputs]
                orders = [int(index == case.output) for index in range(case.inputs)]

                def value(*xs, case=case):
                    return REFERENCES[name].value(Exact, *xs, **case.parameters)

                assert abs(mpmath.diff(value, point, orders) - case.exact(Exact, *point)) < 1e-25


@pytest.mark.parametrize(
    ("name", "parameters", "is_slope", "x", "expected"),
    [
        ("gelu", {}, False, -5.5, -1.0444259e-07),
        ("gelu", {}, False, 3e38, 3e38),
        ("silu", {}, False, -math.inf, 0),
        ("sigmoid", {}, True, 17, 4.1399375e-08),
        ("gelu", {"approximate": "tanh"}, True, 1e20, 1),
        ("elu", {}, False, -1e-8, -1e-8),
    ],
)
@pytest.mark.guest
def test_values_that_other_libraries_get_wrong(name, parameters, is_slope, x, expected, device):
    operator, x = actop.get(name), torch.tensor([x], dtype=torch.float32, device=device)
    y = (
        operator.backward(torch.ones_like(x), x, **parameters)
        if is_slope
        else operator(x, **parameters)
    )
    assert y.item() == pytest.approx(expected, rel=4e-7, abs=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_ranges_hold(dtype, device):
    x = torch.cat([torch.linspace(-40, 40, 400_001), torch.tensor([8.3065])]).to(device, dtype)
    assert actop.tanh(x).abs().max() == 1
    assert actop.sigmoid(x).min() >= 0
    assert actop.sigmoid(x).max() == 1


@pytest.mark.parametrize("name", [name for name in ACTIVATIONS if REFERENCES[name].inputs > 1])
def test_extremes_of_two_inputs(name, device):
    finite = torch.tensor([0, 1e-30, 1e-3, 1, 50, 1e18, 3e38], device=device)
    finite = torch.cat([finite, -finite])
    x, other = torch.cartesian_prod(finite, finite).T.contiguous()
    operator, nan = actop.get(name), torch.full_like(x, math.nan)
    for result in (operator(x, other), *operator.backward(torch.ones_like(x), x, other)):
        assert not result.isnan().any()
    for result in (operator(nan, other), *operator.backward(torch.ones_like(x), nan, other)):
        assert result.isnan().all()
    assert operator(torch.full_like(x, math.inf), torch.ones_like(x))[0] in (1, math.inf)


def test_snake_is_the_identity_at_alpha_zero(device):
    x = torch.linspace(-3, 3, 13, device=device)
    dx, dalpha = actop.snake.backward(torch.ones_like(x), x, torch.zeros_like(x))
    assert torch.equal(actop.snake(x, torch.zeros_like(x)), x)
    assert torch.equal(dx, torch.ones_like(x))
    assert torch.equal(dalpha, x * x)
