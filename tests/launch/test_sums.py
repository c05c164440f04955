"""Gradients of broadcast inputs, which the kernel sums."""

import numpy as np
import pytest
import torch

import actop
from actop.kernels.cpu import Cpu
from actop.operator import bind
from tests.support import DTYPES, assert_same_bits

affine = actop.activation(lambda x, weight, bias: x * weight + bias * bias)

SHAPES = [
    ((3,), (), ()),
    ((300_001,), (1,), ()),
    ((7, 5), (5,), (5,)),
    ((3000, 130), (130,), (130,)),
    ((70, 2100), (2100,), (2100,)),
    ((2, 70_000), (70_000,), (70_000,)),
    ((20_000, 3), (3,), (3,)),
    ((20_000, 3), (20_000, 1), (20_000, 1)),
    ((5, 50_001), (5, 1), (5, 1)),
    ((40, 6, 7, 7), (6, 1, 1), (1, 6, 1, 1)),
    ((9, 6, 900), (6, 1), ()),
    ((2, 6, 90), (6, 1), ()),
    ((90, 6, 40), (90, 1, 40), (90, 1, 40)),
    ((4, 900, 40), (4, 1, 40), (40,)),
    ((300, 20, 8), (8,), (20, 1)),
    ((40, 50), (40, 1), (50,)),
    ((1, 50), (40, 1), (40, 50)),
    ((2, 3, 2, 3, 2, 3, 2, 3, 2), (3, 1, 3, 1, 3, 1, 3, 1), (2, 1, 2, 1, 2, 1, 2, 1, 2)),
]


def whole_numbers(shape, device, dtype=torch.float32):
    """Their sums are exact, so any lost or repeated term shows."""
    return torch.randint(-3, 4, shape, device=device).to(dtype)


def expected_gradients(dy, *inputs):
    x, weight, bias = (t.double() for t in inputs)
    terms = dy * weight, dy * x, dy * 2 * bias
    return [term.sum_to_size(t.shape).to(t.dtype) for term, t in zip(terms, inputs, strict=True)]


def assert_equal(actual, expected):
    torch.testing.assert_close(list(actual), list(expected), rtol=0, atol=0)


@pytest.mark.parametrize("shapes", SHAPES, ids=str)
def test_broadcast_gradients(shapes, device):
    inputs = [whole_numbers(shape, device) for shape in shapes]
    dy = whole_numbers(torch.broadcast_shapes(*shapes), device)
    expected = expected_gradients(dy, *inputs)
    for _ in range(2):
        assert_equal(affine.backward(dy, *inputs), expected)
    out = tuple(torch.ones_like(t) for t in inputs)
    assert_equal(affine.backward(dy, *inputs, out=out, accumulate=True), [g + 1 for g in expected])
    assert_equal(affine.backward(dy, *inputs, out=tuple(inputs)), expected)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("small", [(33,), (600, 1)], ids=str)
def test_strided_operands_of_every_dtype(small, dtype, device):
    x, dy = whole_numbers((2, 600, 66), device, dtype)[..., ::2]
    weight, bias, *out = whole_numbers((*small, 4), device, dtype).unbind(-1)
    actual = affine.backward(dy, x, weight, bias, out=(None, *out))
    assert_equal(actual, expected_gradients(dy, x, weight, bias))


def test_sums_are_kept_in_float64(device):
    dy = torch.ones(2**25 + 2**10, device=device)
    assert actop.prelu.backward(dy, -dy, dy[0])[1] == -dy.numel()


@pytest.mark.parametrize("small", [(), (700,), (900, 1)], ids=str)
def test_sums_repeat_on_any_threads_and_addresses(small, rng, monkeypatch, parallel_launches):
    monkeypatch.setattr(Cpu, "parallel", "always")
    scaled = actop.activation(lambda x, weight: x * weight)
    x, weight = rng.normal(size=(900, 700)), rng.normal(size=small)
    moved = np.empty(x.size + 1)[1:].reshape(x.shape)
    moved[...] = x
    expected = scaled.backward(x, x, weight)[1]
    assert parallel_launches
    actop.set_num_threads(1)
    assert_same_bits(scaled.backward(moved, moved, weight, out=(moved, None))[1], expected)


def test_work_on_a_small_input_is_hoisted_without_changing_a_bit(device):
    operator = actop.activation(lambda x, w: np.where(w > 0, x * np.exp(w), x / np.sqrt(1 + w * w)))
    x, w = torch.randn(500, 40, device=device), torch.randn(40, device=device)
    assert_same_bits(operator(x, w), operator(x, w.expand_as(x).contiguous()))
    plans = bind(operator, "forward", {}).plans.values()
    assert sorted(len(plan.steps) for plan in plans) == [1, 2]
