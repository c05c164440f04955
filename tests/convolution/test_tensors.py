"""conv2d under autograd, torch's transforms, autocast and the compiler."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import gradcheck, gradgradcheck

import actop
from tests.support import assert_planned_once


def _leaves(device, *shapes):
    return [torch.randn(s, device=device, dtype=torch.double, requires_grad=True) for s in shapes]


@pytest.mark.parametrize("method", ["direct", "fft"])
def test_every_input_joins_autograd_to_any_order(device, method):
    def layer(x, weight, bias, residual, up):
        options = {"stride": (2, 1), "padding": "same", "groups": 2, "method": method}
        gate = partial(actop.swiglu, up=up)
        return actop.conv2d(x, weight, bias, residual=residual, activation=gate, **options)

    leaves = _leaves(device, (2, 2, 4, 3), (4, 1, 3, 2), (4,), (4, 2, 3), (3,))
    checks = {"fast_mode": True, "nondet_tol": 1e-12}
    batched = {"check_batched_grad": True, "check_batched_forward_grad": True}
    assert gradcheck(layer, leaves, check_forward_ad=True, **batched, **checks)
    assert gradgradcheck(layer, leaves, **checks)


def test_on_the_cpu_training_runs_no_convolution_of_torchs():
    leaves = _leaves("cpu", (2, 3, 6, 6), (4, 3, 3, 3), (4,))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        y = actop.conv2d(*leaves).relu_()
        found = torch.autograd.grad(y.sum(), leaves)
    assert not [event for event in profile.events() if "aten::conv" in event.name]
    torch.testing.assert_close(found, torch.autograd.grad(F.conv2d(*leaves).relu().sum(), leaves))


def test_a_call_that_is_repeated(device):
    leaves = _leaves(device, (2, 3, 6, 7), (4, 3, 3, 2), (4,))
    options = {"stride": (2, 1), "padding": (1, 0), "dilation": (1, 2)}
    expected = F.conv2d(*leaves, **options).tanh()
    gradients = torch.autograd.grad(expected.sum(), leaves)
    call = partial(actop.conv2d, *leaves, activation="tanh", **options)
    with torch.no_grad():
        torch.testing.assert_close(assert_planned_once(call), [expected] * 2)
    for y in assert_planned_once(call):
        torch.testing.assert_close(y, expected)
        torch.testing.assert_close(torch.autograd.grad(y.sum(), leaves), gradients)


def test_a_changed_input_is_noticed_and_out_is_refused():
    (weight,), x = _leaves("cpu", (4, 3, 3, 3)), torch.randn(1, 3, 5, 5).double()
    y = actop.conv2d(x, weight)
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.sum().backward()
    with pytest.raises(ValueError, match="requires grad"):
        actop.conv2d(x, weight, out=torch.empty_like(y))


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_transforms(device, memory_format):
    x, weight, bias = (t.detach() for t in _leaves(device, (3, 2, 5, 5), (4, 2, 3, 3), (4,)))
    x = x.contiguous(memory_format=memory_format)

    def per_sample(layer):
        gradient = torch.func.grad(lambda weight, x: layer(x, weight, bias).sum())
        return torch.vmap(gradient, (None, 0))(weight, x)

    own = per_sample(partial(actop.conv2d, activation="tanh"))
    torch.testing.assert_close(own, per_sample(lambda *xs: F.conv2d(*xs).tanh()))
    assert actop.conv2d(*(t.to("meta") for t in (x, weight, bias))).shape == (3, 4, 3, 3)


def test_autocast(device):
    arrays = [t.detach().float() for t in _leaves(device, (2, 3, 6, 6), (4, 3, 3, 3), (4,))]
    plain = actop.conv2d(*arrays, activation="relu")
    with torch.autocast(device, torch.bfloat16):
        y = actop.conv2d(*arrays, activation="relu")
    assert y.dtype == torch.bfloat16
    torch.testing.assert_close(y.float(), plain, atol=0.15, rtol=0.03)


def test_under_the_compiler():
    leaves = _leaves("cpu", (2, 3, 6, 6), (4, 3, 3, 3))
    compiled = torch.compile(
        lambda *xs: actop.conv2d(*xs, activation="silu") * 2, backend="aot_eager"
    )
    found, expected = compiled(*leaves), F.silu(F.conv2d(*leaves)) * 2
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), leaves) for y in (found, expected)))
