import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import actop.nn
from tests.support import DTYPES

QUANTIZERS = [actop.nn.SymmetricQuantizer, actop.nn.AsymmetricQuantizer]


@pytest.mark.parametrize("kind", QUANTIZERS)
def test_quantizers_calibrate_learn_and_reload(kind, device):
    x = torch.randn(8, 3, 10, device=device) * torch.tensor([[0.01], [1], [50]], device=device)
    module = kind(bits=6, scale_shape=(1, 3, 1)).to(device).calibrate(x)
    y = module(x)
    assert ((y - x).abs().amax((0, 2)) <= x.abs().amax((0, 2)) / 60).all()
    assert y[:, 0].unique().numel() <= 64
    module(x * 2).square().sum().backward()
    assert all(parameter.grad.abs().min() > 0 for parameter in module.parameters())
    other = kind(bits=6, scale_shape=(1, 3, 1)).to(device)
    other.load_state_dict(module.state_dict())
    assert torch.equal(other(x), y)
    assert_close(nn.DataParallel(module)(x).to(device), y)
    assert other(x.bfloat16()).dtype == torch.bfloat16


@pytest.mark.parametrize("kind", QUANTIZERS)
def test_quantizers_refuse_bad_input(kind):
    with pytest.raises(ValueError, match="bits"):
        kind(bits=1)
    module = kind(scale_shape=(3, 1))
    before = copy.deepcopy(module.state_dict())
    with pytest.raises(ValueError, match="does not broadcast"):
        module(torch.ones(5))
    with pytest.raises(ValueError, match="NaN"):
        module.calibrate(torch.full((3, 2), torch.nan))
    assert_close(module.state_dict(), before)


def test_a_quantizers_options_are_attributes():
    module = actop.nn.SymmetricQuantizer()
    module.bits, module.signed = 2, False
    assert (module.bits, module.narrow_range) == (2, False)
    assert_close(module(torch.tensor([-1, 0.3, 2])), torch.tensor([0, 1 / 3, 1]))
    with pytest.raises(ValueError, match="bits"):
        module.bits = 1


@pytest.mark.parametrize("kind", QUANTIZERS)
def test_a_channel_calibrated_on_zeros_still_learns(kind, device):
    sample = torch.tensor([[0.0, 0], [0, 8]], device=device)
    module = kind(scale_shape=(2,)).to(device).calibrate(sample)
    x = torch.tensor([[0.5, 0.5], [3, 3]], device=device)
    assert_close(module(x), torch.tensor([[0.5, 0.5], [1, 3]], device=device), rtol=0, atol=0.04)
    module(x).sum().backward()
    assert all(parameter.grad[0] != 0 for parameter in module.parameters())


def test_an_unsigned_quantizer_calibrated_on_negative_values():
    assert actop.nn.SymmetricQuantizer(signed=False).calibrate(-torch.rand(9)).scale == 1


@pytest.mark.parametrize("own", DTYPES, ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kind", QUANTIZERS)
def test_the_calibrated_ends_are_inside(kind, dtype, own, device):
    x = (torch.randn(3, 500, dtype=torch.float64) * torch.rand(500) * 30).to(device, dtype)
    module = kind(scale_shape=(500,)).to(device, own).calibrate(x.requires_grad_())
    y = module(x)
    assert torch.autograd.grad(y.sum(), x)[0].eq(1).all()
    assert ((y - x).abs() <= x.abs().amax(0) / 64).all()  # and the range is not much too wide


@pytest.mark.parametrize(
    ("kind", "bits", "own", "sample"),
    [
        (actop.nn.AsymmetricQuantizer, 8, torch.float16, torch.tensor([-50000, 30000.0]).half()),
        (actop.nn.SymmetricQuantizer, 8, torch.float16, torch.tensor([1e5])),
        (actop.nn.SymmetricQuantizer, 8, torch.float32, torch.tensor([1e36])),
        (actop.nn.AsymmetricQuantizer, 2, torch.float32, torch.tensor([-65000, 40000.0]).half()),
    ],
)
def test_a_range_too_wide_is_refused(kind, bits, own, sample):
    module = kind(bits).to(own)
    before = copy.deepcopy(module.state_dict())
    with pytest.raises(ValueError, match="too wide"):
        module.calibrate(sample)
    assert_close(module.state_dict(), before)


@pytest.mark.parametrize("kind", QUANTIZERS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.int32])
def test_a_float32_quantizer_covers_wide_values_of_other_types(kind, dtype):
    x = torch.tensor([-50000, 30000]).to(dtype)
    assert_close(kind().calibrate(x)(x).float(), x.float(), rtol=0.01, atol=0)
