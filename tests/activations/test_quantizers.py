import itertools

import numpy as np
import pytest
import torch

import actop
from tests.support import DTYPES

symmetric, asymmetric = actop.fake_quantize_symmetric, actop.fake_quantize_asymmetric


def stated(x, lo, width, low, high):
    """In float64: (y, the step, how near a tie, and slopes for x, the low end and the width)."""
    rate = (high - low) / width
    position = (np.clip(x, lo, lo + width) - lo) * rate - np.rint(-lo * rate)
    y, below, above = np.rint(position) / rate, x < lo, x > lo + width
    for_width = np.where(below, low / high, np.where(above, 1, (y - x) / width))
    return y, 1 / rate, abs(position % 1 - 0.5), ~(below | above), below | above, for_width


def stated_symmetric(x, scale, bits=8, signed=True, narrow_range=False):
    if signed:
        low, high = -(2 ** (bits - 1)) + narrow_range, 2 ** (bits - 1) - 1
    else:
        low, high = 0, 2**bits - 1 - narrow_range
    size = abs(scale) + 1e-16
    *forward, for_x, _, for_width = stated(
        x, size * low / high, size - size * low / high, low, high
    )
    return *forward, [for_x, for_width * np.sign(scale)]


def stated_asymmetric(x, input_low, input_range, bits=8):
    n = 2**bits - 1
    lo, hi = np.minimum(input_low, 0), np.maximum(input_low + (abs(input_range) + 1e-16), 0)
    z = np.rint(-lo * n / (hi - lo))
    with np.errstate(all="ignore"):
        lower, higher = np.where(z < n, z / (z - n) * hi, lo), np.where(z > 0, (z - n) / z * lo, hi)
    wider = hi - lower > higher - lo
    lo, hi = np.where(wider, lower, lo), np.where(wider, hi, higher)
    *forward, for_x, for_low, for_width = stated(x, lo, hi - lo, 0, n)
    return *forward, [for_x, for_low, for_width * np.sign(input_range)]


def check(operator, statement, arrays, device, dtype=torch.float32, **options):
    tensors = [torch.from_numpy(array).to(device, dtype) for array in arrays]
    dy = torch.rand_like(tensors[0])
    y, step, from_tie, slopes = statement(*(t.double().cpu().numpy() for t in tensors), **options)
    eps = torch.finfo(dtype).eps
    near_tie = from_tie < 2 ** options.get("bits", 8) * 4 * min(eps, 2**-23)
    error = abs(operator(*tensors, **options).double().cpu().numpy() - y)
    assert (error <= 8 * eps * abs(y) + near_tie * step * 1.01).all()
    dy[torch.from_numpy(near_tie).to(device)] = 0
    for gradient, slope, tensor in zip(
        operator.backward(dy, *tensors, **options), slopes, tensors, strict=True
    ):
        terms = dy.double().cpu() * torch.from_numpy(slope * 1.0)
        slack = 8 * eps * (terms.abs() + dy.double().cpu() * 0.5).sum_to_size(tensor.shape)
        assert (gradient.shape, gradient.dtype) == (tensor.shape, dtype)
        assert ((gradient.cpu() - terms.sum_to_size(tensor.shape)).abs() <= slack).all()


SHAPES = [(1,), (6, 1, 1, 1), (1, 5, 1, 1), (9, 1), (20,)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_per_tensor_and_per_channel(shape, rng, device):
    x = rng.normal(size=(6, 5, 9, 20))
    check(symmetric, stated_symmetric, [x, rng.normal(size=shape)], device)
    check(asymmetric, stated_asymmetric, [x, *rng.normal(size=(2, *shape))], device)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype(dtype, rng, device):
    x, ranges = rng.normal(size=(12, 300)), rng.uniform(0.5, 2, (2, 12, 1))
    check(symmetric, stated_symmetric, [x, ranges[0]], device, dtype)
    check(asymmetric, stated_asymmetric, [x, -ranges[0] / 2, ranges[1]], device, dtype)


@pytest.mark.parametrize("bits", [2, 5, 16])
def test_every_kind_of_range(bits, rng, device):
    x, ranges = rng.normal(size=(12, 300)), rng.normal(size=(2, 12, 1))
    for signed, narrow_range in itertools.product((True, False), repeat=2):
        options = {"bits": bits, "signed": signed, "narrow_range": narrow_range}
        check(symmetric, stated_symmetric, [x, ranges[0]], device, **options)
    check(asymmetric, stated_asymmetric, [x, *ranges], device, torch.float64, bits=bits)


def test_forward_is_pytorchs(device):
    x, steps = torch.randn(4, 6, 50, device=device), 2.0 ** -torch.arange(3, 9.0, device=device)
    zero = torch.tensor([0, 3, 100, 128, 200, 255], dtype=torch.int32, device=device)
    expected = torch.fake_quantize_per_channel_affine(x, steps, zero * 0, 1, -128, 127)
    assert torch.equal(symmetric(x, (steps * 127)[:, None]), expected)
    expected = torch.fake_quantize_per_channel_affine(x, steps, zero, 1, 0, 255)
    torch.testing.assert_close(
        asymmetric(x, (-zero * steps)[:, None], (steps * 255)[:, None]), expected
    )


def test_ties_go_to_even(device):
    x = torch.tensor([-2.5, -1.5, -0.5, 0.5, 1.5, 2.5], device=device)
    assert symmetric(x, 127.0).tolist() == [-2, -2, 0, 0, 2, 2]
    assert asymmetric(x, -5.0, 255.0).tolist() == [-2, -2, 0, 0, 2, 2]


def test_zero_stays_zero_and_no_range_gives_nan(device):
    ranges = torch.cat([torch.randn(200), torch.tensor([0, -0.0, 1e-30, 3e38, -3e38])]).to(device)
    x = torch.tensor([[0.0], [1.0], [-1e30]], device=device)
    for operator, others in ((symmetric, [ranges]), (asymmetric, [ranges.roll(1), ranges])):
        y = operator(x, *others)
        assert not y[0].any()
        assert all(
            t.isfinite().all() for t in (y, *operator.backward(torch.ones_like(y), x, *others))
        )


def test_the_ends_are_inside():
    scale = np.random.default_rng(1).uniform(0.1, 9, 500).astype(np.float32)
    for x in (scale, -scale):
        assert symmetric.backward(np.ones_like(x), x, scale, narrow_range=True)[0].all()


def test_bad_bits_and_shapes():
    for bits in (1, 17):
        with pytest.raises(ValueError, match="bits from 2 to 16"):
            symmetric(np.ones(3), 1.0, bits=bits)
    with pytest.raises(TypeError, match="bits must be an integer"):
        asymmetric(np.ones(3), 0.0, 1.0, bits=8.0)
    with pytest.raises(ValueError, match=r"x \(2, 3\), scale \(2,\)"):
        symmetric(np.ones((2, 3)), np.ones(2))


def test_composes_with_an_activation(device):
    fused = actop.activation(lambda x, scale: symmetric(actop.relu(x), scale, bits=4, signed=False))
    x, dy = torch.randn(2, 8, 100, device=device)
    scale = torch.rand(8, 1, device=device) + 0.5
    options = {"bits": 4, "signed": False}
    assert torch.equal(fused(x, scale), symmetric(x.relu(), scale, **options))
    dx, dscale = symmetric.backward(dy, x.relu(), scale, **options)
    torch.testing.assert_close(fused.backward(dy, x, scale), (dx * (x > 0), dscale))
