"""A profile names the operator."""

import sys

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import actop
from tests.tools.subjects import guarded


def names_in(step, device="cpu"):
    step()
    activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA][: 1 + (device == "cuda")]
    with profile(activities=activities) as recorded:
        step()
    return [event.name for event in recorded.events()]


def test_eager_and_training(device):
    x = torch.randn(4, 4, device=device, requires_grad=True)
    assert names_in(lambda: actop.gelu(x.data)).count("actop::gelu") == 1
    names = set(names_in(lambda: guarded(actop.softmax(x)).sum().backward()))
    assert {
        "actop::guarded",
        "actop::guardedBackward",
        "actop::guarded_backward",
        "actop::softmax",
    } <= names
    assert actop.activation(lambda x: x * x)(x).grad_fn.name() == "actop::formulaBackward"


def test_layers_and_lookups(device):
    x, indices = torch.randn(4, 4, 4, 4, device=device), torch.zeros(2, 3, dtype=int, device=device)
    bag = actop.nn.QuantizedEmbeddingBag(3, 4, device=device)
    names = names_in(lambda: (actop.linear(x, x[0, 0]), actop.conv2d(x, x), bag(indices)))
    assert {"actop::linear", "actop::conv2d", "actop::QuantizedEmbeddingBag"} <= set(names)


@pytest.mark.parametrize("name", ["mish", "silu"])
@pytest.mark.inductor
@pytest.mark.skipif(sys.platform == "darwin", reason="there Inductor names no kernel to a profiler")
def test_compiled(device, name):
    """A fused kernel has the name within its own, which the CPU's show only if asked."""
    operator, x = actop.get(name), torch.randn(64, 64, device=device, requires_grad=True)
    compiled = torch.compile(lambda x: operator(x * 2), options={"cpp.enable_kernel_profile": True})
    names = names_in(lambda: compiled(x).sum().backward(), device)
    assert any(name in each and "backward" not in each for each in names)
    assert any(f"{name}_backward" in each for each in names)
